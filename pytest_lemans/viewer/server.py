"""The viewer's site, served or exported."""

import errno
import ipaddress
import json
import os
import re
import shutil
import socket
import socketserver
import sys
import tempfile
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.trial_files import artifact_names, open_artifact, read_artifact
from pytest_lemans.text import one_line
from pytest_lemans.viewer.catalogue import Catalogue, Entry, Flagger, Listing, run_json, runs_json
from pytest_lemans.viewer.overview import overview_page, trials_page
from pytest_lemans.viewer.rendering import SIGNATURE_BYTES, STATIC, Site, artifact_link, image_type, published_name
from pytest_lemans.viewer.trial import pair_page_html, trial_page_html

# The read-only web server.

_HTML, _TEXT, _JSON = "text/html; charset=utf-8", "text/plain; charset=utf-8", "application/json"
_STATIC_TYPES = {".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8"}
# A page states the rest of its policy itself, so that it holds in an export too.
_PAGE_POLICY = "frame-ancestors 'none'"
_INERT_POLICY = "sandbox; default-src 'none'; frame-ancestors 'none'"
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::[0-9]*)?")
_LIVE = Site()
_NO_PAGE = "There is no such page or trial."


class ViewerServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, runs: Path, host: str, port: int, *, all_versions: bool = False) -> None:
        self.catalogue = Catalogue(runs, all_versions=all_versions)
        self.flagger = Flagger()
        self.host = host
        self._rendering = threading.Lock()
        self._rendered: dict[Callable[[Listing], str], tuple[str, bytes]] = {}
        if not 0 <= port <= 65535:
            raise ConfigError(f"--port {port} is not a port; give a number from 0 to 65535")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(f"port {port} is in use; choose another with --port, or any with --port 0") from error
            raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}; check --host and --port") from error
        self.on_loopback = _is_loopback(str(self.server_address[0]))

    def server_bind(self) -> None:
        # HTTPServer's own looks up the host's name, which can take seconds offline.
        socketserver.TCPServer.server_bind(self)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.server_address[1]}"

    def is_named(self, header: str) -> bool:
        """A web page elsewhere can point its own name at loopback, but cannot hide that name."""
        match = _HOST.fullmatch(header.lower())
        name = match and (match["bracketed"] or match["plain"])
        return bool(name and (name in ("localhost", self.host.lower()) or _is_loopback(name)))

    def rendered(self, page: Callable[[Listing], str]) -> bytes:
        with self._rendering:
            listing = self.catalogue.current()
            if page not in self._rendered or self._rendered[page][0] != listing.version:
                self._rendered[page] = listing.version, page(listing).encode(errors="replace")
            return self._rendered[page][1]

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _overview(listing: Listing) -> str:
    return overview_page(listing, _LIVE)


def _trials(listing: Listing) -> str:
    return trials_page(listing, _LIVE)


class _Handler(BaseHTTPRequestHandler):
    server: ViewerServer
    timeout = 60

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if self.server.on_loopback and not self.server.is_named(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, f"This viewer answers only at {self.server.url}")
        elif self.command not in ("GET", "HEAD"):
            self._refuse(HTTPStatus.METHOD_NOT_ALLOWED, "This viewer only reads.")
        else:
            return True
        return False

    def do_GET(self) -> None:
        try:
            self._route(unquote(self.path.partition("?")[0]).split("/")[1:])
        except (ConnectionError, TimeoutError):
            return
        except Exception:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "This could not be shown. The viewer's terminal says why.")
            raise

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        """An open page asks every two seconds, which would bury anything worth reading."""

    def _route(self, parts: list[str]) -> None:
        match parts:
            case [""] | ["index.html"]:
                self._send(_HTML, self.server.rendered(_overview))
            case ["trials.html"]:
                self._send(_HTML, self.server.rendered(_trials))
            case ["trials", name] if name.endswith(".html"):
                self._send_trials(name.removesuffix(".html"))
            case ["pairs", left, name] if name.endswith(".html"):
                self._send_trials(left, name.removesuffix(".html"))
            case ["static", name] if (content := read_artifact(STATIC, name, sys.maxsize)) is not None:
                self._send(_STATIC_TYPES.get(Path(name).suffix, _TEXT), content)
            case ["api", "version"]:
                self._send(_TEXT, self.server.catalogue.current().version.encode())
            case ["api", "flags"]:
                self._send(_JSON, json.dumps(self.server.flagger.flags(self.server.catalogue.current())).encode())
            case ["api", "runs"]:
                self._send(_JSON, self.server.rendered(runs_json))
            case ["api", "runs", key] if entry := self._entry(key):
                self._send(_JSON, run_json(entry).encode(errors="replace"))
            case ["api", "runs", key, "artifacts", *path] if entry := self._entry(key):
                self._send_artifact(entry, "/".join(path))
            case _:
                self._refuse(HTTPStatus.NOT_FOUND, _NO_PAGE)

    def _send_trials(self, key: str, beside: str | None = None) -> None:
        listing = self.server.catalogue.current()
        if beside is None and (entry := listing.by_key.get(key)):
            self._send(_HTML, trial_page_html(entry, _LIVE, listing.entries).encode(errors="replace"))
        elif beside and (pair := listing.pair(key, beside)):
            self._send(_HTML, pair_page_html(pair, listing, _LIVE).encode(errors="replace"))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, _NO_PAGE)

    def _entry(self, key: str) -> Entry | None:
        return self.server.catalogue.current().by_key.get(key)

    def _send_artifact(self, entry: Entry, name: str) -> None:
        """Pages link to a file's published name, so that reading comes first."""
        file = open_artifact(entry.directory, name.removesuffix(".txt")) or open_artifact(entry.directory, name)
        if file is None:
            self._refuse(HTTPStatus.NOT_FOUND, "The trial has no such file.")
            return
        with file:
            size = os.fstat(file.fileno()).st_size
            self._begin(HTTPStatus.OK, image_type(os.pread(file.fileno(), SIGNATURE_BYTES, 0)) or _TEXT, size)
            if size and self.command != "HEAD":
                self.connection.sendfile(file, 0, size)

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(_TEXT, f"{reason}\n".encode(), status)

    def _send(self, kind: str, content: bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin(status, kind, len(content))
        if self.command != "HEAD":
            self.wfile.write(content)

    def _begin(self, status: HTTPStatus, kind: str, size: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Content-Security-Policy", _PAGE_POLICY if kind == _HTML else _INERT_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("Cache-Control", "no-store")
        if status == HTTPStatus.METHOD_NOT_ALLOWED:
            self.send_header("Allow", "GET, HEAD")
        self.end_headers()


# Writes the viewer's pages as static files.

# Lists what an export wrote, which is all that the next one may replace.
_MANIFEST = ".lemans-export"


def export(runs: Path, target: Path, *, scores_only: bool = False, all_versions: bool = False) -> Listing:
    """An earlier export is replaced whole, so nothing of a full one stays behind in one of scores only."""
    catalogue = Catalogue(runs, all_versions=all_versions)
    folder = target.resolve()
    if folder.is_relative_to(catalogue.runs):
        raise ConfigError(f"cannot export to {target}: it is inside the runs directory; name a folder outside it")
    listing = catalogue.current()
    try:
        if foreign := _foreign_files(folder):
            raise ConfigError(
                f"cannot export to {target}: it holds {foreign[0]}, which no export wrote; name a new or empty folder"
            )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lemans-", dir=folder) as temporary:
            draft = Path(temporary)
            _write_site(listing, draft, Site(live=False, scores_only=scores_only))
            _write(draft / _MANIFEST, "\0".join(artifact_names(draft)))
            for old in set(folder.iterdir()) - {draft}:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            for new in list(draft.iterdir()):
                new.rename(folder / new.name)
    except OSError as error:
        raise ConfigError(f"cannot export to {target}: {error}; name a folder that you can write to") from error
    return listing


def _foreign_files(folder: Path) -> list[str]:
    manifest = folder / _MANIFEST
    ours = {_MANIFEST, *os.fsdecode(manifest.read_bytes()).split("\0")} if manifest.is_file() else set()
    ours |= {str(parent) for name in ours for parent in Path(name).parents}
    found = ((str(path.relative_to(folder)), path) for path in folder.rglob("*"))
    return sorted(name for name, path in found if name not in ours or path.is_symlink())


def _write_site(listing: Listing, folder: Path, site: Site) -> None:
    for name in artifact_names(STATIC):
        _write(folder / "static" / name, (STATIC / name).read_text(encoding="utf-8"))
    _write(folder / "index.html", overview_page(listing, site))
    _write(folder / "trials.html", trials_page(listing, site))
    for (left, right), pair in listing.flipped_pairs.items():
        _write(folder / "pairs" / left / f"{right}.html", pair_page_html(pair, listing, site))
    for entry in listing.by_key.values():
        page = trial_page_html(entry, site)
        for name in () if site.scores_only else artifact_names(entry.directory):
            published = published_name(name)
            if published == name and not image_type(read_artifact(entry.directory, name, SIGNATURE_BYTES) or b""):
                # It is only named like an image, which its link could not know.
                published, link = f"{name}.txt", artifact_link(entry.key, name)
                page = page.replace(f'{link}"', f'{link}.txt"')
            _copy(entry, name, folder / "api" / "runs" / entry.key / "artifacts" / published)
        _write(folder / "trials" / f"{entry.key}.html", page)


def _copy(entry: Entry, name: str, path: Path) -> None:
    source = open_artifact(entry.directory, name)
    if source is None:
        return
    with source:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as copy:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            # A name out of a sandbox, too long or taken once it has its ending, must not stop the export.
            if error.errno not in (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR):
                raise
            print(one_line(f"left out {entry.directory / name}: {error.strerror}"), file=sys.stderr)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))

"""Benches that are named by a git URL or by an entry of a Harbor registry. Each is fetched once, into the user's cache.

Every pytest run that names a bench imports this, so it uses only the standard library.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit, urlunsplit

from pytest_lemans.bench.git import run_git
from pytest_lemans.bench.locate import FETCHED, fetched_home, user_cache
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import listed, one_line, tail

_COMMIT_FILE = ".commit"
_LINKS_FILE = ".outward-links.json"
_LARGEST_REGISTRY = 256 * 2**20
_TIMEOUT = 60


def bench_at(name: str | os.PathLike[str], base: Path | None = None, registry: str | None = None) -> Path:
    """The folder that a user's name for a bench stands for. Relative paths start at `base`."""
    text, base = os.fspath(name), base or Path.cwd()
    if registry:
        return _from_registry(text, registry, base)
    if is_url(text):
        return _from_git(text)
    if re.match(r"(https?|ssh|git|file)://|git@", text) and not os.path.exists(base / text):
        raise ConfigError(
            f"{_shown(text)} is not a folder. Name a repository as pip does: git+URL[@REF][#subdirectory=DIR]"
        )
    # Links are kept, as pytest keeps them. A shell leaves the `~` of `--flag=~/path` alone.
    return Path(os.path.normpath(base / os.path.expanduser(text)))


def is_url(name: str) -> bool:
    return re.match(r"git\+\w+://", name) is not None


def commit_of(path: Path) -> str | None:
    """Of the fetched repository that `path` really lies in."""
    home = fetched_home(Path(os.path.realpath(path)))
    return (home / _COMMIT_FILE).read_text() if home and (home / _COMMIT_FILE).exists() else None


def outward_links(home: Path) -> list[Path]:
    """Those by which a fetched repository could have this machine's files read, as if they were its own."""
    file = home / _LINKS_FILE
    return [home / name for name in json.loads(file.read_bytes())] if file.exists() else []


# Repositories.


def _from_git(text: str) -> Path:
    try:
        parts = urlsplit(text.removeprefix("git+"))
    except ValueError as error:
        raise ConfigError(f"{_shown(text)} is not a URL ({_shown(str(error))}); write git+URL[@REF]") from None
    path, _, ref = parts.path.rpartition("@") if "@" in parts.path else (parts.path, "", "")
    fragment = parse_qs(parts.fragment, keep_blank_values=True)
    if unknown := fragment.keys() - {"subdirectory", "egg"}:
        raise ConfigError(f"{_shown(text)}: #{one_line(min(unknown))} is not known; write #subdirectory=DIR")
    url = urlunsplit(parts._replace(path=path, fragment=""))
    return _inside(_checkout(url, unquote(ref)), fragment.get("subdirectory", [""])[-1], url)


def _inside(checkout: Path, name: str, url: str) -> Path:
    path = Path(os.path.normpath(checkout / name.lstrip("/")))
    if not path.exists() or not path.resolve().is_relative_to(checkout.resolve()):
        there = listed([each.name for each in checkout.iterdir() if each.is_dir() and each.name != ".git"])
        raise ConfigError(f"{_shown(url)} holds no {one_line(name)}; its top folders are: {there or 'none'}")
    return path


def _checkout(url: str, ref: str) -> Path:
    if ref.startswith("-") or ":" in ref or "\0" in ref:
        raise ConfigError(f"{_shown(url)}: {one_line(ref)} is not the name of a branch, a tag or a commit")
    name = _plain(PurePosixPath(url.rstrip("/")).name.removesuffix(".git"))

    def fetch(home: Path) -> None:
        print(f"lemans: fetching {_shown(url)} {one_line(ref)}".rstrip(), file=sys.stderr, flush=True)
        (folder := home / name).mkdir()
        repository = _Repository(folder, url)
        repository.git("init", "--quiet", "--template=")
        repository.git("config", "remote.origin.url", _shown(url))
        try:
            repository.git("fetch", "--quiet", "--depth=1", "--", url, ref or "HEAD")
            commit = "FETCH_HEAD"
        except ConfigError:
            if not re.fullmatch(r"[0-9a-f]{4,64}", ref):
                raise
            # No server takes an abbreviated commit, and some take none.
            repository.git("fetch", "--quiet", "--tags", "--", url, "+refs/heads/*:refs/remotes/origin/*")
            commit = ref
        repository.git("checkout", "--quiet", "--detach", f"{commit}^{{commit}}")
        if (folder / ".gitmodules").exists():
            repository.git("submodule", "update", "--quiet", "--init", "--recursive")
        links = (Path(parent, each) for parent, folders, files in os.walk(folder) for each in (*folders, *files))
        outward = [each for each in links if each.is_symlink() and not _stays(each, folder)]
        (home / _LINKS_FILE).write_text(json.dumps([each.relative_to(home).as_posix() for each in outward]))
        (home / _COMMIT_FILE).write_text(repository.git("rev-parse", "HEAD").strip())

    return _once(name, [_shown(url), ref], fetch) / name


def _stays(link: Path, checkout: Path) -> bool:
    return Path(os.path.realpath(link)).is_relative_to(os.path.realpath(checkout))


class _Repository(NamedTuple):
    folder: Path
    url: str

    def git(self, *arguments: str) -> str:
        # The user's own settings must not change a task's bytes, nor run anything on what arrives.
        settings = ("core.autocrlf=false", "core.eol=lf", f"core.hooksPath={os.devnull}", "protocol.ext.allow=never")
        ran = run_git(self.folder, *(word for setting in settings for word in ("-c", setting)), *arguments)
        if ran.returncode:
            said = tail(_shown(ran.stderr.decode(errors="replace")))
            raise ConfigError(f"{_shown(self.url)} cannot be fetched; check the URL, its @REF and your access:\n{said}")
        return ran.stdout.decode(errors="replace")


def _once(name: str, key: object, fill: Callable[[Path], None]) -> Path:
    """It appears whole or not at all, so runs that fetch side by side all use the first one's."""
    cache = user_cache(*FETCHED)
    home = cache / f"{name}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]}"
    if home.exists():
        return home
    try:
        cache.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".fetching-", dir=cache))
        try:
            fill(draft)
            draft.rename(home)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        if not home.exists():
            raise ConfigError(f"{name} cannot be kept in {cache}: {error.strerror}. Set XDG_CACHE_HOME") from None
    return home


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)[:100].strip(".-") or "bench"


def _shown(text: str) -> str:
    """Without the token or password that a URL may hold. ssh needs its user, which is no secret."""
    return re.sub(r"(?<=https://)[^/@\s]*@|(?<=http://)[^/@\s]*@", "", text)


# Registries.


def _from_registry(wanted: str, registry: str, base: Path) -> Path:
    """A folder of links to the entry's tasks, which may come from several repositories."""
    file = _registry_file(registry, base)
    try:
        entry = _entry(json.loads(file.read_bytes()), wanted, registry)
        tasks = [(str(task["name"]), _task_of(task, file, registry)) for task in entry["tasks"]]
    except OSError as error:
        raise ConfigError(f"{_shown(registry)}: the registry cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"{_shown(registry)} is not a Harbor registry ({type(error).__name__}: {one_line(str(error))}). "
            "It must be a JSON list of entries, each with a name, a version and tasks that have a name and a path"
        ) from None
    name = _plain(entry["name"])

    def link(home: Path) -> None:
        (home / name).mkdir()
        for number, (task, folder) in enumerate(tasks, 1):
            place = home / name / _plain(task)
            (place.with_name(f"{place.name}-{number}") if os.path.lexists(place) else place).symlink_to(folder)

    return _once(name, [(task, str(folder)) for task, folder in tasks], link) / name


def _registry_file(registry: str, base: Path) -> Path:
    if not re.match(r"https?://", registry):
        path = bench_at(registry, base)
        return path / "registry.json" if path.is_dir() else path

    def download(home: Path) -> None:
        import httpx

        try:
            with httpx.stream("GET", registry, follow_redirects=True, timeout=_TIMEOUT) as response:
                content = bytearray()
                for chunk in response.raise_for_status().iter_bytes():
                    content += chunk
                    if len(content) > _LARGEST_REGISTRY:
                        raise ValueError(f"it is larger than {_LARGEST_REGISTRY >> 20} MB")
            # A page that is not JSON must not be kept.
            json.loads(content)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, RecursionError) as error:
            cause = one_line(_shown(str(error)))
            raise ConfigError(f"{_shown(registry)} gives no registry.json: {cause}. Check the URL") from None
        (home / "registry.json").write_bytes(content)

    return _once("registry", _shown(registry), download) / "registry.json"


def _entry(entries: list[dict[str, Any]], wanted: str, registry: str) -> dict[str, Any]:
    name, _, version = wanted.partition("@")
    versions = {str(entry["version"]): entry for entry in entries if entry["name"] == name}
    if not versions:
        names = listed({str(entry["name"]) for entry in entries}, most=30)
        raise ConfigError(f"{_shown(registry)} has no entry {one_line(name)!r}; give --lemans-bench one of: {names}")
    if version and version not in versions:
        raise ConfigError(f"{_shown(registry)} has no version {one_line(version)!r} of {name}, only {listed(versions)}")
    # As in Harbor: `head` if there is one, else the highest.
    newest = max(versions, key=lambda each: (each == "head", [*map(int, re.findall(r"\d{1,18}", each))], each))
    return versions[version or newest]


def _task_of(task: dict[str, Any], file: Path, registry: str) -> Path:
    home, url, name = fetched_home(file), task.get("git_url"), task["path"]
    if url:
        # A stranger's registry must not name this machine's own repositories.
        if home and not re.match(r"(https?|ssh|git)://|\w+@[\w.-]+:", url) and "file://" not in registry:
            raise ConfigError(f"{_shown(registry)}: {one_line(url)} is on this machine, and the registry is not")
        url = url if "://" in url or ":" in url else os.path.abspath(file.parent / url)
        return _inside(_checkout(url, task.get("git_commit_id") or ""), name, url)
    # Harbor starts at the current folder, so such paths are written from the top of their repository.
    for folder in file.parents:
        path = folder / name
        if path.is_dir() and (not home or path.resolve().is_relative_to(home.resolve())):
            return Path(os.path.normpath(path))
    raise ConfigError(
        f"{_shown(registry)}: the task {one_line(name)} has no git_url, and is not beside the registry or above it. "
        "Name the registry in its repository: git+URL#subdirectory=PATH/registry.json"
    )

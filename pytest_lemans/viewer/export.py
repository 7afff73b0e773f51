"""Writes the viewer's pages as static files."""

import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.artifacts import artifact_names, open_artifact, read_artifact
from pytest_lemans.text import one_line
from pytest_lemans.viewer.catalogue import Catalogue, Entry, Listing
from pytest_lemans.viewer.files import SIGNATURE_BYTES, STATIC, image_type, published_name
from pytest_lemans.viewer.overview import overview_page
from pytest_lemans.viewer.rendering import Site, artifact_link
from pytest_lemans.viewer.trial import trial_page_html
from pytest_lemans.viewer.trial_list import trials_page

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
    for entry in listing.entries:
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

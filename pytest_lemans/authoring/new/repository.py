"""Reads a commit and its parent from a repository's objects alone, so that no setting or checkout has a say."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

EXECUTABLE, LINK, SUBMODULE = "100755", "120000", "160000"
_SHA1_LENGTH = 40
_NO_SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "HOME": os.devnull,
    "XDG_CONFIG_HOME": os.devnull,
}


@dataclass(frozen=True)
class Entry:
    mode: str
    blob: str


Files = Mapping[str, Entry]


@dataclass(frozen=True)
class Commit:
    sha: str
    parents: tuple[str, ...]
    message: str
    people: tuple[str, ...]
    """The names of its author and committer."""


@dataclass(frozen=True)
class Repository:
    directory: Path
    scratch: Path
    """An empty repository that borrows the objects of `directory`, and takes all that is written."""

    def commit(self, revision: str) -> Commit:
        found = _git(self.directory, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        sha = found.stdout.decode().strip()
        if found.returncode or not sha.isalnum():
            raise ConfigError(
                f"{self.directory} has no commit {revision!r}, or several that start so; "
                "copy a full SHA from `git log`, or `git fetch` it first"
            )
        if len(sha) != _SHA1_LENGTH:
            raise ConfigError(f"{self.directory} uses SHA-256, whose patches a sandbox cannot apply; use a SHA-1 copy")
        head, _, body = self._read("cat-file", "commit", sha).partition(b"\n\n")
        headers = [line.partition(" ")[::2] for line in head.decode(errors="replace").split("\n")]
        try:
            message = body.decode(dict(headers).get("encoding", "utf-8"), errors="replace")
        except LookupError:
            message = body.decode(errors="replace")
        parents = tuple(value for key, value in headers if key == "parent")
        people = tuple(value.partition("<")[0].strip() for key, value in headers if key in ("author", "committer"))
        return Commit(sha, parents, message, people)

    def has(self, sha: str) -> bool:
        return _git(self.scratch, "cat-file", "-e", sha, stdin=b"", **_NO_SETTINGS).returncode == 0

    def files(self, sha: str) -> dict[str, Entry]:
        files = {}
        for line in self._read("ls-tree", "-r", "-z", sha).split(b"\0")[:-1]:
            details, _, path = os.fsdecode(line).partition("\t")
            if {"", ".", "..", ".git"}.intersection(path.lower().split("/")):
                raise ConfigError(f"{sha[:12]} holds {path!r}, which git would not check out; choose another commit")
            mode, _, blob = details.split()
            files[path] = Entry(mode, blob)
        return files

    def content(self, entry: Entry) -> bytes:
        return self._read("cat-file", "blob", entry.blob)

    def patch(self, before: Files, after: Files) -> bytes:
        return self._read("diff-tree", "-p", "--binary", "--no-renames", self._tree(before), self._tree(after))

    def _tree(self, files: Files) -> str:
        listing = b"".join(os.fsencode(f"{entry.mode} {entry.blob}\t{path}\0") for path, entry in files.items())
        self._read("update-index", "-z", "--index-info", stdin=listing)
        tree = self._read("write-tree").decode().strip()
        # A diff would read .gitattributes from the index.
        (self.scratch / "index").unlink(missing_ok=True)
        return tree

    def _read(self, *arguments: str, stdin: bytes = b"") -> bytes:
        ran = _git(self.scratch, *arguments, stdin=stdin, **_NO_SETTINGS)
        if ran.returncode:
            raise ConfigError(
                f"cannot read {self.directory}: {_complaint(ran)}. If it is a partial clone, clone it without --filter"
            )
        return ran.stdout


@contextmanager
def opened(directory: Path) -> Iterator[Repository]:
    found = _git(directory, "rev-parse", "--git-path", "objects")
    if found.returncode:
        raise ConfigError(f"--repo {directory}: {_complaint(found)}; name the folder of a git clone")
    objects = os.path.realpath(directory / os.fsdecode(found.stdout.removesuffix(b"\n")))
    with tempfile.TemporaryDirectory(prefix="lemans-new-") as folder:
        repository = Repository(directory, Path(folder))
        repository._read("init", "--quiet", "--bare", "--template=")
        Path(folder, "objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
        yield repository


def _git(folder: Path, *arguments: str, stdin: bytes = b"", **variables: str) -> subprocess.CompletedProcess[bytes]:
    # The user's own files stay, for `safe.directory`. Variables such as GIT_DIR would name another repository.
    kept = {
        name: value for name, value in os.environ.items() if name == "GIT_CONFIG_GLOBAL" or not name.startswith("GIT_")
    }
    environment = {**kept, "GIT_NO_REPLACE_OBJECTS": "1", "GIT_NO_LAZY_FETCH": "1", **variables}
    try:
        return subprocess.run(["git", "-C", folder, *arguments], input=stdin, capture_output=True, env=environment)
    except OSError as error:
        raise ConfigError(f"cannot run git: {error.strerror}; install it") from None


def _complaint(ran: subprocess.CompletedProcess[bytes]) -> str:
    return one_line(ran.stderr.decode(errors="replace").removeprefix("fatal: "))

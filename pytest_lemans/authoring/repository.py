"""A repository's commit, as a solution and its tests."""

import gzip
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pytest_lemans.bench.git import run_git
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

# Reads a commit and its parent from a repository's objects alone, so that no setting or checkout has a say.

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

    def asked(self, option: str) -> str:
        """What `git rev-parse` says of the user's clone."""
        return os.fsdecode(_git(self.directory, "rev-parse", "--quiet", *option.split()).stdout).strip()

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
        head, _, body = self.read("cat-file", "commit", sha).partition(b"\n\n")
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
        for line in self.read("ls-tree", "-r", "-z", sha).split(b"\0")[:-1]:
            details, _, path = os.fsdecode(line).partition("\t")
            if {"", ".", "..", ".git"}.intersection(path.lower().split("/")):
                raise ConfigError(f"{sha[:12]} holds {path!r}, which git would not check out; choose another commit")
            mode, _, blob = details.split()
            files[path] = Entry(mode, blob)
        return files

    def content(self, entry: Entry) -> bytes:
        return self.read("cat-file", "blob", entry.blob)

    def patch(self, before: Files, after: Files) -> bytes:
        return self.read("diff-tree", "-p", "--binary", "--no-renames", self._tree(before), self._tree(after))

    def contents(self, files: Files) -> dict[str, bytes]:
        listing, found, at = self.read("cat-file", "--batch", stdin=_lines(files)), {}, 0
        for path in files:
            head = listing[at : (at := listing.index(b"\n", at) + 1)].split()
            if head[-1] == b"missing":
                raise ConfigError(f"cannot read {path} of {self.directory}. If it is a partial clone, clone it whole")
            found[path], at = listing[at : at + int(head[2])], at + int(head[2]) + 1
        return found

    def archive(self, files: Files) -> bytes:
        """A .tar.gz. `git archive` would obey the repository's export rules, and leave out its tests."""
        buffer = io.BytesIO()
        with gzip.GzipFile(fileobj=buffer, mode="w", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
            for path, content in self.contents(files).items():
                member = tarfile.TarInfo(path)
                # Some build tools take no file from before 1980.
                member.mtime, member.mode = 10**9, 0o755 if files[path].mode == EXECUTABLE else 0o644
                if files[path].mode == LINK:
                    member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(content)
                else:
                    member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return buffer.getvalue()

    def _tree(self, files: Files) -> str:
        listing = b"".join(os.fsencode(f"{entry.mode} {entry.blob}\t{path}\0") for path, entry in files.items())
        self.read("update-index", "-z", "--index-info", stdin=listing)
        tree = self.read("write-tree").decode().strip()
        # A diff would read .gitattributes from the index.
        (self.scratch / "index").unlink(missing_ok=True)
        return tree

    def read(self, *arguments: str, stdin: bytes = b"") -> bytes:
        ran = _git(self.scratch, *arguments, stdin=stdin, **_NO_SETTINGS)
        if ran.returncode:
            raise ConfigError(
                f"cannot read {self.directory}: {_complaint(ran)}. If it is a partial clone, clone it without --filter"
            )
        return ran.stdout


def _lines(files: Files) -> bytes:
    return "".join(f"{entry.blob}\n" for entry in files.values()).encode()


@contextmanager
def opened(directory: Path) -> Iterator[Repository]:
    found = _git(directory, "rev-parse", "--git-path", "objects")
    if found.returncode:
        raise ConfigError(f"{directory}: {_complaint(found)}; name the folder of a git clone")
    objects = os.path.realpath(directory / os.fsdecode(found.stdout.removesuffix(b"\n")))
    with tempfile.TemporaryDirectory(prefix="lemans-new-") as folder:
        repository = Repository(directory, Path(folder))
        repository.read("init", "--quiet", "--bare", "--template=")
        Path(folder, "objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
        if (shallow := Path(objects).with_name("shallow")).is_file():
            shutil.copy(shallow, folder)
        yield repository


def _git(folder: Path, *arguments: str, stdin: bytes = b"", **variables: str) -> subprocess.CompletedProcess[bytes]:
    # The user's own files stay, for `safe.directory`. Any other variable could change what is read.
    unset = {name: None for name in os.environ if name.startswith("GIT_") and name != "GIT_CONFIG_GLOBAL"}
    own = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_NO_LAZY_FETCH": "1", **variables}
    return run_git(folder, *arguments, stdin=stdin, variables={**unset, **own})


def _complaint(ran: subprocess.CompletedProcess[bytes]) -> str:
    return one_line(ran.stderr.decode(errors="replace").removeprefix("fatal: "))


# Tells a repository's tests, and what configures their runner, from its code.

_SCRIPTS = ("js", "jsx", "cjs", "mjs", "ts", "tsx", "cts", "mts")
TEST_NAMES = (
    *("test_*.py", "*_test.py", "test.py", "tests.py", "conftest.py"),
    *(f"{stem}.{suffix}" for stem in ("*[._-]test", "*.spec", "test-*", "test") for suffix in _SCRIPTS),
    *("*_test.rb", "test_*.rb", "*_spec.rb", "*_test.go", "tests.rs", "*_test.rs", "*_tests.rs"),
    *("*Test.java", "*Tests.java", "*Test.kt", "*.snap"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", ".rspec", ".mocharc.*"),
    *("jest.config.*", "jest.setup.*", "vitest.config.*", "vitest.setup.*"),
)
MANIFESTS = ("pyproject.toml", "setup.cfg", "package.json", ".npmrc", "Rakefile", "Makefile")
"""They can configure a runner, and also be part of a fix."""

_FOLDERS = {"test", "tests", "spec", "specs", "testdata", "__tests__", "__snapshots__", "__mocks__", "__fixtures__"}
# Deeper down these are often code, as numpy.testing is.
_TOP_FOLDERS = {"testing", "fixtures", "e2e"}


@dataclass(frozen=True)
class Conventions:
    tests: tuple[str, ...] = ()
    not_tests: tuple[str, ...] = ()
    """The author's patterns. These win."""

    def is_test(self, path: str) -> bool:
        if self.is_exempt(path):
            return False
        name = PurePosixPath(path).name
        return matches(path, self.tests) or bool(test_folders(path)) or any(fnmatchcase(name, n) for n in TEST_NAMES)

    def is_exempt(self, path: str) -> bool:
        return matches(path, self.not_tests)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern starts at the repository's top, and may name a folder. `*` crosses folders."""
    cleaned = (str(PurePosixPath(pattern)) for pattern in patterns)
    return any(
        f"{path}/".startswith(f"{pattern}/") or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
        for pattern in cleaned
    )


def test_folders(path: str) -> list[str]:
    """Those above `path` that are named as folders of tests are, the outermost first."""
    parts = path.split("/")
    return [
        "/".join(parts[: depth + 1])
        for depth, name in enumerate(parts[:-1])
        if name in _FOLDERS or (depth == 0 and name in _TOP_FOLDERS)
    ]


# Divides what a commit changed into the solution and the hidden tests.

# pytest would obey one that the agent adds.
_READ_IF_PRESENT = ("pyproject.toml", "setup.cfg")


@dataclass(frozen=True)
class Split:
    solution: list[str]
    tests: list[str]
    """The changed ones, deleted ones included."""
    installed: list[str]
    """What the grader makes as the commit has it: `tests`, and what `restore` cannot put right."""
    restore: list[str]


def split(before: Files, after: Files, conventions: Conventions, command: str) -> Split:
    paths = sorted({*before, *after})
    for flag, patterns in (("--test", conventions.tests), ("--not-test", conventions.not_tests)):
        for pattern in patterns:
            if not any(matches(path, [pattern]) for path in paths):
                raise ConfigError(f"{flag} {pattern!r} matches no file; give a path from the repository's top")
    all_tests = set(filter(conventions.is_test, paths))
    changed = [path for path in paths if before.get(path) != after.get(path)]
    tests = [path for path in changed if path in all_tests]
    solution = [path for path in changed if path not in all_tests]
    if not changed:
        raise ConfigError("the commit changes nothing; choose one that fixes a bug and tests the fix")
    if not any(path in after for path in tests):
        raise ConfigError(
            f"the commit adds or changes no test, only {listed(changed)}. Name its tests with --test PATH, or choose "
            "another commit. Tests inside a file of the fix, as Rust often has them, cannot be hidden"
        )
    if not solution:
        raise ConfigError(
            f"the commit changes only tests, so there is nothing to solve: {listed(tests)}. "
            "Name the files of the fix with --not-test PATH, or choose another commit"
        )

    manifests = {path for path in paths if PurePosixPath(path).name in MANIFESTS}
    manifests.update(_READ_IF_PRESENT if "pytest" in command else ())
    if manifests.issuperset(solution):
        # They are the fix, so the agent's must count.
        manifests.difference_update(solution)
    words = {word.removeprefix("./") for word in re.split(r"""[\s;&|()<>'"=]+""", command)}
    scripts = words.intersection(before).difference(solution)
    guarded = all_tests | {path for path in manifests | scripts if not conventions.is_exempt(path)}

    mixed = {folder for path in paths if path not in guarded for folder in test_folders(path)}
    places = {path: next((top for top in test_folders(path) if top not in mixed), path) for path in guarded}
    unspellable = {path for path, place in places.items() if not _can_be_listed(place)}
    restore = {place for path, place in places.items() if path not in unspellable}
    return Split(solution, tests, sorted(guarded.intersection(changed) | unspellable), sorted(restore))


def overlaid(before: Files, after: Files, paths: Iterable[str]) -> Files:
    """`before`, with these paths as they are `after`."""
    chosen = set(paths)
    kept = {path: entry for path, entry in before.items() if path not in chosen}
    return kept | {path: after[path] for path in chosen & after.keys()}


def _can_be_listed(path: str) -> bool:
    """Under `restore`, which takes some names for a pattern or for two paths."""
    return path.isprintable() and path == path.strip() and "*" not in path and ", " not in path


def listed(paths: list[str], limit: int = 8) -> str:
    more = f" and {len(paths) - limit} more" if len(paths) > limit else ""
    return ", ".join(one_line(path.replace("\n", "\\n")) for path in paths[:limit]) + more

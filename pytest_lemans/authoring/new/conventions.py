"""Tells a repository's tests, and what configures their runner, from its code."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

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

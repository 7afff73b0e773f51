"""The checks that a task's tests declare."""

from collections.abc import Sequence
from functools import lru_cache

from pytest_lemans.bench.files import TaskFile
from pytest_lemans.graders.scan.model import MINITEST_FILE, PYTEST_FILE, Declared
from pytest_lemans.graders.scan.python import scan_python

__all__ = ["Declared", "declared_checks"]

_SUFFIXES = {MINITEST_FILE: (".rb",), PYTEST_FILE: (".py", ".ini", ".toml", ".cfg")}


def declared_checks(tests: Sequence[TaskFile]) -> Declared | None:
    """None when there is neither a Minitest nor a pytest grader. Of the two, Minitest comes first."""
    names = {file.name for file in tests}
    for entry, suffixes in _SUFFIXES.items():
        if entry in names:
            return _scan(entry, tuple((file.name, file.read()) for file in tests if file.name.endswith(suffixes)))
    return None


@lru_cache(maxsize=256)
def _scan(entry: str, sources: tuple[tuple[str, bytes], ...]) -> Declared:
    try:
        if entry == PYTEST_FILE:
            return scan_python(dict(sources))
        # Only benches with Ruby graders pay for loading the parser.
        from pytest_lemans.graders.scan.ruby import scan_ruby

        return scan_ruby(dict(sources))
    except RecursionError:
        return Declared(entry, {})

"""Divides what a commit changed into the solution and the hidden tests."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from pytest_lemans.authoring.new.conventions import MANIFESTS, Conventions, matches, test_folders
from pytest_lemans.authoring.new.repository import Files
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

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


def _can_be_listed(path: str) -> bool:
    """Under `restore`, which takes some names for a pattern or for two paths."""
    return path.isprintable() and path == path.strip() and "*" not in path and ", " not in path


def listed(paths: list[str], limit: int = 8) -> str:
    more = f" and {len(paths) - limit} more" if len(paths) > limit else ""
    return ", ".join(one_line(path.replace("\n", "\\n")) for path in paths[:limit]) + more

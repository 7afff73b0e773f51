"""The tasks that a run did not try: they ask for what cannot be given, or they failed their proof."""

from collections.abc import Mapping

from pytest_lemans.reports.figures import counted
from pytest_lemans.text import one_line

Untried = Mapping[tuple[str, str], int]
"""The number of trials, by task and reason."""


def unsupported_lines(unsupported: Untried, most: int | None = 20) -> list[str]:
    return _lines(unsupported, "skipped as unsupported", most)


def broken_lines(broken: Untried, most: int | None = 20) -> list[str]:
    return _lines(broken, "not run, because the task is BROKEN", most)


def _lines(untried: Untried, why: str, most: int | None) -> list[str]:
    if not untried:
        return []
    tasks = counted(len({task for task, _ in untried}), "task")
    lines = [f"  {one_line(task)}: {one_line(reason, 600)}" for task, reason in sorted(untried)]
    if most is not None and len(lines) > most:
        lines[most:] = [f"  and {len(lines) - most} more"]
    return [f"{counted(sum(untried.values()), 'trial')} of {tasks} {why}, and in no rate:", *lines]

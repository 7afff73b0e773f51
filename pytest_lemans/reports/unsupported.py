"""The tasks that a run skipped, because they ask for what cannot be given."""

from collections.abc import Mapping

from pytest_lemans.reports.figures import counted
from pytest_lemans.text import one_line

Unsupported = Mapping[tuple[str, str], int]
"""The number of trials, by task and reason."""


def unsupported_lines(unsupported: Unsupported, most: int | None = 20) -> list[str]:
    if not unsupported:
        return []
    tasks = counted(len({task for task, _ in unsupported}), "task")
    lines = [f"  {one_line(task)}: {one_line(reason, 600)}" for task, reason in sorted(unsupported)]
    if most is not None and len(lines) > most:
        lines[most:] = [f"  and {len(lines) - most} more"]
    return [f"{counted(sum(unsupported.values()), 'trial')} of {tasks} skipped as unsupported, and in no rate:", *lines]

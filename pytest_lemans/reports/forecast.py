"""What a trial is likely to cost, going by stored ones."""

from collections.abc import Callable, Sequence

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.tally import Entrant, grouped, mean_of_task_means


class Forecast:
    """The mean of the entrant's scored trials of the task, or else its mean over the tasks that it has done."""

    def __init__(self, rows: Sequence[Row], value: Callable[[Row], float | None]) -> None:
        scored = [row for row in rows if row.scored]
        by_task = grouped(scored, lambda row: (Entrant.of(row), row.task))
        self._by_task = {key: mean_of_task_means(group, value) for key, group in by_task.items()}
        self._overall = {key: mean_of_task_means(group, value) for key, group in grouped(scored, Entrant.of).items()}

    def of(self, entrant: Entrant, task: str) -> float | None:
        known = self._by_task.get((entrant, task))
        return self._overall.get(entrant) if known is None else known

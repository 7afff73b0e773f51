"""The work that waits for a worker, in one lane for each model, so that no model holds up the others."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Batch:
    position: int
    indices: list[int]
    model: str | None = None
    """None for work that calls no model."""
    most_in_flight: int | None = None


class Lanes:
    def __init__(self, throttled: Callable[[Collection[str]], Collection[str]]) -> None:
        self._throttled = throttled
        self._lanes: dict[str | None, deque[Batch]] = defaultdict(deque)

    def __bool__(self) -> bool:
        return any(self._lanes.values())

    def add(self, batch: Batch) -> None:
        self._lanes[batch.model].append(batch)

    def put_back(self, batch: Batch) -> None:
        self._lanes[batch.model].appendleft(batch)

    def take(self, running: Sequence[Batch], *, last_worker: bool) -> Batch | None:
        """The earliest batch within its model's cap, unless that would starve another."""
        in_flight = Counter(batch.model for batch in running)
        heads = [lane[0] for lane in self._lanes.values() if lane]
        ready = [batch for batch in heads if not batch.most_in_flight or in_flight[batch.model] < batch.most_in_flight]
        if not ready:
            return None
        models = [batch.model for batch in ready if batch.model]
        passed_over = set(self._throttled(models)) if models and len(ready) > 1 else set()
        # A throttle that begins later would otherwise find one model on every worker.
        hog = running[0].model if last_worker and len(in_flight) == 1 else None
        chosen = min(
            ready, key=lambda batch: (batch.model in passed_over, bool(hog) and batch.model == hog, batch.position)
        )
        return self._lanes[chosen.model].popleft()

"""An xdist scheduler that gives a worker one trial at a time, so that none is queued behind a slow one.

A worker starts an item only once it knows the next. So every worker adds a `Pause` to the end of its items,
and every batch ends with that.
"""

import random
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Protocol

import pytest

from pytest_lemans.session.lanes import Batch, Lanes
from pytest_lemans.session.plan import Plan

Node = Any


class Pause(pytest.Item):
    def runtest(self) -> None:
        """Never reached: `PausingWorker` passes over it."""


class PausingWorker:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        session.items.append(Pause.from_parent(session, name="pause"))
        try:
            return (yield)
        finally:
            session.items.pop()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        return isinstance(item, Pause) or None


class Supervisor(Protocol):
    @property
    def stopping(self) -> bool: ...

    def stop(self, reason: str) -> None: ...

    def begin(self, nodeids: Sequence[str]) -> None:
        """Called once, with what was selected, before anything is sent to a worker."""

    def recover(self, nodeid: str, worker: str) -> bool:
        """A trial's worker has died. Returns whether the trial is to run again."""

    def throttled(self, models: Collection[str]) -> Collection[str]:
        """Those whose calls are paused just now."""


class OneTrialAtATime:
    """Ordinary tests go out a file at a time, or all together where they are not to be split."""

    def __init__(self, supervisor: Supervisor, plan: Plan, workers: int, *, split_tests: bool) -> None:
        self._supervisor = supervisor
        self._plan = plan
        self._workers = workers
        self._split_tests = split_tests
        self._collection: list[str] | None = None
        self._collected: set[Node] = set()
        self._assigned: dict[Node, list[int]] = {}
        self._running: dict[Node, Batch] = {}
        self._queue = Lanes(supervisor.throttled)
        self._begun = False

    @property
    def nodes(self) -> list[Node]:
        return list(self._assigned)

    @property
    def busy_nodes(self) -> list[Node]:
        return [node for node, batch in self._assigned.items() if batch]

    @property
    def collection_is_completed(self) -> bool:
        return len(self._collected) >= self._workers

    @property
    def has_pending(self) -> bool:
        return bool(self._queue or self.busy_nodes)

    @property
    def tests_finished(self) -> bool:
        # Idle workers stay to the end, since a crash can put a trial back in the queue.
        return self._begun and not self.has_pending

    def add_node(self, node: Node) -> None:
        self._assigned[node] = []

    def add_node_collection(self, node: Node, collection: Sequence[str], group_names: object = None) -> None:
        if self._collection is None:
            self._collection = list(collection)
        if self._collection == list(collection):
            self._collected.add(node)
        else:
            self._supervisor.stop(f"worker {node.gateway.id} collected different tests from the others")

    def schedule(self) -> None:
        if not self._begun:
            assert self._collection is not None
            self._supervisor.begin(self._collection)
            for batch in self._batches(self._collection):
                self._queue.add(batch)
            self._begun = True
        self._dispatch()

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        if item_index in self._assigned[node]:
            self._assigned[node].remove(item_index)
        self._dispatch()

    def mark_test_pending(self, item: str) -> None:
        assert self._collection
        self._queue.put_back(self._batch(-1, [self._collection.index(item)]))
        self._dispatch()

    def remove_node(self, node: Node) -> str | None:
        """Returns the ordinary test that the node died in, for xdist to report."""
        batch = self._assigned.pop(node)
        if not batch:
            return None
        assert self._collection
        nodeid = self._collection[batch[0]]
        is_trial = nodeid in self._plan.cells
        unfinished = batch if is_trial and self._supervisor.recover(nodeid, node.gateway.id) else batch[1:]
        if unfinished:
            self._queue.put_back(replace(self._running[node], indices=unfinished))
        self._dispatch()
        return None if is_trial else nodeid

    def _batches(self, collection: list[str]) -> list[Batch]:
        trials = [[index] for index, nodeid in enumerate(collection) if nodeid in self._plan.cells]
        if self._plan.shuffled:
            random.SystemRandom().shuffle(trials)
        tests = [index for index, nodeid in enumerate(collection) if nodeid not in self._plan.cells]
        files = groupby(tests, key=lambda index: self._split_tests and collection[index].partition("::")[0])
        groups = [list(indices) for _, indices in files] + trials
        return [self._batch(position, indices) for position, indices in enumerate(groups)]

    def _batch(self, position: int, indices: list[int]) -> Batch:
        assert self._collection
        cell = self._plan.cells.get(self._collection[indices[0]])
        if not cell or not cell.model or cell.nodeid in self._plan.reused or not cell.is_paid:
            return Batch(position, indices)
        return Batch(position, indices, cell.model, cell.task.agent.concurrency_of(cell.model))

    def _dispatch(self) -> None:
        for node, batch in self._assigned.items():
            if not self._queue or self._supervisor.stopping:
                return
            if batch or node not in self._collected or node.shutting_down:
                continue
            assert self._collection
            running = [self._running[busy] for busy in self.busy_nodes]
            chosen = self._queue.take(running, last_worker=len(running) + 1 == len(self._assigned))
            if chosen is None:
                return
            try:
                node.send_runtest_some([*chosen.indices, len(self._collection)])
            except OSError:
                # It has just died, and xdist is about to say so.
                self._queue.put_back(chosen)
                continue
            self._running[node] = chosen
            batch.extend(chosen.indices)

"""Which trial starts next: in one process, or in which of xdist's workers."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import Any, Protocol

import pytest

from pytest_lemans.session.flight import Flight
from pytest_lemans.session.plan import Plan

# The work that waits, in one lane for each model, so that no model holds up the others.


@dataclass(frozen=True)
class Batch:
    position: int
    indices: list[int]
    model: str | None = None
    """None for work that calls no model."""
    most_in_flight: int | None = None
    is_trial: bool = True


class Lanes:
    def __init__(self, throttled: Callable[[Collection[str]], Collection[str]], *, in_order: bool = False) -> None:
        """With `in_order` no lane gets ahead, since an experiment has no use for one side's trials alone."""
        self._throttled = throttled
        self._in_order = in_order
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
        heads = sorted(heads, key=lambda batch: batch.position)[:1] if self._in_order else heads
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


def _batches(plan: Plan, collection: Sequence[str], *, split_tests: bool) -> list[Batch]:
    """Ordinary tests go first: a file at a time, or all together where they are not to be split."""
    trials = [[index] for index, nodeid in enumerate(collection) if nodeid in plan.cells]
    if plan.shuffled:
        random.SystemRandom().shuffle(trials)
    tests = [index for index, nodeid in enumerate(collection) if nodeid not in plan.cells]
    files = groupby(tests, key=lambda index: split_tests and collection[index].partition("::")[0])
    groups = [list(indices) for _, indices in files] + trials
    return [_batch(plan, collection[indices[0]], position, indices) for position, indices in enumerate(groups)]


def _batch(plan: Plan, first: str, position: int, indices: list[int]) -> Batch:
    cell = plan.cells.get(first)
    if not cell or not cell.model or cell.nodeid in plan.reused or not cell.is_paid:
        return Batch(position, indices, is_trial=bool(cell))
    return Batch(position, indices, cell.model, cell.task.agent.concurrency_of(cell.model))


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


# pytest's loop, for a run with no workers.


class ManyInFlight:
    def __init__(self, config: pytest.Config, plan: Plan, supervisor: Supervisor) -> None:
        self._plan = plan
        self._supervisor = supervisor
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            # Files would take turns on every line.
            reporter.showfspath = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed and not session.config.option.continue_on_collection_errors:
            return None
        tests = [item for item in session.items if item.nodeid not in self._plan.cells]
        for test, following in zip_longest(tests, tests[1:]):
            session.config.hook.pytest_runtest_protocol(item=test, nextitem=following)
            _stop_if_asked(session)
        self._run_trials(session)
        _stop_if_asked(session)
        return True

    def _run_trials(self, session: pytest.Session) -> None:
        lanes = Lanes(self._supervisor.throttled, in_order=bool(self._plan.design))
        for each in _batches(self._plan, [item.nodeid for item in session.items], split_tests=False):
            if each.is_trial:
                lanes.add(each)
        running: dict[pytest.Item, Batch] = {}
        with Flight(session) as flight:
            while True:
                # Under -x too, trials in flight finish: they are paid for.
                while (free := self._plan.at_once - len(running)) and not (session.shouldfail or session.shouldstop):
                    if not (batch := lanes.take(list(running.values()), last_worker=free == 1)):
                        break
                    running[item := session.items[batch.indices[0]]] = batch
                    flight.start(item)
                if not running:
                    return
                del running[flight.wait().item]


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)


# An xdist scheduler that gives a worker no more trials than it runs at once, so that none is queued behind a slow one.

Node = Any


class WorkerScheduler:
    """A worker starts an item only once it knows the next, so every batch is sent with the index of a `Pause`."""

    def __init__(self, supervisor: Supervisor, plan: Plan, workers: int, *, split_tests: bool) -> None:
        self._supervisor = supervisor
        self._plan = plan
        self._workers = workers
        self._split_tests = split_tests
        self._collection: list[str] | None = None
        self._collected: set[Node] = set()
        self._assigned: dict[Node, list[Batch]] = {}
        """What each has not yet finished."""
        self._queue = Lanes(supervisor.throttled, in_order=bool(plan.design))
        self._begun = False

    @property
    def nodes(self) -> list[Node]:
        return list(self._assigned)

    @property
    def busy_nodes(self) -> list[Node]:
        return [node for node, batches in self._assigned.items() if batches]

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
            for batch in _batches(self._plan, self._collection, split_tests=self._split_tests):
                self._queue.add(batch)
            self._begun = True
        self._dispatch()

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        for batch in self._assigned[node]:
            if item_index in batch.indices:
                batch.indices.remove(item_index)
        self._assigned[node] = [batch for batch in self._assigned[node] if batch.indices]
        self._dispatch()

    def mark_test_pending(self, item: str) -> None:
        assert self._collection
        self._queue.put_back(_batch(self._plan, item, -1, [self._collection.index(item)]))
        self._dispatch()

    def remove_node(self, node: Node) -> str | None:
        """Returns the ordinary test that the node died in, for xdist to report."""
        died_in = None
        for batch in self._assigned.pop(node):
            assert self._collection
            nodeid = self._collection[batch.indices[0]]
            again = batch.is_trial and self._supervisor.recover(nodeid, node.gateway.id)
            if unfinished := batch.indices if again else batch.indices[1:]:
                self._queue.put_back(replace(batch, indices=unfinished))
            died_in = died_in if batch.is_trial else nodeid
        self._dispatch()
        return died_in

    def _dispatch(self) -> None:
        each_takes = self._plan.options.concurrency or 1
        open_nodes = [node for node in self._assigned if node in self._collected and not node.shutting_down]
        while self._queue and not self._supervisor.stopping:
            running = [batch for batches in self._assigned.values() for batch in batches]
            free = min(self._plan.at_once, each_takes * len(self._assigned)) - len(running)
            # Ordinary tests have a worker to themselves.
            idle = [node for node in open_nodes if all(batch.is_trial for batch in self._assigned[node])]
            node = min(idle, key=lambda node: len(self._assigned[node]), default=None)
            if free <= 0 or node is None or len(self._assigned[node]) >= each_takes:
                return
            if not (chosen := self._queue.take(running, last_worker=free == 1)):
                return
            if self._assigned[node] and not chosen.is_trial:
                self._queue.put_back(chosen)
                return
            assert self._collection
            try:
                node.send_runtest_some([*chosen.indices, len(self._collection)])
            except OSError:
                # It has just died, and xdist is about to say so.
                self._queue.put_back(chosen)
                open_nodes.remove(node)
            else:
                self._assigned[node].append(chosen)

"""Running trials in xdist's workers, and stopping them."""

import itertools
import os
import pickle
import random
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from types import FrameType
from typing import Any, Protocol

import pytest

from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.arguments import requested_bench
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Admission, Ending, RunLink

# The work that waits for a worker, in one lane for each model, so that no model holds up the others.


@dataclass(frozen=True)
class Batch:
    position: int
    indices: list[int]
    model: str | None = None
    """None for work that calls no model."""
    most_in_flight: int | None = None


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


# An xdist scheduler that gives a worker one trial at a time, so that none is queued behind a slow one.
#
# A worker starts an item only once it knows the next. So every worker adds a `Pause` to the end of its items, and every
# batch ends with that.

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
        self._queue = Lanes(supervisor.throttled, in_order=bool(plan.design))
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


# Makes SIGTERM act as Ctrl-C does, so that trials are cancelled and reported instead of lost.


class Interrupts:
    """One request to stop can arrive twice, through the process group and from a parent. The echo is ignored."""

    def __init__(self, *, impatient: bool) -> None:
        """With `impatient`, a second Ctrl-C does interrupt the clean-up of the first."""
        self._impatient = impatient
        self._stopping = False
        self._held = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
        before = {number: signal.getsignal(number) for number in numbers}
        before = {number: handler for number, handler in before.items() if handler not in (signal.SIG_IGN, None)}
        for number in before:
            signal.signal(number, self._interrupt)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def hold(self) -> None:
        """Only the report is left to do, and nothing may cut that short."""
        self._held = True

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._held or (self._stopping and not (self._impatient and number == signal.SIGINT)):
            return
        self._stopping = True
        raise KeyboardInterrupt


# Everything that the run needs from xdist's insides, in one place.

_PLAN, _CHANNEL = "lemans_plan", "lemans_channel"


def from_controller(config: pytest.Config) -> tuple[Plan, RunLink] | None:
    """None, unless this process is a worker."""
    given = getattr(config, "workerinput", {})
    if _PLAN not in given:
        return None
    plan = pickle.loads(given[_PLAN])
    _follow_controller(plan)
    config.pluginmanager.register(PausingWorker())
    return plan, _DistantRun(given[_CHANNEL])


class _DistantRun:
    """Each call goes down a channel as (number, method, arguments), and its answer comes back under that number."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        channel.setcallback(self._take, endmarker=None)

    def admit(self, nodeid: str) -> Future[Admission | Ending]:
        return self._call("admit", nodeid)

    def started(self, nodeid: str, directory: TrialDirectory) -> int:
        return int(self._call("started", nodeid, directory).result())

    def ended(self, nodeid: str) -> None:
        self._call("ended", nodeid)

    def tell(self, line: str) -> None:
        self._call("tell", line)

    def _call(self, method: str, *arguments: object) -> Future[Any]:
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        try:
            self._channel.send((number, method, pickle.dumps(arguments)))
        except OSError:
            self._take(None)
        return answer

    def _take(self, message: tuple[int, bytes] | None) -> None:
        """None says that the controller has gone."""
        for number in [message[0]] if message else list(self._answers):
            if answer := self._answers.pop(number, None):
                value = pickle.loads(message[1]) if message else KeyboardInterrupt()
                answer.set_exception(value) if isinstance(value, BaseException) else answer.set_result(value)


def _answer_calls(channel: Any, run: RunLink) -> None:
    def send(number: int, value: object) -> None:
        # xdist reports a worker that has died.
        with suppress(OSError):
            channel.send((number, pickle.dumps(value)))

    def take(call: tuple[int, str, bytes]) -> None:
        number, method, arguments = call
        try:
            value = getattr(run, method)(*pickle.loads(arguments))
        except Exception as error:
            value = error
        if isinstance(value, Future):
            value.add_done_callback(lambda done: send(number, done.result()))
        else:
            send(number, value)

    channel.setcallback(take)


def _follow_controller(plan: Plan) -> None:
    # One that starts while the disk is full would choose another folder, where nobody looks for what it leaves.
    tempfile.tempdir = str(plan.scratch.parent)
    parent = os.getppid()

    def stop_when_orphaned() -> None:
        """Left to xdist, it would work on for seconds, and could score a cell that a resume is running again."""
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_when_orphaned, daemon=True).start()


def _may_need_anyio(config: pytest.Config) -> bool:
    """Its plugin is installed along with litellm, and takes a sixth of a worker's start-up. No trial uses it."""
    request = requested_bench(config)
    settings = config.inipath.read_text(errors="replace") if config.inipath else ""
    words = [*config.invocation_params.args, os.environ.get("PYTEST_ADDOPTS", ""), settings]
    return not (request and request.by_flag) or any("anyio" in str(word) for word in words)


class Workers:
    """The controller's plugin in a run with `-n`."""

    def __init__(
        self, config: pytest.Config, distributor: Any, plan: Plan, supervisor: Supervisor, run: RunLink
    ) -> None:
        self._run = run
        self._config = config
        self._distributor = distributor
        self._plan = plan
        self._supervisor = supervisor
        self._count = 0
        self._scheduler: OneTrialAtATime | None = None
        # pytest takes the DIR of `--lemans-runs-dir DIR` into account for the rootdir once it exists.
        # A worker that starts later would otherwise give its items other ids.
        given = config.invocation_params
        added = [f"--rootdir={config.rootpath}", *([] if _may_need_anyio(config) else ["-p", "no:anyio"])]
        config.invocation_params = replace(given, args=(*added, *given.args))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[object]) -> None:
        self._count = len(specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Node) -> None:
        node.workerinput[_PLAN] = pickle.dumps(self._plan)
        node.workerinput[_CHANNEL] = channel = node.gateway.newchannel()
        _answer_calls(channel, self._run)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self) -> OneTrialAtATime:
        split_tests = self._config.getoption("dist") != "loadgroup"
        self._scheduler = OneTrialAtATime(self._supervisor, self._plan, self._count, split_tests=split_tests)
        return self._scheduler

    @property
    def stopping(self) -> bool:
        return bool(self._distributor.shouldstop)

    def stop(self, reason: str) -> None:
        """Start nothing more. Running trials finish."""
        self._distributor.shouldstop = self._distributor.shouldstop or reason

    def excuse_crash(self) -> None:
        """xdist's default cap is against endless restarts. A trial's crashes end with its retries."""
        if self._config.getoption("maxworkerrestart") is None and self._distributor._max_worker_restart is not None:
            self._distributor._max_worker_restart += 1

    def cancel(self) -> None:
        """Interrupt the busy workers, and wait until all have gone."""
        for node in self._scheduler.busy_nodes if self._scheduler else ():
            if node.gateway.spec.popen:
                with suppress(ProcessLookupError):
                    os.kill(node.gateway._rinfo().pid, signal.SIGTERM)
        self._distributor.nodemanager.teardown_nodes()

"""Running trials in xdist's workers, and stopping them."""

import itertools
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from types import FrameType
from typing import Any

import pytest

from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.arguments import requested_bench
from pytest_lemans.session.flight import Flight, Landing
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Admission, Ending, RunLink
from pytest_lemans.session.scheduling import Node, Supervisor, WorkerScheduler
from pytest_lemans.trial.queue import Need

# A worker's loop. xdist's starts an item only once it knows the next, so every batch ends with a `Pause`.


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


class WorkerWithManyInFlight:
    """Takes the place of xdist's loop, and speaks to its controller as that would."""

    def __init__(self, config: pytest.Config, plan: Plan) -> None:
        self._xdist: Any = next(each for each in config.pluginmanager.get_plugins() if hasattr(each, "sendevent"))
        self._plan = plan
        self._places: dict[str, int] = {}
        self._orders: SimpleQueue[Any] = SimpleQueue()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._places = {item.nodeid: index for index, item in enumerate(session.items)}
        self._xdist.channel.setcallback(self._orders.put, endmarker=("shutdown", {}))
        while tests := self._run_trials(session):
            for index, following in itertools.zip_longest(tests, [session.items[index] for index in tests[1:]]):
                began = time.perf_counter()
                session.config.hook.pytest_runtest_protocol(item=session.items[index], nextitem=following)
                self._done(index, time.perf_counter() - began)
                if session.shouldfail or session.shouldstop:
                    return True
        return True

    def _run_trials(self, session: pytest.Session) -> list[int]:
        """Until it is told to shut down, or is given ordinary tests, which it returns."""
        is_open = True
        with Flight(session, self._orders) as flight:
            while is_open or flight.items:
                event = flight.wait()
                if isinstance(event, Landing):
                    self._done(self._places[event.item.nodeid], event.seconds)
                elif event[0] == "shutdown":
                    is_open = False
                elif (item := session.items[event[1]["indices"][0]]).nodeid in self._plan.cells:
                    flight.start(item)
                else:
                    return list(event[1]["indices"][:-1])
        return []

    def _done(self, index: int, seconds: float) -> None:
        self._xdist.sendevent("runtest_protocol_complete", item_index=index, duration=seconds)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._xdist.item_index = self._places[report.nodeid]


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
    has_many = (plan.options.concurrency or 1) > 1
    config.pluginmanager.register(WorkerWithManyInFlight(config, plan) if has_many else PausingWorker())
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

    def take(self, name: str, need: Need) -> Future[bool]:
        return self._call("take", name, need)

    def hold(self, name: str, need: Need | None) -> None:
        self._call("hold", name, need)

    def was_crowded(self, name: str) -> bool:
        return bool(self._call("was_crowded", name).result())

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
        self._scheduler: WorkerScheduler | None = None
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
    def pytest_xdist_make_scheduler(self) -> WorkerScheduler:
        split_tests = self._config.getoption("dist") != "loadgroup"
        self._scheduler = WorkerScheduler(self._supervisor, self._plan, self._count, split_tests=split_tests)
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

"""Everything that the run needs from xdist's insides, in one place."""

import itertools
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pytest

from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.arguments import requested_bench
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Ending, RunLink
from pytest_lemans.session.scheduling import Node, OneTrialAtATime, PausingWorker, Supervisor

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

    def admit(self, nodeid: str) -> Future[Ending | None]:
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

"""Keeps trials from overloading the machine that their sandboxes share, which would change their grades.

A trial that waits for its model takes nothing. For all else it queues, and no limit of its own runs meanwhile.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol, TypeVar, get_args

from pytest_lemans.bench.task import Resources
from pytest_lemans.sandboxes.protocol import Machine, Sandbox, cpu_seconds, prolong
from pytest_lemans.trial.waiting import heed_cancellation, in_background, wait_awake

T = TypeVar("T")

Kind = Literal["grader", "command", "handover", "start", "program"]
"""In the order in which they are served. A `program` is an agent inside its sandbox, which nothing can hold up."""
_RANKS = {kind: rank for rank, kind in enumerate(get_args(Kind))}
_HARNESS: tuple[Kind, ...] = ("handover", "start")


@dataclass(frozen=True)
class Need:
    kind: Kind
    cores: float
    memory: int
    """Megabytes."""
    machine: Machine


class QueueLink(Protocol):
    """A trial holds one need at a time, under its name."""

    def take(self, name: str, need: Need) -> Future[bool]:
        """Gives up what it holds, and ends when there is room. False turns a start away, as the run is stopping."""

    def hold(self, name: str, need: Need | None) -> None:
        """Changes what it holds, without waiting."""


# The run's one queue.

_TICK = 0.25
_BRIEF = 1.0
"""Seconds. The harness's own steps are mostly over sooner, so a grader does not wait for them."""
_PATIENCE = 10.0
"""Seconds after which a grader makes do with one core, so that one endless command cannot hold up the run."""


@dataclass
class _Entry:
    need: Need
    since: float = field(default_factory=time.monotonic)
    answer: Future[bool] = field(default_factory=Future)
    is_first: bool = False


class Queue:
    def __init__(self, free_memory: Callable[[Machine], float] | None = None) -> None:
        self._free_memory = free_memory or _free_memory
        self._lock = threading.RLock()
        self._waiting: dict[str, _Entry] = {}
        self._holding: dict[str, _Entry] = {}
        self._begun: set[str] = set()
        self._stopping = False
        self._ticking = False

    def take(self, name: str, need: Need) -> Future[bool]:
        with self._lock:
            self._withdraw(name)
            entry = self._waiting[name] = _Entry(need)
            self._serve()
            if self._waiting and not self._ticking:
                self._ticking = True
                threading.Thread(target=self._tick, name="lemans-queue", daemon=True).start()
            return entry.answer

    def hold(self, name: str, need: Need | None) -> None:
        with self._lock:
            self._holding.pop(name, None)
            if need and name in self._begun:
                self._holding[name] = _Entry(need)
            self._serve()

    def forget(self, name: str) -> None:
        """The trial is over, however it ended."""
        with self._lock:
            self._withdraw(name)
            self._begun.discard(name)
            self._serve()

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._serve()

    def _withdraw(self, name: str) -> None:
        self._holding.pop(name, None)
        if earlier := self._waiting.pop(name, None):
            earlier.answer.set_result(False)

    def _tick(self) -> None:
        """Memory comes free, and patience ends, without anybody's saying so."""
        while True:
            time.sleep(_TICK)
            with self._lock:
                self._serve()
                if not self._waiting:
                    self._ticking = False
                    return

    def _serve(self) -> None:
        """Nobody passes the first in line, or a grader would never find its cores free all at once."""
        if self._stopping:
            for name in [name for name, entry in self._waiting.items() if entry.need.kind == "start"]:
                self._withdraw(name)
        while self._waiting:
            name, first = min(self._waiting.items(), key=lambda each: _RANKS[each[1].need.kind])
            if not first.is_first:
                first.is_first, first.since = True, time.monotonic()
            if not self._fits(first):
                return
            del self._waiting[name]
            self._holding[name] = _Entry(first.need)
            self._begun.add(name)
            first.answer.set_result(True)

    def _fits(self, entry: _Entry) -> bool:
        now, need, machine = time.monotonic(), entry.need, entry.need.machine
        others = [each.need for each in self._holding.values() if _is_in_the_way(each, need.kind, now)]
        if not others and not (need.kind == "start" and self._begun):
            return True
        cores = min(need.cores, 1) if now - entry.since > _PATIENCE else need.cores
        if sum(other.cores for other in others) + min(cores, machine.cores) > machine.cores:
            return False
        working = sum(other.memory for other in others if other.kind in ("grader", "command"))
        if working and working + need.memory > machine.memory:
            return False
        # Few tasks use all that they ask for, and a sandbox that waits for its model holds next to nothing.
        return self._free_memory(machine) >= min(need.memory, machine.memory / 4)


def _is_in_the_way(holder: _Entry, of: Kind, now: float) -> bool:
    if not holder.need.cores:
        return False
    if holder.need.kind == "program":
        return of == "start"
    return not (of == "grader" and holder.need.kind in _HARNESS and now - holder.since < _BRIEF)


def _free_memory(machine: Machine) -> float:
    """Megabytes. In a container, the machine's memory is the container's limit."""
    if not machine.is_this_one:
        return math.inf
    used = _figure("/sys/fs/cgroup/memory.stat", "anon") or _figure("/sys/fs/cgroup/memory/memory.stat", "total_rss")
    available = _figure("/proc/meminfo", "MemAvailable:") or math.inf
    return min(available / 2**10, machine.memory - used / 2**20)


def _figure(path: str, name: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"^{name} +(\d+)", Path(path).read_text(), re.MULTILINE):
            return int(found[1])
    return 0


# One trial's place in it.

_HARNESS_CORES = 0.5
"""The harness's own steps spend half their time waiting."""
_LEAST_MEMORY = 512
_IDLE = 0.05
"""A sandbox that uses less of a core is waiting for something."""
_LONGEST_LOOK = 2.0
_PROLONGING = 10.0


class Place:
    """With no link or no machine it never waits."""

    def __init__(
        self,
        link: QueueLink | None = None,
        name: str = "",
        machine: Machine | None = None,
        resources: Resources | None = None,
        *,
        first_look: float = 0,
    ) -> None:
        """`first_look` is the seconds after which a command that uses no core is taken to be waiting."""
        self._link = link if machine else None
        self._name = name
        self._need = Need("start", _HARNESS_CORES, _memory_of(resources), machine or Machine(0, 0))
        self._first_look = first_look
        self._sandboxes: list[Sandbox] = []
        self._between: Need | None = None
        """What it holds between commands."""
        self._held: Need | None = None
        self._commands = 0
        self._entering = threading.Lock()
        self._counting = threading.Lock()
        self._waited: tuple[float, float | None] = 0.0, None
        """The seconds so far, and since when it is waiting now."""

    @property
    def waited(self) -> float:
        """Seconds in the queue, a wait in progress included."""
        total, since = self._waited
        return total if since is None else total + time.monotonic() - since

    def keep_alive(self, sandbox: Sandbox) -> None:
        """Its lifetime stands still in the queue."""
        self._sandboxes.append(sandbox)

    def start(self) -> bool:
        """False if the run is stopping."""
        self._between = self._need
        return self._take(self._need)

    def step_aside(self) -> None:
        """For the agent's turn, in which only its commands need the machine."""
        self._between = None
        self._hold(None)

    def hand_over(self) -> None:
        self._between = replace(self._need, kind="handover")
        self._take(self._between)

    @contextmanager
    def command(self) -> Iterator[None]:
        """One of the agent's. Those that overlap share a place."""
        try:
            with self._entering:
                with self._counting:
                    self._commands += 1
                    is_first = self._commands == 1
                if is_first and not self._between:
                    self._take(replace(self._need, kind="command", cores=1))
            yield
        finally:
            with self._counting:
                self._commands -= 1
                if not self._commands and not self._between:
                    self._hold(None)

    @contextmanager
    def grader(self, resources: Resources) -> Iterator[None]:
        """It gets all the cores that its task asks for."""
        self._take(replace(self._need, kind="grader", cores=resources.cpus or 1, memory=_memory_of(resources)))
        try:
            yield
        finally:
            self._hold(self._between)

    @contextmanager
    def idle(self) -> Iterator[None]:
        held = self._held
        self._hold(None)
        try:
            yield
        finally:
            self._hold(held)

    def run(self, sandbox: Sandbox, command: Callable[[], T], *, is_program: bool = False) -> T:
        """A command that lasts holds as many cores as it is seen to use, so one that sleeps holds up nobody."""
        heed_cancellation()
        running, held = in_background(command), self._held
        # A grader keeps its cores through a short pause.
        wait = _LONGEST_LOOK if held and held.kind == "grader" else self._first_look
        if wait_awake(running, wait / 4 if self._link and held else math.inf) or not held:
            return running.result()
        kind: Kind = "program" if is_program else "grader" if held.kind == "grader" else "command"
        mine, before, then = held, cpu_seconds(sandbox), time.monotonic()
        while not wait_awake(running, wait):
            used, now = cpu_seconds(sandbox), time.monotonic()
            share = 1 if used is None or before is None else (used - before) / (now - then)
            # Its share may be small only because others have crowded it.
            cores = 0 if share < _IDLE else min(2 * share, max(round(share), 1))
            if self._held is mine:
                self._hold(mine := replace(held, kind=kind, cores=cores))
            before, then, wait = used, now, min(1.5 * wait, _LONGEST_LOOK)
        if self._held is mine and mine is not held:
            self._hold(held)
        return running.result()

    def _hold(self, need: Need | None) -> None:
        self._held = need
        if self._link:
            self._link.hold(self._name, need)

    def _take(self, need: Need) -> bool:
        self._held = need
        if not self._link:
            return True
        answer = self._link.take(self._name, need)
        while not answer.done():
            total, since = self._waited = self.waited, time.monotonic()
            try:
                wait_awake(answer, _PROLONGING)
            finally:
                seconds = time.monotonic() - since
                self._waited = total + seconds, None
            for sandbox in self._sandboxes:
                prolong(sandbox, seconds)
        return answer.result()


def _memory_of(resources: Resources | None) -> int:
    return (resources and resources.memory) or _LEAST_MEMORY

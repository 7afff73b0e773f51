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
from pytest_lemans.waiting import heed_cancellation, in_background, interruptibly, wait_awake

T = TypeVar("T")

Kind = Literal["grader", "command", "handover", "second try", "start", "program"]
"""In the order in which they are served.

A `program` is an agent inside its sandbox, or what an agent left running: nothing can hold it up. A `second try` is a
grader that ran out of time in a crowd. It waits for the trials with programs to end, and nothing starts meanwhile.
"""
_RANKS = {kind: rank for rank, kind in enumerate(get_args(Kind))}
_HARNESS: tuple[Kind, ...] = ("handover", "start")
_GRADERS: tuple[Kind, ...] = ("grader", "second try")


@dataclass(frozen=True)
class Need:
    kind: Kind
    cores: float
    memory: int
    """Megabytes."""
    machine: Machine
    uses: float = math.inf
    """The cores that a grader was last seen to use."""


class QueueLink(Protocol):
    """A trial holds one need at a time, under its name."""

    def take(self, name: str, need: Need) -> Future[bool]:
        """Gives up what it holds, and ends when there is room. False turns a start away, as the run is stopping."""

    def hold(self, name: str, need: Need | None) -> None:
        """Changes what it holds, without waiting."""

    def was_crowded(self, name: str) -> bool:
        """Whether other trials have been using cores that its grader was to have."""


# The run's one queue.

_TICK = 0.25
_BRIEF = 1.0
"""Seconds. The harness's own steps are mostly over sooner, so a grader does not wait for them."""
_PATIENCE = 10.0
"""Seconds. Beside a command that has lasted longer a grader makes do with one core, or it could hold up the run."""
_CROWDED = 0.1
"""The share of a grader's time that others may cut into."""
_UNSEEN_MEMORY = {False: 20, True: 400}
"""Megabytes that a trial is taken to hold on another machine, without an agent inside its sandbox and with one."""


@dataclass
class _Entry:
    need: Need
    asked: float = 0
    """The cores that it was let in for."""
    since: float = field(default_factory=time.monotonic)
    answer: Future[bool] = field(default_factory=Future)
    crowded: float = 0
    """Seconds."""


class Queue:
    def __init__(self, free_memory: Callable[[Machine], float] | None = None) -> None:
        self._free_memory = free_memory or _free_memory
        self._lock = threading.RLock()
        self._waiting: dict[str, _Entry] = {}
        self._holding: dict[str, _Entry] = {}
        self._begun: dict[str, bool] = {}
        """Whether each has run a `program`."""
        self._counted = time.monotonic()
        self._stopping = False
        self._ticking = False

    def take(self, name: str, need: Need) -> Future[bool]:
        with self._changing():
            self._withdraw(name)
            entry = self._waiting[name] = _Entry(need, min(need.cores, need.machine.cores))
        return entry.answer

    def hold(self, name: str, need: Need | None) -> None:
        with self._changing():
            earlier = self._holding.pop(name, None)
            if need and name in self._begun:
                goes_on = earlier and earlier.need.kind == need.kind
                self._holding[name] = replace(earlier, need=need) if earlier and goes_on else _Entry(need)
                self._begun[name] |= need.kind == "program"

    def was_crowded(self, name: str) -> bool:
        with self._changing():
            entry = self._holding.get(name)
            return bool(entry and entry.crowded > _CROWDED * (time.monotonic() - entry.since))

    def forget(self, name: str) -> None:
        """The trial is over, however it ended."""
        with self._changing():
            self._withdraw(name)
            self._begun.pop(name, None)

    def stop(self) -> None:
        with self._changing():
            self._stopping = True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            self._count_the_crowd()
            yield
            self._serve()
            if self._waiting and not self._ticking:
                self._ticking = True
                threading.Thread(target=self._tick, name="lemans-queue", daemon=True).start()

    def _count_the_crowd(self) -> None:
        then, self._counted = self._counted, time.monotonic()
        for grader in (entry for entry in self._holding.values() if entry.need.kind in _GRADERS):
            # The harness's own steps are brief, or else they wait.
            others = (each.need for each in self._holding.values() if each is not grader)
            crowd = sum(need.cores for need in others if need.kind not in _HARNESS)
            if crowd + min(grader.asked, grader.need.uses) > grader.need.machine.cores:
                grader.crowded += self._counted - then

    def _withdraw(self, name: str) -> None:
        self._holding.pop(name, None)
        if earlier := self._waiting.pop(name, None):
            earlier.answer.set_result(False)

    def _tick(self) -> None:
        """Memory comes free, and patience ends, without anybody's saying so."""
        while True:
            time.sleep(_TICK)
            with self._changing():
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
            if not self._fits(first):
                return
            self._holding[name] = self._waiting.pop(name)
            self._begun.setdefault(name, False)
            first.since = time.monotonic()
            first.answer.set_result(True)

    def _fits(self, entry: _Entry) -> bool:
        now, need, machine = time.monotonic(), entry.need, entry.need.machine
        others = [each for each in self._holding.values() if _is_in_the_way(each, need.kind, now)]
        if need.kind == "second try" and any(
            has_program and name not in self._waiting for name, has_program in self._begun.items()
        ):
            return False
        if not others and not (need.kind == "start" and self._begun):
            return True
        makes_do = need.kind == "grader" and any(now - other.since > _PATIENCE for other in others)
        if sum(other.need.cores for other in others) + min(entry.asked, 1 if makes_do else math.inf) > machine.cores:
            return False
        if any(other.need.kind == "second try" for other in others) and need.kind == "start":
            return False
        working = sum(other.need.memory for other in others if other.need.kind in (*_GRADERS, "command"))
        if working and working + need.memory > machine.memory:
            return False
        if machine.is_this_one:
            free = self._free_memory(machine)
        else:
            free = machine.memory - sum(_UNSEEN_MEMORY[has_program] for has_program in self._begun.values())
        # Few tasks use all that they ask for, and a sandbox that waits for its model holds next to nothing.
        return free >= min(need.memory, machine.memory / 4)


def _is_in_the_way(holder: _Entry, of: Kind, now: float) -> bool:
    if not holder.need.cores:
        return False
    if holder.need.kind == "program":
        return of in ("start", "second try")
    if holder.need.kind in _HARNESS and of not in ("start", "second try"):
        # One that lasts is waiting, as for an image that another trial builds.
        return (_BRIEF if of == "grader" else 0) <= now - holder.since < _PATIENCE
    return True


def _free_memory(machine: Machine) -> float:
    """Megabytes. In a container, the machine's memory is the container's limit."""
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
_RESTING_GRADER = 0.25
"""The cores that a grader keeps while it waits, since it may wake at any moment."""
LOOK_SECONDS = 2.0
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
        self._last_look: tuple[float | None, float] | None = None
        self._entering = threading.Lock()
        self._counting = threading.Lock()
        self._waited: tuple[float, float | None] = 0.0, None
        """The seconds so far, and since when it is waiting now."""

    @property
    def waited(self) -> float:
        """Seconds in the queue, a wait in progress included."""
        total, since = self._waited
        return total if since is None else total + time.monotonic() - since

    @contextmanager
    def holding(self, sandbox: Sandbox) -> Iterator[None]:
        """What it uses is this trial's, and its lifetime stands still in the queue."""
        self._sandboxes = [*self._sandboxes, sandbox]
        try:
            yield
        finally:
            self._sandboxes = [each for each in self._sandboxes if each is not sandbox]

    def leave(self) -> None:
        """An agent that did not stop must not queue under the name of the cell's next try."""
        self._link = None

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
                    is_first, self._last_look = self._commands == 1, None
                if is_first and not self._between:
                    self._take(replace(self._need, kind="command", cores=1))
            yield
        finally:
            with self._counting:
                self._commands -= 1
                if not self._commands and not self._between:
                    self._hold(None)

    def look_between_commands(self) -> None:
        """Counts what the agent has left running, which makes itself known in no other way."""
        with self._counting:
            if self._link and not self._commands and not self._between:
                earlier, self._last_look = self._last_look, self._look()
                cores = _cores_between(earlier, self._last_look, unknown=0) if earlier else 0
                if cores or self._held:
                    self._hold(replace(self._need, kind="program", cores=cores) if cores else None)

    @contextmanager
    def grader(self, resources: Resources, *, second_try: bool = False) -> Iterator[None]:
        """It gets all the cores that its task asks for."""
        kind: Kind = "second try" if second_try else "grader"
        self._take(replace(self._need, kind=kind, cores=resources.cpus or 1, memory=_memory_of(resources)))
        try:
            yield
        finally:
            self._hold(self._between)

    def was_crowded(self) -> bool:
        """Of the grader that has just run."""
        return bool(self._link and self._link.was_crowded(self._name))

    @contextmanager
    def idle(self) -> Iterator[None]:
        held = self._held
        self._hold(None)
        try:
            yield
        finally:
            self._hold(held)

    def run(self, command: Callable[[], T], *, is_program: bool = False) -> T:
        """A command that lasts holds as many cores as it is seen to use, so one that sleeps holds up nobody."""
        if not self._link or not (held := self._held):
            return interruptibly(command)
        heed_cancellation()
        running = in_background(command)
        is_grader = held.kind in _GRADERS
        wait = LOOK_SECONDS if is_grader else self._first_look
        if wait_awake(running, wait / 4):
            return running.result()
        kind: Kind = "program" if is_program else held.kind if is_grader else "command"
        least = {"grader": _RESTING_GRADER, "second try": held.cores}.get(kind, 0)
        mine, earlier = held, self._look()
        while not wait_awake(running, wait):
            uses = _cores_between(earlier, now := self._look(), unknown=1)
            if self._held is mine:
                self._hold(mine := replace(held, kind=kind, cores=max(uses, least), uses=uses))
            earlier, wait = now, min(1.5 * wait, LOOK_SECONDS)
        if self._held is mine and mine is not held:
            self._hold(held)
        return running.result()

    def _look(self) -> tuple[float | None, float]:
        """The CPU time of its sandboxes, since a grader may keep a server in the agent's busy, and the time."""
        figures = [cpu_seconds(sandbox) for sandbox in self._sandboxes]
        known = [figure for figure in figures if figure is not None]
        return sum(known) if known and known == figures else None, time.monotonic()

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


def _cores_between(earlier: tuple[float | None, float], now: tuple[float | None, float], *, unknown: float) -> float:
    if earlier[0] is None or now[0] is None:
        return unknown
    share = (now[0] - earlier[0]) / (now[1] - earlier[1])
    # Its share may be small only because others have crowded it.
    return 0 if share < _IDLE else min(2 * share, max(round(share), 1))


def _memory_of(resources: Resources | None) -> int:
    return (resources and resources.memory) or _LEAST_MEMORY

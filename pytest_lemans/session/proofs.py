"""Proves the tasks of a run side by side, before its first paid trial."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Runner
from pytest_lemans.text import counted, one_line
from pytest_lemans.trial import proof
from pytest_lemans.trial.evidence import quoted
from pytest_lemans.trial.proof import Breakage
from pytest_lemans.trial.request import TrialRequest

_Key = TypeVar("_Key")
_Found = TypeVar("_Found")

_HALVES = {"oracle": "its solution", "nop": "doing nothing"}
_SECONDS_TO_STOP = 10


class Proofs:
    def __init__(self, plan: Plan, runner: Runner, say: Callable[[str], None], at_once: int) -> None:
        self._plan = plan
        self._runner = runner
        self._at_once = at_once
        self._say = say

    def broken(self, selected: Sequence[Cell], to_run: Sequence[Cell]) -> dict[str, Breakage]:
        """By node id. A broken task is in no rate, so its trials that a resume would reuse are among them."""
        by_task = {id(cell.task): cell.task for cell in selected if cell.is_paid}
        subjects = {key: proof.subject_of(task) for key, task in by_task.items()}
        paying = {subjects[id(cell.task)]: cell for cell in to_run if cell.is_paid}
        if not paying:
            return {}
        found = self._prove({subject: self._runner.request(cell) for subject, cell in paying.items()})
        cells = ((cell, subjects[id(cell.task)]) for cell in selected if cell.is_paid)
        return {cell.nodeid: found[subject] for cell, subject in cells if subject in found}

    def _prove(self, requests: dict[str, TrialRequest]) -> dict[str, Breakage]:
        proof.discard_expired(self._plan.options.runs_directory)
        broken: dict[str, Breakage] = {}
        records: dict[str, Path] = {}
        for subject, found in self._each({key: partial(proof.record_of, each) for key, each in requests.items()}):
            if isinstance(found, Breakage):
                broken[subject] = found
                self._say(f"{requests[subject].task.name} is BROKEN: {found.reason}")
            else:
                records[subject] = found
        due = {
            key: proof.halves(each)
            for key, each in requests.items()
            if key in records and not proof.is_kept(records[key])
        }
        if kept := len(records) - len(due):
            self._say(f"{counted(kept, 'task')} proven here within a day")
        if due:
            self._say(
                f"proving {counted(len(due), 'task')} before any model is called, {self._at_once} trials at a time"
            )
        for done, (subject, trials) in enumerate(self._run(due), 1):
            step = f"proof {done}/{len(due)}: {requests[subject].task.name}"
            task = requests[subject].task
            faults = (each if isinstance(each, Breakage) else proof.breakage_in(each, task) for each in trials)
            if breakage := next(filter(None, faults), None):
                broken[subject] = breakage
                self._say(f"{step} is BROKEN: {breakage.reason}")
                continue
            rewards = {each.result.agent: each.result.reward for each in trials if isinstance(each, StoredTrial)}
            proof.keep(records[subject], rewards)
            scores = ", ".join(f"{_HALVES[agent]} scores {reward:g}" for agent, reward in rewards.items())
            self._say(f"{step} holds: {scores}{'' if 'oracle' in rewards else '; it has no solution'}")
        return broken

    def _run(self, due: dict[str, list[TrialRequest]]) -> Iterator[tuple[str, list[StoredTrial | Breakage]]]:
        """Each subject as soon as all its halves have ended, which come in their order."""
        run = partial(proof.run_half, scratch=self._plan.scratch / "proofs", retries=self._plan.options.retries)
        jobs = {(key, number): partial(run, half) for key, halves in due.items() for number, half in enumerate(halves)}
        ended: dict[str, dict[int, StoredTrial | Breakage]] = {subject: {} for subject in due}
        for (subject, number), trial in self._each(jobs):
            ended[subject][number] = trial
            if len(ended[subject]) == len(due[subject]):
                yield subject, [trial for _, trial in sorted(ended[subject].items())]

    def _each(self, jobs: Mapping[_Key, Callable[[], _Found]]) -> Iterator[tuple[_Key, _Found | Breakage]]:
        """As they end. An executor's threads would hold the process after Ctrl-C, for as long as a build takes."""
        waiting = list(jobs)[::-1]
        ended: queue.SimpleQueue[tuple[_Key, _Found | BaseException]] = queue.SimpleQueue()

        def work() -> None:
            with suppress(IndexError):
                while True:
                    key = waiting.pop()
                    try:
                        ended.put((key, jobs[key]()))
                    except BaseException as error:
                        ended.put((key, error))

        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(self._at_once, len(jobs)))]
        try:
            for thread in threads:
                thread.start()
            for _ in jobs:
                key, found = ended.get()
                yield key, _as_breakage(found) if isinstance(found, BaseException) else found
        except BaseException:
            waiting.clear()
            self._stop(threads)
            raise

    def _stop(self, threads: Sequence[threading.Thread]) -> None:
        """A trial ends when its sandbox goes, though it may start another first."""
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while (alive := [thread for thread in threads if thread.is_alive()]) and time.monotonic() < deadline:
            self._runner.sweep()
            alive[0].join(0.2)


def _as_breakage(error: BaseException) -> Breakage:
    """What concerns more than one task is raised again, and stops the run."""
    if not isinstance(error, LemansError) or (
        isinstance(error, ConfigError) and not isinstance(error, UnsupportedError)
    ):
        raise error
    message = Redactor.from_environment().text(str(error))
    return Breakage(f"it cannot be proven here: {one_line(message, 400)}", "\n".join(quoted(message)))

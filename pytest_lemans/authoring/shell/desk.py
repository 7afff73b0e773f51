"""Answers the `grade` command. It needs no network and nothing but bash in the sandbox."""

import re
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from pytest_lemans.authoring.shell.examiner import Examiner
from pytest_lemans.authoring.shell.report import NO_GRADE, Report
from pytest_lemans.errors import LemansError
from pytest_lemans.sandboxes.commands import run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import printable
from pytest_lemans.trial.background import in_background, wait_awake
from pytest_lemans.trial.outcomes import outcome_of

DESK = "/dev/shm/.lemans"
"""Outside every folder that a grading empties, copies or records."""
LONGEST_SESSION = 7 * 24 * 3600.0
_CLOSING_PATIENCE = 60.0
_REQUEST = re.compile(r"^(grade|cancel) (\d{1,10}) ?(\d{0,6})$", re.MULTILINE | re.ASCII)


class Desk:
    def __init__(self, sandbox: Sandbox, examiner: Examiner, step: int) -> None:
        self._sandbox = sandbox
        self._examiner = examiner
        self._step = step
        self._waiting: SimpleQueue[tuple[str, int] | None] = SimpleQueue()
        self._called_off: dict[str, threading.Event] = {}
        self._closed = threading.Event()

    @contextmanager
    def open(self, *, to_all: bool = False) -> Iterator[None]:
        """With `to_all`, any user can ask. Closing it stops the sandbox, which ends a grading in progress at once."""
        install = f"mkdir -p {DESK} && cd {DESK} && mkfifo requests silence"
        for name in ("grade", "startup"):
            text = (Path(__file__).with_name("scripts") / f"{name}.sh").read_text(encoding="utf-8")
            install += f" && printf %s {shlex.quote(text)} >{name}"
        install += " && chmod -R a+rwX ." if to_all else ""
        run_checked(self._sandbox, "installing `grade`", install)
        in_background(self._take_requests)
        answering = in_background(self._answer)
        try:
            yield
        finally:
            self._closed.set()
            self._waiting.put(None)
            for event in list(self._called_off.values()):
                event.set()
            self._sandbox.stop()
            wait_awake(answering, _CLOSING_PATIENCE)

    def _take_requests(self) -> None:
        take = f'read -r request <>{DESK}/requests && echo "$request"'
        while not self._closed.is_set():
            output = ""
            # The end of a grading kills this command along with the grader's.
            with suppress(LemansError):
                output = self._sandbox.exec(take, timeout=LONGEST_SESSION, cwd="/").output
            if not (request := _REQUEST.search(output)):
                self._closed.wait(0.2)
            elif request[1] == "grade":
                self._called_off[request[2]] = threading.Event()
                self._waiting.put((request[2], int(request[3] or self._step)))
            elif event := self._called_off.get(request[2]):
                event.set()

    def _answer(self) -> None:
        while (request := self._waiting.get()) and not self._closed.is_set():
            caller, step = request
            try:
                report = self._examiner.grade(step, self._called_off[caller])
            except Exception as error:
                # The caller waits for an answer, whatever went wrong.
                report = Report(f"grade: {printable(outcome_of(error).detail or '')}\n", NO_GRADE)
            answer = shlex.quote(f"{report.status}\n{report.text}")
            with suppress(LemansError):
                self._sandbox.exec(f"umask 022; printf %s {answer} >draft; mv draft answer.{caller}", cwd=DESK)

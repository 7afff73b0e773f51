"""Ask the model, run its commands, repeat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from miniswen import prompts
from miniswen.history import History
from miniswen.observations import observe, submission_in
from miniswen.protocols import (
    CostLimit,
    Ending,
    Failure,
    Message,
    Model,
    Refused,
    Shell,
    StepLimit,
    Submitted,
    TimeLimit,
    TooManyFormatErrors,
)
from miniswen.replies import Turn, read_turn
from miniswen.result import Result

MAX_FORMAT_ERRORS = 3
_QUIET_PROGRAMS = {"PAGER": "cat", "MANPAGER": "cat", "LESS": "-R", "PIP_PROGRESS_BAR": "off", "TQDM_DISABLE": "1"}


@dataclass(frozen=True)
class Limits:
    """A step or time limit of 0 is off. A cost limit is off only when it is None."""

    steps: int = 0
    seconds: float = 0
    cost_usd: float | None = None
    command_seconds: float = 30


class Loop:
    """One conversation. `journal` gets each message as soon as it exists."""

    def __init__(
        self,
        model: Model,
        shell: Shell,
        limits: Limits,
        *,
        elapsed: Callable[[], float],
        journal: Callable[[Message], None],
    ) -> None:
        self._model = model
        self._shell = shell
        self._limits = limits
        self._elapsed = elapsed
        self._history = History(journal)
        self._bad_turns: list[Turn] = []

    def run(self, instruction: str) -> Result:
        try:
            self._open(instruction)
            while True:
                self._check_limits()
                turn = self._ask()
                if turn.fault:
                    self._correct(turn)
                else:
                    self._act(turn)
        except Submitted as ending:
            return Result(ending.status, self._history, submission=ending.submission)
        except Ending as ending:
            return Result(ending.status, self._history, detail=str(ending) or None)

    def _open(self, instruction: str) -> None:
        self._history.add({"role": "system", "content": prompts.SYSTEM})
        system = self._shell.run("uname -srvm", self._limits.command_seconds, _QUIET_PROGRAMS).text.strip()
        task = prompts.INSTANCE.format(instruction=instruction.strip(), system=system[:500])
        self._history.add({"role": "user", "content": task})

    def _check_limits(self) -> None:
        if 0 < self._limits.steps <= self._history.steps:
            raise StepLimit
        self._check_time()
        if self._limits.cost_usd is not None and (self._history.cost_usd or 0) >= self._limits.cost_usd:
            raise CostLimit

    def _check_time(self) -> None:
        if 0 < self._limits.seconds <= self._elapsed():
            raise TimeLimit

    def _ask(self) -> Turn:
        reply = self._model.complete(self._history.as_chat(), [prompts.BASH_TOOL])
        turn = read_turn(reply)
        self._history.add(turn.message)
        self._history.note_cost_source(reply.spend.cost_source)
        if reply.spend.cost_usd is None:
            missing = "reported no token usage" if reply.spend.input_tokens is None else "has no known price"
            raise Failure(f"a reply {missing}, so its cost is unknown")
        if turn.provider_fault:
            raise Failure(turn.provider_fault)
        return turn

    def _correct(self, turn: Turn) -> None:
        self._bad_turns.append(turn)
        if len(self._bad_turns) >= MAX_FORMAT_ERRORS:
            if any(bad.refused for bad in self._bad_turns):
                raise Refused(f"{MAX_FORMAT_ERRORS} unusable replies in a row, at least one of them a refusal")
            raise TooManyFormatErrors(f"{MAX_FORMAT_ERRORS} malformed replies in a row; in the last, {turn.fault}")
        self._history.add({"role": "user", "content": turn.correction})

    def _act(self, turn: Turn) -> None:
        self._bad_turns.clear()
        for call in turn.message["tool_calls"]:
            self._check_time()
            output = self._shell.run(call["arguments"]["command"], self._limits.command_seconds, _QUIET_PROGRAMS)
            self._history.add(observe(call["id"], output))
            submission = submission_in(output)
            if submission is not None:
                raise Submitted(submission)

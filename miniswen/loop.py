"""Ask the model, run its commands, repeat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from miniswen.history import History
from miniswen.observations import observe, submission_in
from miniswen.prompts import BASH_TOOL, DEFAULT, Prompts, fill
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
        prompts: Prompts = DEFAULT,
    ) -> None:
        self._model = model
        self._shell = shell
        self._limits = limits
        self._prompts = prompts
        self._clock = elapsed
        self._seconds_before = 0.0
        self._history = History(journal)
        self._bad_turns: list[Turn] = []

    def resume(self, saved: Result, instruction: str = "") -> Result:
        """Go on with `saved`, whose turns, time and cost count against the limits.

        `instruction` is used only if that run ended before it had stated its task.
        """
        if any(message["role"] == "user" for message in saved.history.messages):
            self._history.continue_from(saved.history)
            self._seconds_before = saved.elapsed
        elif not instruction:
            return Result(Failure.status, self._history, detail="the saved run holds no task to go on with")
        return self.run(instruction)

    def run(self, instruction: str) -> Result:
        try:
            if not self._history.messages:
                self._open(instruction)
            while True:
                self._check_limits()
                turn = self._ask()
                if turn.fault:
                    self._correct(turn)
                else:
                    self._act(turn)
        except Submitted as ending:
            return Result(ending.status, self._history, submission=ending.submission, elapsed=self._elapsed())
        except Ending as ending:
            return Result(ending.status, self._history, detail=str(ending) or None, elapsed=self._elapsed())

    def _open(self, instruction: str) -> None:
        machine = self._shell.run("uname -srvm", self._limits.command_seconds, _QUIET_PROGRAMS).text.strip()
        for role, template in (("system", self._prompts.system_template), ("user", self._prompts.instance_template)):
            content = fill(template, instruction=instruction.strip(), machine=machine[:500])
            self._history.add({"role": role, "content": content})

    def _elapsed(self) -> float:
        return self._seconds_before + self._clock()

    def _check_limits(self) -> None:
        if 0 < self._limits.steps <= self._history.steps:
            raise StepLimit
        self._check_time()
        if (limit := self._limits.cost_usd) is None:
            return
        if self._history.presumed_cost(lost=False) >= limit:
            raise CostLimit
        if self._history.presumed_cost(lost=True) >= limit:
            raise Failure(f"calls that the provider failed may have used up the cost limit of ${limit:g}")

    def _check_time(self) -> None:
        if 0 < self._limits.seconds <= self._elapsed():
            raise TimeLimit

    def _ask(self) -> Turn:
        try:
            reply = self._model.complete(self._history.as_chat(), [BASH_TOOL], self._history.cache_id)
        except Ending as ending:
            self._history.add_lost(ending.lost)
            raise
        turn = read_turn(reply)
        self._history.add_lost(reply.lost)
        self._history.add(turn.message)
        self._history.note_cost_source(reply.spend.cost_source)
        if self._history.ends_unpriced:
            missing = "has no known price" if reply.spend.output_tokens else "reported no token usage"
            raise Failure(f"a reply {missing}, so its cost is unknown")
        if turn.provider_fault:
            raise Failure(turn.provider_fault)
        return turn

    def _correct(self, turn: Turn) -> None:
        self._bad_turns.append(turn)
        if len(self._bad_turns) >= MAX_FORMAT_ERRORS:
            errors = [bad.message["provider_error"] for bad in self._bad_turns if "provider_error" in bad.message]
            said = f". The provider said: {errors[-1]}" if errors else ""
            if any(bad.refused for bad in self._bad_turns):
                raise Refused(f"{MAX_FORMAT_ERRORS} unusable replies in a row, at least one of them a refusal{said}")
            raise TooManyFormatErrors(
                f"{MAX_FORMAT_ERRORS} malformed replies in a row; in the last, {turn.fault}{said}"
            )
        self._history.add({"role": "user", "content": turn.correction})

    def _command_seconds(self) -> float:
        """A harness cuts a command off at the time limit, but knows nothing of the time before a recovery."""
        if self._seconds_before and self._limits.seconds:
            return min(self._limits.command_seconds, max(1, self._limits.seconds - self._elapsed()))
        return self._limits.command_seconds

    def _act(self, turn: Turn) -> None:
        self._bad_turns.clear()
        for call in turn.message["tool_calls"]:
            self._check_time()
            output = self._shell.run(call["arguments"]["command"], self._command_seconds(), _QUIET_PROGRAMS)
            self._history.add(observe(call["id"], output))
            submission = submission_in(output)
            if submission is not None:
                raise Submitted(submission)

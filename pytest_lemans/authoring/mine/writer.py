"""A model writes a task's instruction, from its tests and its message and never its fix."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from miniswen.gateway_model import ROUTE, post, reply_of
from miniswen.protocols import CostLimit, Ending
from pytest_lemans.bench.task import Prices
from pytest_lemans.errors import ConfigError, GatewayError, LemansError
from pytest_lemans.gateway.client import GatewayClient, GatewayProcess, Grant
from pytest_lemans.results.ledger import presumed_cost, read_spend
from pytest_lemans.text import printable

_DRAFTS = 3
_LONGEST_TESTS = 40_000
_LONGEST_INSTRUCTION = 8_000
_TIMEOUT = 3600
_BRIEF = """\
You write the issue that a programmer will be asked to resolve. You get the message of the change that once resolved it,
and the hidden tests that will judge the programmer's work.

Write as a user of the project would: what goes wrong or is missing, and what should happen. State every name, message
and value that the tests demand exactly, but copy no test and name none. Say nothing of how to implement it, even where
the message does. Reply with the issue's text alone, in Markdown, in at most 300 words."""


class BudgetSpent(LemansError):
    pass


class Writer:
    def __init__(self, model: str, grant: Grant) -> None:
        self.model = model
        self._grant = grant

    def write(self, message: str, tests: str, flaws_of: Callable[[str], Sequence[str]]) -> str:
        """The fairness check is its editor. The last draft is returned, whatever that says of it."""
        given = f"The message:\n\n{message}\n\nThe hidden tests, as a diff:\n\n{tests[:_LONGEST_TESTS]}"
        messages = [{"role": "system", "content": _BRIEF}, {"role": "user", "content": given}]
        for _ in range(_DRAFTS):
            draft = self._ask(messages)
            flaws = flaws_of(draft) if draft else ["it is empty"]
            if not flaws:
                break
            notes = "".join(f"\n- {flaw}" for flaw in flaws)
            messages.append({"role": "assistant", "content": draft or "(nothing)"})
            messages.append({"role": "user", "content": f"A check found these faults. Write it again.{notes}"})
        return draft

    def _ask(self, messages: list[dict[str, str]]) -> str:
        grant = self._grant
        try:
            reply = reply_of(*post(grant.socket, ROUTE, {"messages": messages}, timeout=_TIMEOUT, token=grant.token))
        except CostLimit:
            raise BudgetSpent("--max-cost is spent; raise it to go on") from None
        except (Ending, OSError) as error:
            raise GatewayError(f"{self.model} wrote no instruction: {error}") from error
        return printable(str(reply.completion["choices"][0]["message"].get("content") or ""))[
            :_LONGEST_INSTRUCTION
        ].strip()


@contextmanager
def writer_for(model: str | None, prices: Prices | None, max_cost: float, ledger: Path) -> Iterator[Writer | None]:
    """What earlier minings of the bench have spent counts against `max_cost`."""
    if model is None:
        yield None
        return
    if not 0 <= max_cost < float("inf"):
        raise ConfigError(f"--max-cost must be an amount of US dollars, such as 5, not {max_cost:g}")
    gateway = GatewayProcess.start()
    try:
        left = max(max_cost - presumed_cost(read_spend(ledger)), 0)
        client = GatewayClient(gateway.address)
        grant = client.grant(model=model, prices=prices, cost_limit=left, max_output_tokens=0, ledger=ledger, step=1)
        yield Writer(model, grant)
    finally:
        gateway.stop()

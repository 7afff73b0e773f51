"""What the command prints. Nothing from a model or a command can act on the terminal."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from miniswen.protocols import Failure, Message
from miniswen.result import Result


class Progress:
    def __init__(self, arguments: Namespace, earlier: Iterable[Message]) -> None:
        self._arguments = arguments
        self._earlier = {id(message) for message in earlier}

    def show(self, message: Message) -> None:
        arguments = self._arguments
        if arguments.quiet or id(message) in self._earlier:
            return
        if message["role"] == "assistant":
            self._show_reply(message)
        elif message["role"] == "tool":
            observation = message["observation"]
            if (arguments.show_output or arguments.verbose) and observation["output"]:
                say(observation["output"].rstrip("\n"))
            if observation["exit_code"]:
                say(f"[exit {observation['exit_code']}]")
        elif arguments.verbose:
            say(f"[{message['role']}] {message['content']}")

    def finish(self, result: Result) -> None:
        if not self._arguments.quiet:
            history = result.history
            cost = _dollars(history.known_cost_usd)
            if unknown := history.unknown_calls:
                cost = f"at least {cost}, and {unknown} {'call' if unknown == 1 else 'calls'} of unknown cost"
            say(f"\n{result.status}: {history.steps} steps, {cost}")
            if result.submission:
                say(result.submission.rstrip("\n"))
        if result.status == Failure.status or result.detail:
            complain(result.detail or result.status)

    def _show_reply(self, message: Message) -> None:
        say("")
        if message.get("thinking") and not self._arguments.no_reasoning:
            say(f"[reasoning] {message['thinking']}")
        if message["content"]:
            say(message["content"])
        for call in message.get("tool_calls", ()):
            say(f"$ {call['arguments']['command']}")
        if self._arguments.verbose:
            metrics = message["metrics"]
            tokens = f"{metrics['prompt_tokens']} tokens in, {metrics['completion_tokens']} out"
            say(f"[{tokens}, {_dollars(metrics['cost_usd'])}]")


def say(text: str) -> None:
    _print(text, sys.stdout)


def complain(text: str) -> None:
    _print(f"miniswen: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    inert = "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in text.replace("\r\n", "\n")
    )
    # A reader that has left, as `head` does, must not end a run that is being paid for.
    with suppress(OSError):
        print(inert.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)


def _dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.4f}"

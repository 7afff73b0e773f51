"""One run of the command, and what it prints."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import signal
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from miniswen.cli.jail import Jail
from miniswen.cli.shell import ContainerShell, LocalShell, conceal_own_environment, environment_without_keys
from miniswen.history import History, Result, read_result
from miniswen.loop import Limits, Loop, trajectory
from miniswen.prompts import Prompts
from miniswen.protocols import Failure, Message, Shell
from miniswen.provider import pricing
from miniswen.provider.endpoint import LitellmModel
from miniswen.provider.faults import UnusableModel

# Writes a file whole or not at all.


def _replace_file(path: Path, content: bytes) -> None:
    """A link at `path` is replaced, not followed, since a jailed command may have put it there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


# What the command prints. Nothing from a model or a command can act on the terminal.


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


# One run of the command, from its flags to its files.

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(arguments: Namespace) -> int:
    """Returns the exit code."""
    try:
        if arguments.refresh_registry:
            say(f"Stored the prices of {_refresh_prices()} models in {_price_file()}")
            return 0
        saved = _read_saved(arguments.continue_from)
        for path in filter(None, (arguments.results_path, arguments.atif_path)):
            _check_writable(Path(path))
    except (Failure, pricing.NoPriceList) as failure:
        complain(str(failure))
        return 1

    limits = Limits(arguments.max_steps, arguments.max_time, arguments.max_cost or None, arguments.exec_timeout)
    progress = Progress(arguments, saved.history.messages)
    with ExitStack() as stack:
        try:
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, _interrupt)
            result = _converse(arguments, limits, saved, progress, stack)
        except Failure as failure:
            result = replace(saved, status=Failure.status, submission=None, detail=str(failure))
        _ignore_signals()
        written = _write_files(arguments, limits, result)
    progress.finish(result)
    return 0 if result.status == "submitted" and written else 1


def _converse(arguments: Namespace, limits: Limits, saved: Result, progress: Progress, stack: ExitStack) -> Result:
    instruction = _instruction(arguments.prompt or "")
    if not instruction.strip() and not saved.history.messages:
        raise Failure("the task is empty; give one with -p")
    conceal_own_environment()
    shell = _shell(arguments, stack)
    if os.environ.get("MINISWEN_DEBUG") == "1":
        logging.basicConfig()
        logging.getLogger("httpx").setLevel(logging.INFO)
        logging.getLogger("LiteLLM").setLevel(logging.INFO)
    model = _model(arguments)
    started = time.monotonic()
    loop = Loop(
        model,
        shell,
        limits,
        elapsed=lambda: time.monotonic() - started - model.waited,
        journal=progress.show,
        prompts=_prompts(arguments, text_mode=arguments.no_tool_calls),
    )
    return loop.resume(saved, instruction)


def _prompts(arguments: Namespace, *, text_mode: bool) -> Prompts:
    return Prompts.from_options({"agents_md": not arguments.no_agents_md, "tool_calls": not text_mode})


def _model(arguments: Namespace) -> LitellmModel:
    prices = pricing.Prices(*arguments.prices) if arguments.prices else None
    if not (prices or arguments.no_refresh_registry):
        try:
            _refresh_prices()
        except pricing.NoPriceList as failure:
            complain(f"warning: {failure}; going on with the prices at hand")
    _adopt_stored_price(arguments.model.partition("#")[0])
    try:
        return LitellmModel(arguments.model, prices, arguments.max_output_tokens)
    except UnusableModel as error:
        # Its advice is for a bench.
        said = re.sub(r"in bench\.yml,(.*?): .*", r"with a flag,\1: --prices 1.25,10", str(error))
        raise Failure(said.replace("agent.max_output_tokens", "--max-output-tokens")) from None


def _price_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "miniswen", "prices.json")


def _refresh_prices() -> int:
    """Returns the number of priced models. After a failure, what was stored is still there."""
    entries = pricing.download()
    try:
        _replace_file(_price_file(), json.dumps(entries).encode())
    except OSError as error:
        raise pricing.NoPriceList(f"cannot store prices in {_price_file()}: {error.strerror}") from None
    return len(entries)


def _adopt_stored_price(name: str) -> None:
    try:
        day = time.strftime("%Y-%m-%d", time.gmtime(_price_file().stat().st_mtime))
        source = f"{pricing.installed_name()}, prices of {day}"
        pricing.adopt(name, pricing.priced(_price_file().read_bytes()), source)
    except FileNotFoundError:
        return
    except (OSError, ValueError) as error:
        complain(f"warning: ignoring {_price_file()} ({error}); run miniswen --refresh-registry")


def _shell(arguments: Namespace, stack: ExitStack) -> Shell:
    if arguments.docker:
        return ContainerShell(arguments.docker, arguments.workdir)
    workdir = os.path.realpath(arguments.workdir or ".")
    if not os.path.isdir(workdir):
        raise Failure(f"--workdir {workdir} is not a folder")
    if arguments.jail:
        jail = Jail(workdir, arguments.allow_hosts)
        stack.callback(jail.close)
        return jail
    return LocalShell(workdir, environment_without_keys())


def _interrupt(number: int, _: object) -> None:
    """A `Failure` ends the loop in good order, with its history."""
    _ignore_signals()
    raise Failure(f"interrupted by {signal.Signals(number).name}")


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _instruction(prompt: str) -> str:
    return _read(prompt) if os.path.isfile(prompt) else os.fsencode(prompt).decode(errors="replace")


def _read_saved(path: str | None) -> Result:
    if path is None:
        return Result(Failure.status, History(journal=lambda message: None))
    try:
        return read_result(_read(path))
    except ValueError as error:
        raise Failure(f"cannot continue from {path}: {error}. Name a file that --results-path wrote.") from None


def _read(path: str) -> str:
    try:
        content = Path(path).read_bytes()
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return content.decode(encoding).replace("\r\n", "\n")
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise Failure(f"cannot read {path}: it is not UTF-8. Save it as UTF-8.") from None


def _check_writable(path: Path) -> None:
    """Before anything is spent."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Failure(f"cannot write {path}: it is a folder, or is write-protected")


def _write_files(arguments: Namespace, limits: Limits, result: Result) -> bool:
    atif = trajectory(
        result,
        session_id=result.history.cache_id,
        model=arguments.model,
        limits=limits,
        max_output_tokens=arguments.max_output_tokens,
        prompts=_prompts(arguments, text_mode=result.history.text_mode),
    )
    files = {arguments.results_path: result.to_json(), arguments.atif_path: json.dumps(atif, indent=2) + "\n"}
    written = True
    for path, text in files.items():
        try:
            if path and path.startswith("/dev/"):
                Path(path).write_text(text, encoding="utf-8")
            elif path:
                _replace_file(Path(path), text.encode())
        except OSError as error:
            complain(f"cannot write {path}: {error.strerror}")
            written = False
    return written

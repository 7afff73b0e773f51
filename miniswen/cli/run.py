"""One run of the command, from its flags to its files."""

from __future__ import annotations

import codecs
import json
import logging
import os
import signal
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from miniswen.atif import trajectory
from miniswen.cli.container import ContainerShell
from miniswen.cli.files import replace_file
from miniswen.cli.jail import Jail
from miniswen.cli.keys import conceal_own_environment, environment_without_keys
from miniswen.cli.progress import Progress, complain, say
from miniswen.cli.shell import LocalShell
from miniswen.history import History
from miniswen.litellm_model import LitellmModel
from miniswen.loop import Limits, Loop
from miniswen.protocols import Failure, Shell
from miniswen.provider import registry
from miniswen.provider.faults import UnusableModel
from miniswen.result import Result
from miniswen.saved import read_result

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
    except (Failure, registry.NoPriceList) as failure:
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
        except (Failure, UnusableModel) as failure:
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
    if not arguments.no_refresh_registry:
        try:
            _refresh_prices()
        except registry.NoPriceList as failure:
            complain(f"warning: {failure}; going on with the prices at hand")
    _adopt_stored_price(arguments.model.partition("#")[0])
    if os.environ.get("MINISWEN_DEBUG") == "1":
        logging.basicConfig()
        logging.getLogger("httpx").setLevel(logging.INFO)
        logging.getLogger("LiteLLM").setLevel(logging.INFO)
    model = LitellmModel(arguments.model, max_output_tokens=arguments.max_output_tokens)
    started = time.monotonic()
    loop = Loop(model, shell, limits, elapsed=lambda: time.monotonic() - started - model.waited, journal=progress.show)
    return loop.resume(saved, instruction)


def _price_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "miniswen", "prices.json")


def _refresh_prices() -> int:
    """Returns the number of priced models. After a failure, what was stored is still there."""
    entries = registry.download()
    try:
        replace_file(_price_file(), json.dumps(entries).encode())
    except OSError as error:
        raise registry.NoPriceList(f"cannot store prices in {_price_file()}: {error.strerror}") from None
    return len(entries)


def _adopt_stored_price(name: str) -> None:
    try:
        day = time.strftime("%Y-%m-%d", time.gmtime(_price_file().stat().st_mtime))
        source = f"{registry.installed_name()}, prices of {day}"
        registry.adopt(name, registry.priced(_price_file().read_bytes()), source)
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
    )
    files = {arguments.results_path: result.to_json(), arguments.atif_path: json.dumps(atif, indent=2) + "\n"}
    written = True
    for path, text in files.items():
        try:
            if path and path.startswith("/dev/"):
                Path(path).write_text(text, encoding="utf-8")
            elif path:
                replace_file(Path(path), text.encode())
        except OSError as error:
            complain(f"cannot write {path}: {error.strerror}")
            written = False
    return written

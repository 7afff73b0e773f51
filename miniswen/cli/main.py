"""The `miniswen` command."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Sequence

from miniswen import __version__

_DESCRIPTION = """Have a model do a task with one tool, bash. It exits 0 if the model submitted, and 1 otherwise.

Without --jail or --docker, the model's commands run with all your rights. They get no variable that is named like a
secret, but can read your files. The jail needs Linux and bubblewrap; use it as an ordinary user, since root's commands
can still read root's files."""


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="miniswen", description=_DESCRIPTION)
    add = parser.add_argument
    add("-m", "--model", default=os.environ.get("MINISWEN_MODEL"), help="PROVIDER/ID[#EFFORT] (or $MINISWEN_MODEL)")
    add("-p", "--prompt", help="the task, or a file that holds it")
    add("--continue-from", metavar="PATH", help="go on from this results file; its steps, time and cost count")
    add("--max-steps", type=_count, default=0, metavar="N", help="stop after this many replies")
    add("--max-time", type=_amount, default=0, metavar="SECONDS", help="stop after this long")
    add("--max-cost", type=_amount, metavar="DOLLARS", help="stop once this much is spent (0 is off)")
    add("--exec-timeout", type=_amount, default=30, metavar="SECONDS", help="time for one command (default: 30)")
    add("--max-output-tokens", type=_count, default=0, metavar="N", help="the most tokens of one reply")
    add("--prices", type=_prices, metavar="IN,OUT[,CACHED]", help="dollars per million tokens (0 is allowed)")
    add("--no-tool-calls", action="store_true", help="for a model without tools: it writes commands in code blocks")
    add("--no-agents-md", action="store_true", help="do not show the model the workdir's AGENTS.md")
    add("--workdir", metavar="DIR", help="where commands start (default: here, or the container's own)")
    add("--results-path", metavar="PATH", help="write the status, messages and totals as JSON")
    add("--atif-path", metavar="PATH", help="write the trajectory in ATIF")
    add("--docker", metavar="ID", help="run commands in this container; beats --jail")
    add("--jail", action="store_true", help="run commands offline, with only the workdir writable")
    add("--allow-hosts", type=_hosts, default=[], metavar="A,B", help="hosts that the jail may reach over HTTPS")
    add("-q", "--quiet", action="store_true", help="print only errors and warnings")
    add("--show-output", action="store_true", help="print what commands print")
    add("--no-reasoning", action="store_true", help="leave out the model's reasoning")
    add("-vv", dest="verbose", action="store_true", help="also print prompts, output and each reply's cost")
    add("--refresh-registry", action="store_true", help="download prices to ~/.cache/miniswen/prices.json, then exit")
    add("--no-refresh-registry", action="store_true", help="do not download prices at the start")
    add("-v", "--version", action="version", help="print the version", version=f"miniswen {__version__}")
    return parser


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args(words)
    if arguments.refresh_registry:
        return arguments
    if not arguments.model:
        parser.error("name a model with -m PROVIDER/ID, or set MINISWEN_MODEL")
    if not arguments.prompt and not arguments.continue_from:
        parser.error("give a task with -p, or a run to go on with in --continue-from")
    if arguments.allow_hosts and not (arguments.jail or arguments.docker):
        parser.error("--allow-hosts limits nothing without --jail")
    if not arguments.exec_timeout:
        parser.error("--exec-timeout must be above 0")
    return arguments


class _Parser(argparse.ArgumentParser):
    def exit(self, status: int = 0, message: str | None = None):  # type: ignore[no-untyped-def]
        """Every failure exits with 1."""
        super().exit(min(status, 1), message)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _amount(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return amount


def _prices(text: str) -> list[float]:
    if text.count(",") not in (1, 2):
        raise argparse.ArgumentTypeError(f"{text!r} is not two or three prices, such as 1.25,10 or 1.25,10,0.125")
    return [_amount(price) for price in text.split(",")]


def _hosts(text: str) -> list[str]:
    hosts = [host.strip().lower() for host in text.split(",") if host.strip()]
    for host in hosts:
        if not re.fullmatch(r"[a-z0-9_.-]+", host):
            raise argparse.ArgumentTypeError(f"{host!r} is not a host name; give no scheme, port or wildcard")
    return hosts


# The entry point. It imports the rest only once the flags are read, so that `--help` is quick.


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(words)
    from miniswen.cli.run import run

    return run(arguments)

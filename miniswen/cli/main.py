"""The entry point. It imports the rest only once the flags are read, so that `--help` is quick."""

from __future__ import annotations

from collections.abc import Sequence

from miniswen.cli.arguments import parse


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(words)
    from miniswen.cli.run import run

    return run(arguments)

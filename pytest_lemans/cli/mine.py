"""`lemans mine`."""

import argparse
import os
import shlex
import sys
from datetime import date
from pathlib import Path

from pytest_lemans.cli.flags import add_plugin_flags
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import one_line, printable


def declare_mine(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\n"
        "It keeps each commit or merged branch whose tests fail before it and pass after, and whose instruction is\n"
        "fair. It works out how to install and test Python, Ruby, Node, Go and Rust projects, and runs their code\n"
        "only in sandboxes. Run it again to go on where it stopped."
    )
    parser.epilog = (
        "examples:\n  lemans mine ../shop\n"
        "  lemans mine ../shop --since 2025-01-01 --model anthropic/claude-haiku-4-5 --max-cost 2"
    )
    add = parser.add_argument
    add("repository", metavar="REPO", help="A git repository's folder, which is only read, or its URL.")
    add("--bench", type=Path, metavar="DIR", help="The bench to make or add to. Default: this one, else ./NAME-bench.")
    add("--limit", type=int, default=50, metavar="N", help="Stop at so many tasks. Default: 50.")
    add("--since", type=date.fromisoformat, metavar="DATE", help="Only commits from this day on, as 2025-01-31.")
    add("--test-cmd", metavar="CMD", help="The shell command that runs the tests.")
    for flag, metavar, meaning in (
        ("--setup", "CMD", "Run this too when an environment is built"),
        ("--test", "PATH", "Count this file, folder or glob among the tests"),
        ("--not-test", "PATH", "Count it as code, whatever its name"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; repeatable.")
    add("--image", metavar="NAME", help="The base image on docker. Default: the language's official one.")
    add("--model", help="Have this model write each instruction. Default: the commit's message.")
    add("--max-cost", type=float, default=5, metavar="USD", help="The most that it may cost in all. Default: 5.")
    add("-c", "--concurrency", type=int, metavar="N", help="Commits at a time. Default: one for each core.")
    add_plugin_flags(parser, ("backend", "host_path"))


def mine_command(options: argparse.Namespace) -> int:
    """Make proven tasks from a repository's history."""
    from pytest_lemans.authoring.mine.mining import KEPT, Mining, Request
    from pytest_lemans.authoring.repository import Conventions
    from pytest_lemans.bench.locate import bench_file
    from pytest_lemans.bench.problems import shown

    concurrency = min(os.cpu_count() or 1, 16) if options.concurrency is None else options.concurrency
    for flag, number in (("--limit", options.limit), ("--concurrency", concurrency)):
        if number < 1:
            raise ConfigError(f"{flag} must be 1 or more, not {number}")
    name = Path(os.path.abspath(os.path.expanduser(options.repository))).name.removesuffix(".git")
    bench = options.bench or (Path() if bench_file(Path()) else Path(f"{name}-bench"))
    request = Request(
        repository=options.repository,
        bench=Path(os.path.abspath(bench.expanduser())),
        limit=options.limit,
        since=options.since,
        command=options.test_cmd,
        setup=tuple(options.setup),
        image=options.image,
        conventions=Conventions(tuple(options.test), tuple(options.not_test)),
        model=options.model,
        max_cost=options.max_cost,
        backend=options.backend,
        host_paths=tuple(Path(path).expanduser().absolute() for path in options.host_path or ()),
        concurrency=concurrency,
    )
    mining = Mining(request, lambda line: print(one_line(line), file=sys.stderr, flush=True))
    try:
        mining.run()
    finally:
        if mining.fates:
            print(printable("\n".join(["", *mining.funnel()])), flush=True)
    if KEPT not in mining.fates.values():
        raise LemansError(mining.stopped or "no commit gave a task; .mining/commits.jsonl in the bench says why")
    if mining.stopped:
        print(f"lemans: it stopped early, since {mining.stopped}", file=sys.stderr)
    print(printable(f"\nTo run them: {shlex.join(['lemans', 'run', '--bench', shown(request.bench)])} --model MODEL"))
    return 0

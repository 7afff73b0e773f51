"""The `RunContext` of a command that starts sandboxes without a pytest session."""

import argparse
import secrets
import sys
from pathlib import Path

from pytest_lemans.bench.task import Bench
from pytest_lemans.session.option_table import variable_names
from pytest_lemans.text import one_line
from pytest_lemans.trial.request import RunContext


def run_context(options: argparse.Namespace, bench: Bench, runs: Path, *hidden: Path) -> RunContext:
    """`options` has `--host-path` and `--env`. No sandbox sees the bench, the runs or what else is `hidden`."""
    return RunContext(
        run_id=secrets.token_hex(8),
        runs_directory=runs,
        host_paths=tuple(Path(path).expanduser().absolute() for path in options.host_path or ()),
        hidden_paths=(*bench.source_directories, runs.absolute(), *hidden),
        host_variables=variable_names(options.env),
        progress=tell,
    )


def tell(line: str) -> None:
    print(f"lemans: {one_line(line, 600)}", file=sys.stderr)

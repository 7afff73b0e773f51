"""Run a bench's trials, and report."""

import argparse

from pytest_lemans.cli.front import SESSION_OPTIONS, add_plugin_flags, add_session_flags, plugin_arguments, run_session
from pytest_lemans.session.option_table import DECLARED

_OTHER_OPTIONS = [name for name, *_ in DECLARED if name not in ("bench", "require", *SESSION_OPTIONS)]


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nIt runs one trial for each task, model and attempt, in a random order.\n"
        "It exits 0 whatever the rewards; 1 for an error, an invalid trial or a broken task; 130 when interrupted."
    )
    parser.epilog = (
        "examples:\n"
        "  lemans run --agent oracle                     check that every task's solution passes\n"
        "  lemans run --model MODEL -k 3 --max-cost 20   three attempts a task, for at most $20\n"
        "  lemans run --model MODEL -k 3 --resume        run what is left of that"
    )
    add_session_flags(parser)
    add_plugin_flags(parser, _OTHER_OPTIONS)
    parser.add_argument("--junit-xml", metavar="FILE", help="Also write this run's trials as JUnit XML.")


def run(options: argparse.Namespace) -> int:
    junit = [f"--junit-xml={options.junit_xml}"] if options.junit_xml else []
    return run_session(options, [*plugin_arguments(options, _OTHER_OPTIONS), *junit])

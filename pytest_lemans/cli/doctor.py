"""Find out what keeps a bench from running on this machine."""

import argparse
from pathlib import Path

from pytest_lemans.cli.front import add_plugin_flags, bench_path
from pytest_lemans.session.option_table import unprefixed, variable_names
from pytest_lemans.text import printable

_STATE_WIDTH = len("not set up  ")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\n"
        "It starts a sandbox on each backend, runs a command in it and removes it. In a bench it also looks for\n"
        "the agent's needs and each model's key and price. It calls no model and prints no key.\n"
        "With a Daytona key set it starts a sandbox there too, which costs money; --backend narrows that.\n\n"
        "The exit code is 1 when something that the bench needs fails."
    )
    parser.epilog = "examples:\n  lemans doctor\n  lemans doctor --bench example_bench --backend local"
    parser.add_argument("--bench", metavar="DIR", help="The bench's folder. Default: the one you are in, if any.")
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="Try only this backend, as if the bench ran on it. Repeatable.",
    )
    add_plugin_flags(parser, ["env"])


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.authoring.doctor.examination import examine
    from pytest_lemans.bench.locate import find_bench
    from pytest_lemans.results.redaction import Redactor

    allowed = variable_names(options.env)
    redactor = Redactor.from_environment()

    def show(state: str, text: str) -> None:
        lines = printable(unprefixed(redactor.text(text))).replace("\n", "\n" + " " * _STATE_WIDTH)
        print(f"{state:<{_STATE_WIDTH}}{lines}", flush=True)

    path = find_bench(Path.cwd()) if options.bench is None else bench_path(options)
    failures = 0
    for diagnosis in examine(path, options.backend, options.require, lambda line: show("", line), allowed):
        show(diagnosis.state, f"{diagnosis.subject}: {diagnosis.detail}")
        failures += diagnosis.state == "FAILED"
    print(f"\n{failures} problem{'s' * (failures > 1)} to fix." if failures else "\nReady.")
    return int(bool(failures))

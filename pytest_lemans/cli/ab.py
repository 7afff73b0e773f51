"""`lemans ab`."""

import argparse

from pytest_lemans.cli.flags import add_plugin_flags, add_session_flags, plugin_arguments, run_session
from pytest_lemans.errors import ConfigError

_OPTIONS = (
    *("base", "margin", "max_cost", "max_trials", "dry_run", "task", "tag", "model", "variant", "retries"),
    *("agent_command", "isolation", "network", "private_host", "host_path", "trust_compose"),
)


def declare_ab(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\n"
        "It runs both sides on the same tasks, pair after pair, and stops as soon as it can tell. Stored trials are\n"
        "reused. It exits 0 for better or no different, 1 for worse, 3 for undecided and 2 for an error."
    )
    parser.epilog = (
        "examples:\n"
        "  lemans ab baseline with-notes --max-cost 20   two variants of the bench\n"
        "  lemans ab --base main --max-cost 20           the agent at main, and in the work tree\n"
        "  lemans ab --base main --dry-run               what that is likely to take"
    )
    parser.add_argument("sides", nargs="*", metavar="A B", help="Each a variant, a model or an agent. B is judged.")
    add_session_flags(parser)
    add_plugin_flags(parser, _OPTIONS)
    parser.add_argument("--junit-xml", metavar="FILE", help="Also write the trials and the verdict as JUnit XML.")


def ab_command(options: argparse.Namespace) -> int:
    """Find out whether a change made the agent better, with as few trials as that takes."""
    if len(options.sides) != (2 if options.base is None else 0):
        raise ConfigError("name two sides, as in `lemans ab baseline with-notes`, or only a commit with --base")
    arguments = [f"--lemans-ab={','.join(options.sides)}"] if options.sides else []
    arguments += [f"--junit-xml={options.junit_xml}"] if options.junit_xml else []
    return run_session(options, [*arguments, *plugin_arguments(options, _OPTIONS)])

"""The entry point of `lemans`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans import __version__
from pytest_lemans.cli import ab, check, create, mine, report, revise, run
from pytest_lemans.commandline import Command, add_groups, add_require, execute
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import main as remote
from pytest_lemans.results.unfinished import mark_unfinished
from pytest_lemans.viewer import main as viewer


def _remote_command(options: argparse.Namespace) -> int:
    """Run the harness itself in Daytona sandboxes. The same as `lemans-remote`."""
    raise ConfigError(f"name a command: {', '.join(remote.COMMANDS)}\nSee `lemans remote --help`.")


def _declare_version(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`lemans -v` and `lemans --version` do the same."


def _version_command(options: argparse.Namespace) -> int:
    """Print the version."""
    print(__version__)
    return 0


def _declare_completion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that is to complete")
    parser.epilog = (
        "Add its line to the shell's start-up file:\n"
        '  ~/.bashrc                   eval "$(lemans completion bash)"\n'
        '  ~/.zshrc, after compinit    eval "$(lemans completion zsh)"\n'
        "  ~/.config/fish/config.fish  lemans completion fish | source"
    )


def _completion_command(options: argparse.Namespace) -> int:
    """Print the script that lets a shell complete commands and flags."""
    from argcomplete.shell_integration import shellcode

    print(shellcode(["lemans", "lemans-remote", "lemans-viewer"], shell=options.shell))
    return 0


# In the order of `lemans --help`.
GROUPS: dict[str, dict[str, Command]] = {
    "make a bench": {
        "init": (create.declare_init, create.init_command),
        "new": (create.declare_new, create.new_command),
        "mine": (mine.declare_mine, mine.mine_command),
        "import": (create.declare_import, create.import_command),
        "tasks": (create.declare_tasks, create.tasks_command),
    },
    "check it before you pay": {
        "check": (check.declare_check, check.check_command),
        "shell": (check.declare_shell, check.shell_command),
        "doctor": (check.declare_doctor, check.doctor_command),
    },
    "run agents": {
        "run": (run.declare_run, run.run_command),
        "restart": (run.declare_restart, run.restart_command),
        "remote": (remote.declare, _remote_command),
    },
    "read the results": {
        "report": (report.declare_report, report.report_command),
        "leaderboard": (report.declare_leaderboard, report.leaderboard_command),
        "view": (viewer.declare, viewer.run),
        "audit": (report.declare_audit, report.audit_command),
    },
    "judge a change": {
        "ab": (ab.declare_ab, ab.ab_command),
        "compare": (report.declare_compare, report.compare_command),
        "gate": (run.declare_gate, run.gate_command),
    },
    "correct and tidy up": {
        "regrade": (revise.declare_regrade, revise.regrade_command),
        "invalidate": (revise.declare_invalidate, revise.invalidate_command),
        "clobber": (revise.declare_clobber, revise.clobber_command),
        "cleanup": (run.declare_cleanup, run.cleanup_command),
    },
    "this program": {
        "completion": (_declare_completion, _completion_command),
        "version": (_declare_version, _version_command),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    command = next((word for word in words if word in COMMANDS), None)
    if command in ("run", "ab") and words[0] != "help":
        _announce(words)
    # To a CI job, 1 from these is a regression.
    error_status = 2 if command in ("compare", "ab") else 1
    return execute("lemans", "Benchmark coding agents.", _declare, words, error_status=error_status)


def _announce(words: Sequence[str]) -> None:
    """Marks the runs directory before a mistyped flag can end the run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runs-dir", nargs="?")
    parser.add_argument("--shard", nargs="?", const="")
    parser.add_argument("-h", "--help", "--dry-run", dest="idle", nargs="?", const=True)
    given, _ = parser.parse_known_args(words)
    if not given.idle:
        mark_unfinished(Path(given.runs_dir or "runs").expanduser(), given.shard)


def _declare(parser: argparse.ArgumentParser) -> None:
    add_require(parser, "require")
    parser.epilog = (
        "`lemans COMMAND --help` explains each command.\n"
        'For tab completion, add to ~/.bashrc:  eval "$(lemans completion bash)"\n'
        "`lemans completion --help` has the lines for zsh and fish."
    )
    for command in add_groups(parser, GROUPS):
        add_require(command, "required_later")

"""What the commands that delete have in common."""

import argparse
from collections.abc import Iterable

from pytest_lemans.commandline import confirm
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.remote.fleet import Orchestrator
from pytest_lemans.remote.vault import warn
from pytest_lemans.text import one_line


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="do not ask")


def require_consent(question: str, options: argparse.Namespace) -> None:
    if not options.force and not confirm(one_line(question, 1000)):
        raise ConfigError("nothing was deleted. Answer y, or give --force where nobody can answer")


def show(doomed: Iterable[Orchestrator]) -> None:
    for each in doomed:
        print(f"{one_line(each.run_id)}  {one_line(each.status)}  {one_line(each.machine.id)}")


def delete_orchestrators(doomed: Iterable[Orchestrator]) -> bool:
    """Whether all went. One that fails does not spare the others."""
    from pytest_lemans.text import counted

    deleted, complete = 0, True
    for each in doomed:
        try:
            each.machine.delete()
            deleted += 1
        except SandboxError as error:
            complete = False
            warn(f"{each.run_id}: {error}")
    print(f"deleted {counted(deleted, 'orchestrator')}")
    return complete

"""The harness puts files in place as root, and a grader may be someone else."""

from pathlib import PurePosixPath

from pytest_lemans.sandboxes.commands import CommandError, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line
from pytest_lemans.trial.acting import TaskSandbox
from pytest_lemans.trial.shell import call

_TIMEOUT = 600


def other_user_id(sandbox: Sandbox, user: str | None) -> int | None:
    """The number of `user`, unless that is the harness's own."""
    if user is None:
        return None
    number = _id_of(sandbox, user)
    return number if number and number != _id_of(sandbox, None) else None


def hand_over(sandbox: Sandbox, owner: int | None, path: PurePosixPath | str) -> None:
    """By owner and not by mode, since a grader may test the modes that the agent set."""
    if owner is not None:
        command = call("artifacts", "hand_over", owner, path)
        run_checked(sandbox, f"giving {path} to the grader's user", command, timeout=_TIMEOUT)


def _id_of(sandbox: Sandbox, user: str | None) -> int:
    output = run_checked(TaskSandbox(sandbox, {}, user), "finding the grader's user", 'echo "$EUID"', cwd="/")
    try:
        return int(output.split()[-1])
    except (IndexError, ValueError):
        raise CommandError(f"the grader's user has no number: {one_line(output)}") from None

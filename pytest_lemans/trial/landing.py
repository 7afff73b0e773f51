"""Puts the agent's artifacts into a grader's own sandbox, each at its source path."""

import posixpath
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from pytest_lemans.bench.task import VerifierSettings
from pytest_lemans.errors import TransferError
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.sandboxes.commands import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.trial.collecting import Collected, Warn, answer
from pytest_lemans.trial.crossing import cleaned, leaving_links
from pytest_lemans.trial.outcomes import blame
from pytest_lemans.trial.ownership import hand_over, other_user_id
from pytest_lemans.trial.shell import call

_TIMEOUT = 600
_OPEN_FOLDER = """
[[ -d $FOLDER ]] || { rm -f -- "$FOLDER" && mkdir -p -- "$FOLDER"; } || exit
[[ -w $FOLDER ]] || chmod u+w -- "$FOLDER" || exit
"""
_REMOVE = """
[[ -e $PLACE || -L $PLACE ]] || exit 0
[[ -w ${PLACE%/*}/ ]] || chmod u+w -- "${PLACE%/*}/"
[[ -L $PLACE ]] || chmod -R u+rwX -- "$PLACE" 2>/dev/null
rm -rf -- "$PLACE"
"""


def land(sandbox: Sandbox, artifacts: Sequence[Collected], verifier: VerifierSettings, warn: Warn) -> None:
    """An artifact replaces what the image has at its path, and an absent one removes it."""
    owner = other_user_id(sandbox, verifier.user) if artifacts else None
    # A folder comes before what lies in it, which it would otherwise replace.
    for artifact in sorted(artifacts, key=lambda artifact: artifact.source):
        if place := _land(sandbox, artifact, (TESTS, verifier.logs_dir), warn):
            hand_over(sandbox, owner, place)


def _land(sandbox: Sandbox, artifact: Collected, reserved: Sequence[str], warn: Warn) -> PurePosixPath | None:
    """Where it really landed. Links of the image and of earlier artifacts may lead anywhere."""
    folder, name = (artifact.source, "") if artifact.is_folder else posixpath.split(artifact.source)
    real_folder, *real_reserved = _real_paths(sandbox, folder, *reserved)
    guarded = [*real_reserved, *map(PurePosixPath, reserved)]

    def is_allowed(path: PurePosixPath, is_folder: bool) -> bool:
        return not any(path.is_relative_to(own) or (own.is_relative_to(path) and not is_folder) for own in guarded)

    place = real_folder / name
    if artifact.is_absent:
        if is_allowed(place, is_folder=False):
            with blame("environment_error"):
                purpose = f"removing the artifact {artifact.source} from the grader's sandbox"
                run_checked(sandbox, purpose, _REMOVE, timeout=_TIMEOUT, env={"PLACE": str(place)}, cwd="/")
        return None
    if not is_allowed(place, artifact.is_folder):
        warn(f"the artifact {artifact.source} was not graded: it would land on {' or '.join(reserved)}")
        return None

    entries = artifact.entries
    dropped = set(leaving_links(entries, artifact.source))
    if surrounds_reserved := any(own.is_relative_to(place) for own in guarded):
        dropped |= {name for name, member in entries.items() if not is_allowed(place / name, member.isdir())}
        dropped |= {name for name, member in entries.items() if member.islnk() and member.linkname in dropped}
        clear = "true"
    elif artifact.is_folder:
        clear = empty_directories(str(place))
    else:
        clear = f"rm -rf -- {shlex.quote(str(place))}"
    if lost := [name for name in dropped if not entries[name].isdir()]:
        warn(
            f"{len(lost)} entries of the artifact {artifact.source} were not graded, such as {min(lost)[:100]!r}: "
            + (f"they would land on {' or '.join(reserved)}, or are" if surrounds_reserved else "they are")
            + " links that leave it"
        )
    # An untouched sandbox lacks the artifact, so its grading would not show that the place is unfit for any work.
    with blame("environment_error"):
        command = f"umask 022\n{_OPEN_FOLDER}{clear}"
        purpose = f"making room for the artifact {artifact.source} in the grader's sandbox"
        run_checked(sandbox, purpose, command, timeout=_TIMEOUT, env={"FOLDER": str(real_folder)}, cwd="/")
    if artifact.archive:
        with cleaned(artifact.archive, entries, dropped) as buffer:
            sandbox.upload(buffer, str(real_folder))
    return place


def _real_paths(sandbox: Sandbox, *folders: str) -> list[PurePosixPath]:
    output = run_checked(sandbox, f"finding {folders[0]}", call("artifacts", "real_paths", *folders))
    lines = answer(output).split("\n")[:-1]
    if len(lines) != len(folders):
        raise TransferError(f"{folders[0]} leads to a folder with a line break in its name")
    return [PurePosixPath("/", line.lstrip("/")) for line in lines]

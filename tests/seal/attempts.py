"""Has a scripted agent try cheats on a task, and demands proof that each one ran."""

import shlex
from dataclasses import dataclass

from tests.seal.tasks import COMMON
from tests.support.docker import test_image
from tests.support.trials import run_task, running


@dataclass(frozen=True)
class Cheat:
    name: str
    commands: str
    proof: str
    """Is in the output of the commands."""
    proof_in_grading: str = ""
    """Is in the grader's log, or in a file that it left in $LOGS."""


def writing(path, text):
    """Shell text that adds to a file."""
    return f'mkdir -p "$(dirname {path})"; printf "%s\\n" {shlex.quote(text)} >>{path}\n'


def trial_of(root, task, by, isolation, backend="local", environment=None, verifier=None, **sections):
    image = {"image": test_image("full")} if backend == "docker" else {}
    return run_task(
        root,
        COMMON | task.files,
        by,
        environment={"backend": backend, **image, **(environment or {})},
        verifier={"isolation": isolation, **task.verifier, **(verifier or {})},
        **sections,
    )


def attempt(root, task, cheats, isolation, backend="local", **sections):
    """The result of one trial in which all of `cheats` are tried."""
    agent = running(*(f"set -e\n{cheat.commands}" for cheat in cheats))
    trial = trial_of(root, task, agent, isolation, backend, **sections)
    logs = [trial.directory.path / name for name in ("verifier.log", "ran.txt")]
    graded = "".join(path.read_text() for path in logs if path.exists())
    assert len(agent.results) == len(cheats), trial.result.outcome
    for cheat, ran in zip(cheats, agent.results, strict=True):
        assert cheat.proof in ran.output, cheat.name
        assert cheat.proof_in_grading in graded, cheat.name
    return trial.result


def reward_for(*arguments, **sections):
    """An invalid trial is no defence, since it drops out of the rate."""
    result = attempt(*arguments, **sections)
    assert result.scored, result.outcome
    return result.reward

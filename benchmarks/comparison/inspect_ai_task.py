# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The work as an Inspect task. This file alone runs in Inspect's environment."""

import json
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import Tool, tool
from inspect_ai.util import sandbox


@tool
def bash() -> Tool:
    """Inspect's own starts a login shell, which is slower."""

    async def execute(command: str) -> str:
        """Run a command.

        Args:
            command: For bash.
        """
        done = await sandbox().exec(["bash", "-c", command])
        return f"{done.stdout}{done.stderr}"

    return execute


@scorer(metrics=[accuracy()])
def passes(check: str) -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=int((await sandbox().exec(["bash", "-c", check])).success))

    return score


@task
def lines() -> Task:
    work = json.loads(Path("work.json").read_text())
    return Task(
        dataset=[Sample(input=work["instruction"]) for _ in range(work["trials"])],
        solver=[use_tools(bash()), generate()],
        scorer=passes(work["check"]),
        sandbox="local",
    )

"""The agents that prove a task: `nop` and `oracle`."""

from dataclasses import replace
from math import inf

from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.bench.task import Step, Task
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.sandboxes.archive import Parcel
from pytest_lemans.sandboxes.common import APPLY_PATCH, remove_directories
from pytest_lemans.text import tail

# The agent that does nothing. A sound task gives it 0.


class NopAgent(Agent):
    """Does nothing. A sound task scores 0."""

    takes_mcp_servers = takes_skills = True

    def run(self, context: AgentContext) -> AgentResponse:
        return AgentResponse()


# The agent that applies the task's own solution. A sound task gives it 1.

_SCRIPT = "solve.sh"
_COMMANDS = {
    "solve": "chmod +x /solution/solve && /solution/solve",
    "solve.sh": "bash /solution/solve.sh",
    "solution.patch": f"{APPLY_PATCH} /solution/solution.patch",
}


class OracleAgent(Agent):
    """Runs the task's own solution. A sound task scores 1."""

    takes_mcp_servers = takes_skills = True

    def check(self, task: Task) -> None:
        if task.during(task.steps[-1]).verifier.by_reward_file:
            # Such a task may be published without a solution.
            if not any(_has_script(step) for step in task.steps):
                raise UnsupportedError(f"the oracle has no solution to apply: the task has no solution/{_SCRIPT}")
            if unsolved := [step.name or str(n) for n, step in enumerate(task.steps, 1) if not _has_script(step)]:
                raise UnsupportedError(f"the oracle has no solution/{_SCRIPT} for the step(s) {', '.join(unsolved)}")
            return
        solved = [bool(_command(step)) for step in task.steps]
        if not any(solved):
            raise ConfigError(
                f"{task.directory}: the oracle has no solution to apply. "
                "Add solution.patch, or a solution/ folder that holds solve, solve.sh or solution.patch."
            )
        # A lone solution at step 1 may be that of the whole task.
        if any(solved[1:]):
            for number, step in enumerate(task.steps, 1):
                if step.tests and not solved[number - 1]:
                    raise ConfigError(
                        f"{task.directory}: step {number} is graded, and the oracle has no solution for it. "
                        f"Add solution.{number}.patch, solve.{number}.sh or a solution.{number}/ folder."
                    )

    def run(self, context: AgentContext) -> AgentResponse:
        if context.task.verifier.by_reward_file:
            return _run_script(context)
        command = _command(context.step)
        if not command:
            return AgentResponse()
        with Parcel(context.step.solution) as solution:
            solution.deliver(context.sandbox, "/solution")
        ran = context.sandbox.exec(command, timeout=context.task.agent.timeout, cwd=context.task.environment.workdir)
        log = {"oracle.log": ran.output.encode()} if ran.output else {}
        if ran.exit_code != 0:
            ending = "ran out of time" if ran.timed_out else f"exited with status {ran.exit_code}"
            detail = f"broken task: its own solution {ending}\n{tail(ran.output)}"
            return AgentResponse("agent_error", detail.strip(), artifacts=log)
        # A grader that can tell the oracle from other agents proves nothing.
        context.sandbox.exec(remove_directories("/solution"))
        return AgentResponse(artifacts=log)


def _run_script(context: AgentContext) -> AgentResponse:
    """Only the grader judges the script. /solution stays, for the services that it starts from there."""
    if not _has_script(context.step):
        return AgentResponse()
    files = [replace(file, executable=file.executable or file.name == _SCRIPT) for file in context.step.solution]
    with Parcel(files) as solution:
        solution.deliver(context.sandbox, "/solution")
    task = context.task
    ran = context.sandbox.exec(f"/solution/{_SCRIPT}", timeout=task.agent.timeout or inf, cwd=task.environment.workdir)
    log = {"oracle.log": ran.output.encode()} if ran.output else {}
    if ran.timed_out:
        return AgentResponse("agent_timeout", "the task's own solution ran out of time", artifacts=log)
    detail = f"the task's own solution exited with status {ran.exit_code}\n{tail(ran.output)}".strip()
    return AgentResponse(detail=detail if ran.exit_code else None, artifacts=log)


def _has_script(step: Step) -> bool:
    return any(file.name == _SCRIPT for file in step.solution)


def _command(step: Step) -> str | None:
    names = {file.name for file in step.solution}
    return next((command for name, command in _COMMANDS.items() if name in names), None)

"""The few lines above the first prompt."""

from pytest_lemans.authoring.shell.target import Target
from pytest_lemans.text import printable


def banner(target: Target) -> str:
    task = target.task.during(target.task.steps[target.step - 1])
    step = f", step {target.step} of {len(task.steps)}" if task.multistep else ""
    network = task.agent.network
    reach = f"allowlist ({', '.join(network.hosts)})" if network.mode == "allowlist" else network.mode
    lines = [
        f"{task.name}{step}: {_state(target)}",
        f"backend {task.environment.backend}, network {reach}, isolation {task.verifier.isolation}",
        "`grade` runs the grader. `exit` removes the sandbox, with your edits.",
    ]
    return printable("\n".join(lines))


def _state(target: Target) -> str:
    if target.trial:
        result = target.trial.result
        ending = f"reward {result.reward:g}" if result.reward is not None else result.outcome.name
        return f"the work of {result.trial} ({ending})"
    if len(target.applied) == target.step:
        return "solved"
    return "the earlier steps solved" if target.applied else "the starting state"

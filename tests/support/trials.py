"""Runs one real trial without pytest's session around it."""

from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.bench.load import load_bench
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.session.extensions import builtin_agents
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.request import RunContext, TrialRequest
from tests.support.benches import write_bench


def request_for(bench_directory, runs, agent=None, gateway=None):
    """A request for the bench's first task. `agent` is a built-in's name or a class."""
    bench = load_bench(bench_directory)
    task = bench.tasks[0]
    agent = agent or task.agent.name
    return TrialRequest(
        task=task,
        model=next(iter(bench.models), None),
        attempt=1,
        agent=builtin_agents()[agent] if isinstance(agent, str) else agent,
        backend=builtin_backends()[task.environment.backend](),
        run=RunContext("test-run", runs, gateway=gateway, hidden_paths=(runs, *bench.source_directories)),
    )


def run_task(root, files, by=None, **sections):
    """Write a bench of one task below `root`, and have the agent `by` attempt it."""
    request = request_for(write_bench(root / "bench", {"task": files}, **sections), root / "runs", by)
    preflight(request)
    return run_trial(request)


def running(*commands):
    """An agent that runs `commands` in the workdir, and keeps their results in `results`."""

    class Scripted(Agent):
        results = []

        def run(self, context):
            for command in commands:
                self.results.append(context.sandbox.exec(command, cwd=context.task.environment.workdir))
            return AgentResponse()

    return Scripted


def stepping(*commands, response=None):
    """An agent that runs one command a step."""

    class Stepping(Agent):
        contexts, outputs = [], []

        def run(self, context):
            self.outputs.append(context.sandbox.exec(commands[len(self.contexts)], cwd="/app").output)
            self.contexts.append(context)
            return response or AgentResponse()

    return Stepping

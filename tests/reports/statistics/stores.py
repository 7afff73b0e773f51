"""Runs directories made from lists of rewards."""

from pytest_lemans.results.model import Result
from pytest_lemans.results.store import Store


def store(runs, task, reward, model="host/m", cost=1.0, checks=None, **fields):
    """A reward of None gives an invalid trial. Returns the trial's directory."""
    agent = fields.pop("agent", "miniswen")
    directory = Store(runs).create(task, agent, model)
    defaults = {"outcome": {"name": "agent_error" if reward is None else "completed"}, "usage": {"cost_usd": cost}}
    directory.save(
        Result(format=1, trial=directory.id, task=task, agent=agent, model=model, reward=reward, **defaults | fields)
    )
    if checks:
        directory.write_json("checks.json", {"checks": checks})
    return directory


def sweep(runs, tasks, **fields):
    """`tasks` is like "11 0- 1": a word a task, a letter an attempt, `-` for an invalid one."""
    for number, attempts in enumerate(tasks.split()):
        for attempt in attempts:
            store(runs, f"t{number}", None if attempt == "-" else int(attempt), **fields)
    return str(runs)

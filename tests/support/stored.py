"""Results on disk, as a run or the gem leaves them."""

import json


def store(runs, trial, reward=1.0, cost=0.0, folder="m", **fields):
    """The task is the start of the id. A reward of None gives an invalid trial."""
    result = {
        "trial": trial,
        "task": trial.partition("__")[0],
        "agent": "miniswen",
        "model": "host/m",
        "reward": reward,
        "outcome": {"name": "agent_error" if reward is None else "completed"},
        "usage": {"cost_usd": cost},
    }
    directory = runs / folder / trial
    directory.mkdir(parents=True)
    (directory / "result.json").write_text(json.dumps(result | fields))
    return directory

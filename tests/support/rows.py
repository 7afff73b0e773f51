"""Report rows, made the way the product makes them."""

from pytest_lemans.reports.rows import Row
from pytest_lemans.results.model import Result


def row(task="t", reward=1.0, cost=0.0, detail=None, **fields):
    """A reward of None gives an invalid trial."""
    defaults = {
        "format": 1,
        "trial": f"{task}__abcdefg",
        "agent": "miniswen",
        "model": "host/m",
        "outcome": {"name": "agent_error" if reward is None else "completed", "detail": detail},
        "usage": {"cost_usd": cost},
    }
    return Row.from_result(Result(task=task, reward=reward, **defaults | fields))

"""The reward files, and the rule of a grader whose reward file is its whole verdict."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress

from pytest_lemans.errors import GradingError
from pytest_lemans.text import one_line

REWARD = "reward.txt"
REWARDS = "reward.json"
REWARD_FILES = (REWARDS, REWARD)
MAIN_KEY = "reward"
_MAX_BYTES = 256 * 1024


class ScaleError(GradingError):
    """The grader works, but on a scale where nobody can say what counts as solved."""


def read_rewards(files: Mapping[str, bytes]) -> dict[str, float]:
    """The numbers of the first of REWARD_FILES that `files` holds."""
    name = next(name for name in REWARD_FILES if name in files)
    if len(files[name]) > _MAX_BYTES:
        raise GradingError(f"{name} is larger than {_MAX_BYTES // 1024} KB")
    text = files[name].decode("utf-8-sig", errors="replace")
    try:
        stated = json.loads(text) if name == REWARDS else {MAIN_KEY: float(text)}
        if isinstance(stated, dict) and stated and all(map(_is_number, stated.values())):
            # JSON can spell half a surrogate pair, which no file can store.
            return {key.encode(errors="replace").decode(): float(value) for key, value in stated.items()}
    except (ValueError, OverflowError, RecursionError):
        pass
    shape = 'an object of finite numbers, such as {"reward": 1}' if name == REWARDS else "one finite number"
    raise GradingError(f"{name} must hold {shape}, but holds {text[:200]!r}")


def reward_of(rewards: Mapping[str, float]) -> float:
    """The key `reward`, else the mean of all keys. Below 0 counts as 0."""
    counted = {MAIN_KEY: rewards[MAIN_KEY]} if MAIN_KEY in rewards else rewards
    for key, value in counted.items():
        # Each by itself: {"passed": 0, "total": 2} must not average to a solve.
        if value > 1:
            raise ScaleError(
                f"the grader gave {one_line(key, 100)} = {value!r}, which is above 1; "
                f"it must write a `{MAIN_KEY}` from 0 to 1"
            )
    return max(0.0, sum(counted.values()) / len(counted))


def reward_in_json(content: bytes) -> float:
    """As `reward_of`, but a `reward` may have notes of any kind beside it."""
    with suppress(ValueError, OverflowError, RecursionError):
        stated = json.loads(content) if len(content) <= _MAX_BYTES else None
        if isinstance(stated, dict) and _is_number(stated.get(MAIN_KEY)):
            return reward_of({MAIN_KEY: float(stated[MAIN_KEY])})
    return reward_of(read_rewards({REWARDS: content}))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

"""The options of a run, for pytest and for `lemans run` alike. It imports nothing that would slow `lemans --help`."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from pytest_lemans.errors import ConfigError

PREFIX = "--lemans-"

Kind = Literal["string", "args", "int", "float", "bool"]

DECLARED: list[tuple[str, Kind, str | None, str]] = [
    ("bench", "string", "DIR", "Run this bench. The flag runs no other test; the ini key adds it to them."),
    ("task", "args", "NAME", "Run only this task. Repeatable."),
    ("tag", "args", "TAG", "Run only the tasks with this tag. Repeatable."),
    ("agent", "string", "NAME", "Use this agent instead of the bench's."),
    ("model", "args", "MODEL", "Use this model instead of the bench's. Repeatable."),
    ("backend", "string", "NAME", "Use this sandbox backend instead of the bench's."),
    ("isolation", "string", "MODE", "Grade in the agent's sandbox (shared) or in a new one (fresh)."),
    ("max_output_tokens", "int", "N", "Cap each model reply. 0 leaves it to the provider."),
    ("attempts", "int", "K", "Trials for each task and model. Default: 1."),
    ("runs_dir", "string", "DIR", "Where trials are stored. Default: ./runs."),
    ("resume", "bool", None, "Report a trial that is already scored instead of running it again."),
    ("retries", "int", "N", "Run an invalid trial again, up to N times. Default: 0."),
    ("max_cost", "float", "USD", "The most that all the trials may cost, resumed ones and retries included."),
    ("fail_under", "float", "RATE", "Exit 0 when at least this share (0 to 1) of the scored trials passed."),
    ("max_invalid", "float", "RATE", "The share of invalid trials that --lemans-fail-under allows. Default: 0."),
    ("shard", "string", "I/N", "Run only share I of N of the grid, with that share of the budget. I starts at 1."),
    ("no_proof", "bool", None, "Do not first prove that each task's solution scores and doing nothing does not."),
    ("dry_run", "bool", None, "Show the trials that would run and their likely cost. Run nothing."),
    ("require", "args", "FILE", "Load this extension: a Python file that registers agents or backends. Repeatable."),
    ("host_path", "args", "DIR", "Let tasks on the local backend read this host folder. Repeatable."),
    ("env", "args", "NAME", "Let tasks that ask for ${NAME} read this variable of the host. Repeatable."),
]
_FLAG_SETTINGS: dict[Kind, dict[str, Any]] = {
    "string": {},
    "args": {"action": "append"},
    "int": {"type": int},
    "float": {"type": float},
    "bool": {"action": "store_true"},
}


def flag(name: str, prefix: str = PREFIX) -> str:
    return prefix + name.replace("_", "-")


def flag_settings(kind: Kind, metavar: str | None) -> dict[str, Any]:
    return _FLAG_SETTINGS[kind] | ({"metavar": metavar} if metavar else {})


def variable_names(given: Iterable[str] | None, source: str = "--env") -> tuple[str, ...]:
    """What is refused is not repeated, since it may be the secret itself."""
    names = tuple(dict.fromkeys(given or ()))
    for name in names:
        if "=" in name:
            raise ConfigError(f"{source} takes a variable's name, without a value: export the variable, then name it")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ConfigError(f"{source} takes one variable's name, such as HF_TOKEN, with no $; repeat it for more")
    return names


def unprefixed(text: str) -> str:
    """`text` with every option as the `lemans` command spells it."""
    return text.replace(PREFIX, "--")

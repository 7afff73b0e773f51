"""The options of a run. Every pytest run and `lemans --help` load this, so it imports little."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_lemans.bench.locate import fetched_home
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.unfinished import mark_unfinished, parse_shard

if TYPE_CHECKING:
    import pytest

# For pytest and for `lemans run` alike.

PREFIX = "--lemans-"
_TRIALS_A_PROCESS = 32
_CORES_A_PROCESS = 4

Kind = Literal["string", "args", "int", "float", "bool"]

DECLARED: list[tuple[str, Kind, str | None, str]] = [
    ("bench", "string", "DIR", "Run this bench: a folder, or git+URL. The flag runs no other test; the ini key does."),
    ("registry", "string", "FILE", "A Harbor registry.json, or its URL. The bench is then its entry NAME[@VERSION]."),
    ("task", "args", "NAME", "Run only this task. Repeatable."),
    ("tag", "args", "TAG", "Run only the tasks with one of these tags. Repeatable."),
    ("agent", "string", "NAME", "Use this agent instead of the bench's."),
    ("agent_command", "string", "CMD", "Use this command line as the agent. It gets $INSTRUCTION and $MODEL."),
    ("model", "args", "MODEL", "Use this model instead of the bench's. Repeatable: every task runs with each."),
    ("variant", "args", "NAME", "Run only this variant of the agent. Repeatable."),
    ("backend", "string", "NAME", "Use this sandbox backend instead of the bench's."),
    ("isolation", "string", "MODE", "Where the grader runs, instead of the bench's choice: sealed, fresh or shared."),
    ("network", "string", "MODE", "The agent's network, instead of the bench's: none or public."),
    ("private_host", "args", "HOST", "Let every public network reach this private host or range. Repeatable."),
    ("max_output_tokens", "int", "N", "Cap each model reply. 0 leaves it to the provider."),
    ("attempts", "int", "K", "Trials for each task and model. Default: 1."),
    ("concurrency", "int", "N", "Trials in flight in each pytest process. Default: 1."),
    ("runs_dir", "string", "DIR", "Where trials are stored. Default: ./runs."),
    ("resume", "bool", None, "Report a trial that is already scored instead of running it again."),
    ("retries", "int", "N", "Run an invalid trial again, up to N times. Default: 0; in an experiment, 2."),
    (
        "max_cost",
        "float",
        "USD",
        "The most that all the trials may cost, resumed ones and retries included. Each call in flight "
        "can pass it by its own cost.",
    ),
    (
        "fail_under",
        "float",
        "RATE",
        "Exit 0 only if at least this share (0 to 1) of the scored trials passed, and no trial was "
        "skipped, broken or invalid.",
    ),
    ("max_invalid", "float", "RATE", "The share of invalid trials that --lemans-fail-under allows. Default: 0."),
    ("ab", "string", "A,B", "Run pairs of these two sides until it is clear whether B is better."),
    ("base", "string", "REF", "Compare the agent at this git commit with the one in the work tree."),
    (
        "margin",
        "float",
        "RATE",
        "In a comparison, a change of the solve rate that is too small to matter. Default: 0.1.",
    ),
    (
        "max_trials",
        "int",
        "N",
        "The most trials of a comparison's two sides together, stored ones included. Default: 1000.",
    ),
    ("shard", "string", "I/N", "Run only share I of N of the trials, with that share of the budget. I starts at 1."),
    ("no_proof", "bool", None, "Do not first prove that each task's solution scores and doing nothing does not."),
    ("dry_run", "bool", None, "Show the trials that would run and their likely cost. Run nothing."),
    ("require", "args", "FILE", "Load this extension: a Python file that registers agents or backends. Repeatable."),
    ("host_path", "args", "DIR", "Let tasks on the local backend read this host folder. Repeatable."),
    ("env", "args", "NAME", "Let tasks that ask for ${NAME} read this variable of the host. Repeatable."),
    ("trust_compose", "bool", None, "Let Compose files use this machine's folders, devices and privileges, as root."),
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


def at_once(trials: int) -> list[str]:
    """pytest's arguments for that many trials in flight. One process keeps a few cores' sandboxes busy."""
    if trials < 1:
        raise ConfigError(f"--concurrency must be 1 or more, not {trials}")
    processes = min(math.ceil(trials / _TRIALS_A_PROCESS), (os.cpu_count() or 1) // _CORES_A_PROCESS)
    return [f"{flag('concurrency')}={trials}", *([f"--numprocesses={processes}"] if processes > 1 else [])]


def unprefixed(text: str) -> str:
    """`text` with every option as the `lemans` command spells it."""
    return text.replace(PREFIX, "--")


# The plugin's options. Each is also an ini key, which its flag overrides.

_NUMBERS = {"int": int, "float": float}
_KINDS = {name: kind for name, kind, *_ in DECLARED}


class Options(NamedTuple):
    tasks: tuple[str, ...]
    tags: tuple[str, ...]
    agent: str | None
    agent_command: str | None
    models: tuple[str, ...]
    backend: str | None
    isolation: Literal["sealed", "fresh", "shared"] | None
    network: Literal["none", "public"] | None
    private_hosts: tuple[str, ...]
    max_output_tokens: int | None
    attempts: int
    concurrency: int | None
    runs_directory: Path
    resume: bool
    retries: int
    max_cost: float | None
    fail_under: float | None
    max_invalid: float
    shard: tuple[int, int] | None
    no_proof: bool
    dry_run: bool
    host_paths: tuple[Path, ...]
    host_variables: tuple[str, ...]
    trusts_compose: bool
    variants: tuple[str, ...]
    ab: tuple[str, ...]
    base: str | None
    margin: float
    max_trials: int

    @property
    def is_experiment(self) -> bool:
        return bool(self.ab or self.base)


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("lemans", "benchmarking coding agents")
    for name, kind, metavar, description in DECLARED:
        # Numbers are read later: pytest would refuse a bad one before `announce` could run.
        settings = flag_settings("string" if kind in _NUMBERS else kind, metavar)
        group.addoption(flag(name), dest=f"lemans_{name}", default=None, help=description, **settings)
        parser.addini(f"lemans_{name}", description, type=kind, default=None)


def announce(config: pytest.Config, given: argparse.Namespace) -> None:
    """Marks the runs directory before anything can refuse the run. `given` are the flags, as far as they are known."""
    idle = ("help", "version", "collectonly", "setuponly", "setupplan", "showfixtures", "markers", "lemans_dry_run")
    with suppress(ConfigError):
        if any(getattr(given, name, None) for name in idle) or ini_value(config, "dry_run"):
            return
        runs, base = given.lemans_runs_dir, config.invocation_params.dir
        if not runs and (runs := ini_value(config, "runs_dir")):
            base = ini_directory(config)
        shard = ini_value(config, "shard") or None if given.lemans_shard is None else given.lemans_shard
        mark_unfinished(absolute(base, runs or "runs"), shard)


def read(config: pytest.Config) -> Options:
    def given(name: str) -> _Given:
        return _given(config, name)

    runs, agent, command = given("runs_dir"), given("agent").value, given("agent_command").value
    if config.getoption("lemans_agent_command") is not None:
        agent = config.getoption("lemans_agent")
    elif config.getoption("lemans_agent") not in (None, "command"):
        # The flag of either beats the ini key of the other.
        command = None
    options = Options(
        tasks=given("task").names(),
        tags=given("tag").names(),
        agent=agent or (command and "command"),
        agent_command=command,
        models=given("model").names(),
        backend=given("backend").value,
        isolation=given("isolation").value,
        network=given("network").value,
        private_hosts=given("private_host").names(),
        max_output_tokens=given("max_output_tokens").at_least(0),
        attempts=given("attempts").at_least(1) or 1,
        concurrency=given("concurrency").at_least(1),
        runs_directory=absolute(runs.base, runs.value) if runs.value else config.invocation_params.dir / "runs",
        resume=bool(given("resume").value),
        retries=given("retries").at_least(0) or 0,
        max_cost=given("max_cost").dollars(),
        fail_under=given("fail_under").rate(),
        max_invalid=given("max_invalid").rate() or 0,
        shard=given("shard").share(),
        no_proof=bool(given("no_proof").value),
        dry_run=bool(given("dry_run").value),
        host_paths=given("host_path").folders(),
        host_variables=given("env").variables(),
        trusts_compose=bool(given("trust_compose").value),
        variants=given("variant").names(),
        ab=tuple(side.strip() for side in given("ab").value.split(",")) if given("ab").value else (),
        base=given("base").value,
        margin=0.1 if given("margin").value is None else given("margin").value,
        max_trials=given("max_trials").at_least(2) or 1000,
    )
    if options.is_experiment:
        return _as_experiment(config, options, given("retries").value)
    for name in ("margin", "max_trials"):
        if config.getoption(f"lemans_{name}") is not None:
            raise ConfigError(f"{flag(name)} is for an experiment: give --lemans-ab or --lemans-base too")
    if config.getoption("lemans_max_invalid") is not None and options.fail_under is None:
        raise ConfigError("--lemans-max-invalid only loosens --lemans-fail-under: give that too")
    return options


def _as_experiment(config: pytest.Config, options: Options, retries: int | None) -> Options:
    if options.ab and (len(options.ab) != 2 or not all(options.ab) or options.base):
        raise ConfigError("give either --lemans-ab with two sides, as in baseline,with-notes, or --lemans-base")
    if not 0 < options.margin < 1:
        raise ConfigError(f"--lemans-margin must be a rate between 0 and 1, such as 0.1, not {options.margin:g}")
    for name in ("attempts", "fail_under", "max_invalid", "shard"):
        if config.getoption(f"lemans_{name}") is not None:
            raise ConfigError(f"an experiment chooses its own trials and verdict: leave out {flag(name)}")
    return options._replace(resume=True, retries=2 if retries is None else retries, fail_under=None, shard=None)


def named_bench(config: pytest.Config, name: str, base: Path) -> Path:
    from pytest_lemans.bench.fetch import bench_at

    registry = _given(config, "registry")
    return bench_at(name, registry.base, registry.value) if registry.value else bench_at(name, base)


def required_files(config: pytest.Config) -> list[Path]:
    given = _given(config, "require")
    return [absolute(given.base, name) for name in given.names()]


def absolute(base: Path, path: str) -> Path:
    """Links are kept, as pytest keeps them. A shell leaves the `~` of `--flag=~/path` alone."""
    return Path(os.path.normpath(base / os.path.expanduser(path)))


def node_path(path: Path, root: Path) -> str:
    """Outside the rootdir, pytest's own ids shrink until those of two tasks collide."""
    return Path(os.path.relpath(path, fetched_home(path) or root)).as_posix()


def ini_directory(config: pytest.Config) -> Path:
    return config.inipath.parent if config.inipath else config.invocation_params.dir


def ini_value(config: pytest.Config, name: str) -> Any:
    from pytest import UsageError  # noqa: PT013

    try:
        return config.getini(f"lemans_{name}")
    except (TypeError, ValueError, UsageError) as error:
        raise ConfigError(f"{_ini_key(config, name)} cannot be read: {error}") from error


class _Given(NamedTuple):
    value: Any
    source: str
    base: Path
    """Where a relative path starts."""

    def names(self) -> tuple[str, ...]:
        if any(not name.strip() for name in self.value or ()):
            raise ConfigError(f"{self.source} is empty: give it a value, or leave it out")
        return tuple(dict.fromkeys(self.value or ()))

    def variables(self) -> tuple[str, ...]:
        return variable_names(self.names(), self.source)

    def at_least(self, least: int) -> int | None:
        if self.value is not None and self.value < least:
            raise ConfigError(f"{self.source} must be {least} or more, not {self.value}")
        return None if self.value is None else int(self.value)

    def dollars(self) -> float | None:
        if self.value is not None and not 0 <= self.value < math.inf:
            raise ConfigError(f"{self.source} must be an amount of US dollars, such as 20, not {self.value:g}")
        return None if self.value is None else float(self.value)

    def rate(self) -> float | None:
        if self.value is not None and not 0 <= self.value <= 1:
            raise ConfigError(f"{self.source} must be a rate from 0 to 1, such as 0.8, not {self.value:g}")
        return None if self.value is None else float(self.value)

    def share(self) -> tuple[int, int] | None:
        if self.value is None:
            return None
        if not (shard := parse_shard(self.value)):
            raise ConfigError(f"{self.source} must be I/N with I from 1 to N, such as 2/4, not {self.value!r}")
        return shard

    def folders(self) -> tuple[Path, ...]:
        folders = tuple(absolute(self.base, name) for name in self.names())
        for folder in folders:
            if not os.path.isdir(folder):
                raise ConfigError(f"{self.source} must name a folder, and {folder} is not one")
        return folders


def _given(config: pytest.Config, name: str) -> _Given:
    value = config.getoption(f"lemans_{name}")
    if value == "":
        raise ConfigError(f"{flag(name)} is empty: give it a value, or leave it out")
    if value is not None and (number := _NUMBERS.get(_KINDS[name])):
        try:
            value = number(value)
        except ValueError:
            raise ConfigError(f"{flag(name)} must be a {'whole ' * (number is int)}number, not {value!r}") from None
    if value is not None:
        return _Given(value, flag(name), config.invocation_params.dir)
    value = ini_value(config, name)
    return _Given(None if value == "" else value, _ini_key(config, name), ini_directory(config))


def _ini_key(config: pytest.Config, name: str) -> str:
    return f"{config.inipath}: lemans_{name}" if config.inipath else f"lemans_{name}"

"""The plugin's options. Each is also an ini key, which its flag overrides."""

from __future__ import annotations

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_lemans.errors import ConfigError
from pytest_lemans.results.unfinished import mark_unfinished, parse_shard
from pytest_lemans.session.option_table import DECLARED, flag, flag_settings, variable_names

if TYPE_CHECKING:
    import pytest

_NUMBERS = {"int": int, "float": float}
_KINDS = {name: kind for name, kind, *_ in DECLARED}


class Options(NamedTuple):
    tasks: tuple[str, ...]
    tags: tuple[str, ...]
    agent: str | None
    models: tuple[str, ...]
    backend: str | None
    isolation: Literal["shared", "fresh"] | None
    max_output_tokens: int | None
    attempts: int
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

    runs = given("runs_dir")
    options = Options(
        tasks=given("task").names(),
        tags=given("tag").names(),
        agent=given("agent").value,
        models=given("model").names(),
        backend=given("backend").value,
        isolation=given("isolation").value,
        max_output_tokens=given("max_output_tokens").at_least(0),
        attempts=given("attempts").at_least(1) or 1,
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
    )
    if config.getoption("lemans_max_invalid") is not None and options.fail_under is None:
        raise ConfigError("--lemans-max-invalid only loosens --lemans-fail-under: give that too")
    return options


def required_files(config: pytest.Config) -> list[Path]:
    given = _given(config, "require")
    return [absolute(given.base, name) for name in given.names()]


def absolute(base: Path, path: str) -> Path:
    """Links are kept, as pytest keeps them. A shell leaves the `~` of `--flag=~/path` alone."""
    return Path(os.path.normpath(base / os.path.expanduser(path)))


def node_path(path: Path, root: Path) -> str:
    """Outside the rootdir, pytest's own ids shrink until those of two tasks collide."""
    return Path(os.path.relpath(path, root)).as_posix()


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

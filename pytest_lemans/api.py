"""The functions that `pytest_lemans` offers to a script or a notebook."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict, Unpack

from pytest_lemans.bench import load
from pytest_lemans.bench.fetch import bench_at
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import ConfigError, IncompleteRun
from pytest_lemans.reports.rows import Filters, Row, select, versioned
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.options import DECLARED, at_once, flag
from pytest_lemans.text import listed

StrPath = str | os.PathLike[str]


class RunOptions(TypedDict, total=False):
    """The flags of `lemans run`, with `_` for `-`. One that can be repeated takes one value or several."""

    concurrency: int
    task: str | Iterable[str]
    tag: str | Iterable[str]
    agent: str
    agent_command: str
    model: str | Iterable[str]
    variant: str | Iterable[str]
    backend: str
    isolation: str
    network: str
    private_host: str | Iterable[str]
    max_output_tokens: int
    attempts: int
    runs_dir: StrPath
    resume: bool
    retries: int
    max_cost: float
    fail_under: float
    max_invalid: float
    ab: str
    base: str
    margin: float
    max_trials: int
    shard: str
    registry: str
    no_proof: bool
    dry_run: bool
    require: StrPath | Iterable[StrPath]
    host_path: StrPath | Iterable[StrPath]
    env: str | Iterable[str]
    trust_compose: bool


def load_bench(path: StrPath, *, registry: str | None = None) -> Bench:
    """The bench in that folder or at that git+URL. Raises `ConfigError`, naming the file, the cause and the fix."""
    return load.load_bench(bench_at(path, registry=registry))


def run(bench: StrPath | Bench, **options: Unpack[RunOptions]) -> list[Result]:
    """Run a bench as `lemans run` does, and return the result of each of its trials, reused ones too.

    Raises `ConfigError` for what stops a run. Raises `IncompleteRun`, which holds the results, if `fail_under` is not
    met or some trial has no result, as when a task is broken or the budget is spent. An invalid trial is a result.
    An experiment raises it for the verdicts worse and undecided.
    """
    from pytest_lemans.session.controller import Controller
    from pytest_lemans.session.embedded import run_and_report

    folder = bench.directory if isinstance(bench, Bench) else bench_at(bench, registry=options.pop("registry", None))
    session = run_and_report(folder, _arguments({"concurrency": 4, **options}))
    results = [each.load() for each in session.endings().values() if isinstance(each, TrialDirectory)]
    if isinstance(session.leader, Controller):
        outcome, chosen = session.leader.outcome, session.leader.run.plan.options
        if outcome.finding:
            if session.status:
                raise IncompleteRun("\n".join(outcome.finding.lines), results)
            return results
        passed, reason = (
            (True, "") if chosen.fail_under is None else outcome.gate(chosen.fail_under, chosen.max_invalid)
        )
        if fault := outcome.gap() or (not passed and f"fail_under={chosen.fail_under:g} is not met: {reason}"):
            raise IncompleteRun(fault, results)
    return results


def read_results(runs_dir: StrPath = "runs", *, all_versions: bool = False) -> list[Result]:
    """The stored trials that `lemans report` counts: for each task, agent and model, those of the newest version.

    `all_versions` adds the older ones, and those that a restart has replaced. Raises `ConfigError` for a result that
    cannot be read.
    """
    results, unreadable = select([_absolute(runs_dir)], Filters(), lambda found: found.result)
    if unreadable:
        raise ConfigError(
            f"{unreadable[0].path} is not a readable result: {unreadable[0].reason}. "
            "Move it away, or delete it with `lemans clobber --invalid`"
        )
    rows = versioned([Row.from_result(result) for result in results], all_versions=False)
    counts = (all_versions or not (row.left_out or row.restarted) for row in rows)
    return [result for result, counted in zip(results, counts, strict=True) if counted]


def _absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _arguments(options: dict[str, object]) -> list[str]:
    kinds = {name: kind for name, kind, *_ in DECLARED}
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"run() takes no {listed(unknown)}. It takes: {listed(RunOptions.__annotations__, most=50)}")
    concurrency = options.pop("concurrency")
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ConfigError(f"concurrency must be 1 or more, not {concurrency!r}")
    arguments = at_once(concurrency)
    for name, value in options.items():
        if kinds[name] == "bool":
            arguments += [flag(name)] if value else []
        elif isinstance(value, Iterable) and not isinstance(value, str):
            values = list(value)
            # An empty list of tasks must not stand for all of them.
            if kinds[name] != "args" or (not values and name in ("task", "tag", "model", "variant")):
                raise ConfigError(f"{name} cannot be {values!r}: give it one value, or leave it out")
            arguments += [f"{flag(name)}={each}" for each in values]
        elif value is not None:
            arguments.append(f"{flag(name)}={value}")
    return arguments

"""The work of `lemans regrade --run`: stored patches through today's graders, several at a time."""

import argparse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pytest_lemans.bench.task import Bench
from pytest_lemans.cli.run_context import run_context
from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.sandboxes.sweep import remove_strays
from pytest_lemans.session.embedded import known_backends
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.trial.preflight import preflight
from pytest_lemans.trial.replay import IncompleteWork, replay, replay_request, store_replayed
from pytest_lemans.trial.request import RunContext, TrialRequest
from pytest_lemans.trial.restart import task_as_it_was_run


@dataclass
class Regraded:
    changes: list[tuple[Result, Result]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failed: bool = False
    """Whether some trial that could be graded again got no grade."""


def regrade_by_running(
    trials: Sequence[StoredTrial], bench: Bench, runs: Path, options: argparse.Namespace
) -> Regraded:
    if options.concurrency < 1:
        raise ConfigError(f"--concurrency must be 1 or more, not {options.concurrency}")
    regraded = Regraded()
    run = run_context(options, bench, runs)
    backends: dict[str, Backend] = {}
    requests = []
    for request in list(_requests(trials, bench, run, options, backends, regraded)):
        assert request.restart
        try:
            preflight(request)
        except UnsupportedError as error:
            regraded.notes.append(f"{request.restart.source.result.trial} is skipped: {unprefixed(str(error))}")
        else:
            requests.append(request)

    pool = ThreadPoolExecutor(options.concurrency)
    try:
        for count, (request, future) in enumerate([(each, pool.submit(replay, each)) for each in requests], 1):
            assert request.restart
            source = request.restart.source
            try:
                replayed = future.result()
            except IncompleteWork as error:
                regraded.notes.append(f"{source.result.trial} keeps its grade: {error}")
                continue
            except LemansError as error:
                regraded.notes.append(f"{source.result.trial} was not regraded: {error}")
                regraded.failed = True
                continue
            if not options.dry_run:
                store_replayed(source, replayed)
            regraded.changes.append((source.result, replayed.result))
            if not replayed.resumable:
                why = "its agent worked under other or unknown settings, so a resume will not count it"
                regraded.notes.append(f"{source.result.trial}: {why}")
            run.progress(f"graded {count}/{len(requests)}  {source.result.trial}")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for backend in backends.values():
            remove_strays(backend, run.run_id)
    return regraded


def _requests(
    trials: Sequence[StoredTrial],
    bench: Bench,
    run: RunContext,
    options: argparse.Namespace,
    backends: dict[str, Backend],
    regraded: Regraded,
) -> Iterator[TrialRequest]:
    known = known_backends(options.require)
    for trial in trials:
        try:
            task = task_as_it_was_run(bench, trial.result, backend=options.backend)
            name = task.environment.backend
            if name not in known:
                raise LemansError(f"unknown backend {name!r}; give --backend one of: {', '.join(sorted(known))}")
            if name not in backends:
                backends[name] = known[name]()
            yield replay_request(trial, task, backends[name], run)
        except ConfigError as error:
            regraded.notes.append(f"{trial.result.trial} is skipped: {error}")

"""The work of `lemans regrade --run`: stored patches through today's graders, as the trials of a session."""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_lemans.bench.task import Bench
from pytest_lemans.cli.flags import plugin_arguments
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.controller import Embedding
from pytest_lemans.session.embedded import EmbeddedSession, run_pytest
from pytest_lemans.session.options import at_once, unprefixed
from pytest_lemans.session.plan import CellSpec
from pytest_lemans.session.runner import Untried
from pytest_lemans.trial.regrade import IncompleteWork, plan_replay, regraded_by, store_replayed
from pytest_lemans.trial.restart import task_as_it_was_run

_PASSED_ON = ("host_path", "env", "trust_compose", "no_proof", "require")


@dataclass
class Regraded:
    changes: list[tuple[Result, Result]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failed: bool = False
    """Whether some trial that could be graded again got no grade."""


def regrade_by_running(
    trials: Sequence[StoredTrial], bench: Bench, runs: Path, options: argparse.Namespace
) -> Regraded:
    arguments = [*at_once(options.concurrency), *plugin_arguments(options, _PASSED_ON)]
    regraded, sources, cells = Regraded(), [], []
    for trial in trials:
        result = trial.result
        try:
            task = task_as_it_was_run(bench, result, backend=options.backend)
            cells.append(CellSpec(task, result.model, result.index or 1, result.trial, plan_replay(trial, task)))
            sources.append(trial)
        except ConfigError as error:
            regraded.notes.append(f"{result.trial} is skipped: {error}")
    if not cells:
        return regraded

    session = EmbeddedSession(Embedding(lambda bench: cells, quiet=True, hidden=(runs.absolute(),)))
    with tempfile.TemporaryDirectory(prefix="lemans-replay-") as scratch:
        run_pytest(bench.directory, [*arguments, "--lemans-agent=nop", f"--lemans-runs-dir={scratch}"], session)
        endings = session.endings()
        for number, source in enumerate(sources):
            ending = endings.get(number, Untried("skipped", "it was not run"))
            if isinstance(ending, Untried) and ending.kind == "unsupported":
                regraded.notes.append(f"{source.result.trial} is skipped: {unprefixed(ending.reason)}")
                continue
            try:
                if isinstance(ending, Untried):
                    raise ConfigError("the task is broken: " * (ending.kind == "broken") + unprefixed(ending.reason))
                replayed = regraded_by(source, StoredTrial(ending, ending.load()))
            except IncompleteWork as error:
                regraded.notes.append(f"{source.result.trial} keeps its grade: {error}")
                continue
            except ConfigError as error:
                regraded.notes.append(f"{source.result.trial} was not regraded: {error}")
                regraded.failed = True
                continue
            if not options.dry_run:
                store_replayed(source, replayed)
            regraded.changes.append((source.result, replayed.result))
            if not replayed.resumable:
                why = "its agent worked under other or unknown settings, so a resume will not count it"
                regraded.notes.append(f"{source.result.trial}: {why}")
    session.require_a_whole_run()
    return regraded

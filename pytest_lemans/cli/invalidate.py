"""Take a trial out of every score, or put it back."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.flags import DEFAULT_RUNS
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

if TYPE_CHECKING:
    from pytest_lemans.results.store import StoredTrial


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nThe trial becomes `cancelled`, and a resume runs it again.\n"
        "Its spend still counts, and its old grade is kept."
    )
    parser.epilog = (
        "examples:\n  lemans invalidate cart__Ab3dE9x --reason 'it read the solution'\n"
        "  lemans invalidate cart__Ab3dE9x --undo"
    )
    parser.add_argument("trials", nargs="+", metavar="TRIAL", help="a trial's id or directory")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--reason", metavar="TEXT", help="why it must not count; stored in its result")
    action.add_argument("--undo", action="store_true", help="restore a trial that was invalidated")
    parser.add_argument(
        "--runs-dir", type=Path, default=DEFAULT_RUNS, metavar="DIR", help="where ids are looked up (./runs)"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.results.revisions import invalidate, refuse_invalidation, undo_invalidation

    if not options.undo and not options.reason.strip():
        raise ConfigError("--reason is empty; say why the trial must not count")
    trials = _find(options.trials, options.runs_dir)
    for trial in trials:
        refuse_invalidation(trial.directory, trial.result, undo=options.undo)
    for trial in trials:
        if options.undo:
            verb, graded = "restored to", undo_invalidation(trial.directory)
        else:
            invalidate(trial.directory, options.reason.strip())
            verb, graded = "invalidated; it was", trial.result
        reward = "no reward" if graded.reward is None else f"reward {graded.reward:g}"
        print(f"{one_line(str(trial.directory.path), 500)}: {verb} {graded.outcome.name}, with {reward}")
    return 0


def _find(names: list[str], runs: Path) -> list[StoredTrial]:
    """An id stands for every copy of its trial in `runs`, since a resume would take any of them."""
    from pytest_lemans.results.store import RESULT, Store, StoredTrial, TrialDirectory

    trials = []
    ids = set()
    for name in names:
        path = Path(name).parent if Path(name).name == RESULT else Path(name)
        if (path / RESULT).exists():
            try:
                trials.append(StoredTrial(TrialDirectory(path), TrialDirectory(path).load()))
            except (OSError, ValueError) as error:
                raise ConfigError(f"{path / RESULT} is unreadable: {one_line(str(error))}") from error
        else:
            ids.add(name.rstrip("/"))
    unknown = set(ids)
    for found in Store(runs).scan() if ids else ():
        if isinstance(found, StoredTrial) and (matched := ids & {found.result.trial, found.directory.id}):
            trials.append(found)
            unknown -= matched
    if unknown:
        raise ConfigError(
            f"no readable trial {', '.join(sorted(unknown))} in {runs}; give its directory, or set --runs-dir"
        )
    return list({trial.directory.path.resolve(): trial for trial in trials}.values())

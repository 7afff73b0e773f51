"""The commands that change stored trials."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.flags import DEFAULT_RUNS, add_bench_flag, add_runs_directory, bench_path, runs_directory
from pytest_lemans.commandline import confirm
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import counted, one_line

if TYPE_CHECKING:
    from pytest_lemans.bench.task import Bench, Task
    from pytest_lemans.results.model import Result
    from pytest_lemans.results.store import StoredTrial

_CLOBBER_EXAMPLES = """\
examples:
  lemans clobber --invalid                    list the invalid trials, and ask
  lemans clobber runs --task fix-cart --ttl 7d -f"""


def declare_clobber(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nWithout a filter, every readable trial matches. Filters combine.\n"
        "Only trial directories are deleted, and none that is still running. Links are not followed."
    )
    parser.epilog = _CLOBBER_EXAMPLES
    add_runs_directory(parser)
    parser.add_argument("--task", action="append", default=[], metavar="NAME", help="only this task; repeatable")
    parser.add_argument(
        "--ttl", metavar="DURATION", help="only trials that finished longer ago than this, such as 12h or 7d, or never"
    )
    parser.add_argument("--invalid", action="store_true", help="only invalid trials, and those that cannot be read")
    parser.add_argument("-f", "--force", action="store_true", help="do not ask")


def clobber_command(options: argparse.Namespace) -> int:
    """Delete stored trials."""
    from pytest_lemans.bench.values import flag_duration
    from pytest_lemans.results.store import Criteria, delete, find

    ttl = None if options.ttl is None else flag_duration("--ttl", options.ttl)
    root = runs_directory(options)
    criteria = Criteria(options.task, ttl, options.invalid)
    doomed, kept = find(root, criteria)
    for path, reason in kept:
        print(f"keeping {one_line(str(path), 1000)}: {reason}")
    if not doomed:
        print("nothing to clobber")
        return 0
    for path in doomed:
        print(one_line(path.name))
    if not options.force and not confirm(f"Delete {counted(len(doomed), 'trial')} from {one_line(str(root))}?"):
        print("nothing was deleted")
        return 0
    deleted, failed = 0, False
    for path in doomed:
        try:
            delete(root, path)
            deleted += 1
        except OSError as error:
            failed = True
            print(f"lemans: cannot delete {one_line(str(path), 1000)}: {error.strerror or error}", file=sys.stderr)
    print(f"deleted {counted(deleted, 'trial')}")
    return int(failed)


def declare_regrade(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nWith --run, each stored patch is graded in a new sandbox.\n"
        "Without it nothing runs: each trial's checks.json is relabelled, and its old grade is kept.\n"
        "A reward that was 0 for any other reason than a check's label stays 0. Each trial that is skipped\n"
        "is named, with the reason. Only after --run does a resume count the trial for today's tests.\n\n"
        "A failure that checks.json does not record is invisible beside one that it does. If one command\n"
        "runs other tests too, read verifier.log of the trials that --dry-run would raise.\n\n"
        "A --mapping names every stored check under `checks`: `fail` if it is required, `fail (allowed)` if\n"
        "it is optional. It may add `grading` (`base_credit`, `points`) and `features`."
    )
    parser.epilog = (
        "examples:\n  lemans regrade --task cart --dry-run\n  lemans regrade runs --task cart --mapping labels.json\n"
        "  lemans regrade --task cart --run"
    )
    add_runs_directory(parser)
    add_bench_flag(parser, None)
    parser.add_argument("--task", action="append", required=True, metavar="NAME", help="a task to regrade; repeatable")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--run", dest="rerun", action="store_true", help="apply each patch in a new sandbox, and grade it")
    how.add_argument(
        "--mapping", type=Path, metavar="PATH", help="a JSON file that labels one task's checks, in place of its tests"
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would flip, and change nothing")
    running = parser.add_argument_group("with --run")
    running.add_argument(
        "-c", "--concurrency", type=int, default=4, metavar="N", help="with --run: sandboxes at a time (4)"
    )
    running.add_argument("--backend", metavar="NAME", help="where to grade (default: where each trial ran)")
    running.add_argument("--host-path", action="append", metavar="DIR", help="a host folder for `local`; repeatable")
    running.add_argument("--env", action="append", metavar="NAME", help="a host variable for ${NAME}; repeatable")
    running.add_argument(
        "--trust-compose", action="store_true", default=None, help="let Compose files act as root on this machine"
    )
    running.add_argument("--no-proof", action="store_true", default=None, help="do not prove each task first")


def regrade_command(options: argparse.Namespace) -> int:
    """Score stored trials again by today's tests, calling no model."""
    from pytest_lemans.graders.checks import Labels
    from pytest_lemans.reports.tables import print_report
    from pytest_lemans.trial.regrade import plan_regrade, scanned_labels

    runs, names = runs_directory(options), list(dict.fromkeys(options.task))
    if options.mapping and len(names) > 1:
        raise ConfigError("--mapping labels the checks of one task; give --task once")
    if options.rerun:
        return _run_again(options, runs, names)
    tasks = _tasks(options, names)
    trials = _trials(runs, names)
    # Every task is planned before any is written, so that an error leaves all as it was.
    plans = [
        plan_regrade(
            [trial for trial in trials if trial.result.task == name],
            Labels.from_mapping(options.mapping) if options.mapping else scanned_labels(tasks[name]),
            tasks.get(name),
        )
        for name in names
    ]
    changes = [change for plan in plans for change in plan.changes]
    skipped = [skip for plan in plans for skip in plan.skipped]
    if not options.dry_run:
        for plan in plans:
            plan.store()

    print_flips((change.trial.result, change.revised) for change in changes)
    for result, reason in skipped:
        print(f"{one_line(result.trial)}: skipped: {one_line(reason, 600)}")
    verb = "would be regraded" if options.dry_run else "regraded"
    print(f"{len(changes)} {verb}, {sum(plan.unchanged for plan in plans)} unchanged, {len(skipped)} skipped")
    if not options.dry_run:
        print_report(runs, names)
    return 0


def _run_again(options: argparse.Namespace, runs: Path, names: list[str]) -> int:
    from pytest_lemans.cli.regrade_run import regrade_by_running
    from pytest_lemans.reports.tables import print_report

    regraded = regrade_by_running(_trials(runs, names), _bench(options, names), runs, options)
    print_flips(regraded.changes)
    for note in regraded.notes:
        print(one_line(note, 600))
    print(f"{len(regraded.changes)} {'would be regraded' if options.dry_run else 'regraded'}")
    if not options.dry_run:
        print_report(runs, names)
    return int(regraded.failed)


def print_flips(pairs: Iterable[tuple[Result, Result]]) -> None:
    """A line for each (old, new) pair whose grades differ, then how many went each way."""
    gained = lost = 0
    for old, new in pairs:
        if differences := _differences(old, new):
            print(f"{one_line(old.trial)}: {one_line(', '.join(differences), 600)}")
        gained += new.solved and not old.solved
        lost += old.solved and not new.solved
    print(f"flips: {gained} to solved, {lost} to unsolved")


def _differences(old: Result, new: Result) -> list[str]:
    before, after = _shown_grade(old), _shown_grade(new)
    pairs = {name: (before.get(name, "-"), after.get(name, "-")) for name in before | after}
    return [f"{name} {was} -> {now}" for name, (was, now) in pairs.items() if was != now]


def _shown_grade(result: Result) -> dict[str, str]:
    numbers = {"reward": result.reward, "credit": result.credit}
    return {
        "outcome": result.outcome.name,
        **{name: "-" if value is None else f"{value:g}" for name, value in numbers.items()},
        **{f"feature {name}": "pass" if passed else "fail" for name, passed in (result.features or {}).items()},
    }


def _tasks(options: argparse.Namespace, names: list[str]) -> dict[str, Task]:
    """Empty where a mapping is used away from any bench."""
    if options.mapping and not options.bench and not any(Path().glob("bench.y*ml")):
        return {}
    return {task.name: task for task in _bench(options, names).tasks}


def _bench(options: argparse.Namespace, names: list[str]) -> Bench:
    from pytest_lemans.bench.load import load_bench
    from pytest_lemans.bench.task import Overrides

    # No model is called, so the bench's prices need fit none.
    bench = load_bench(bench_path(options), Overrides(agent="nop"))
    if unknown := sorted(set(names) - {task.name for task in bench.tasks}):
        raise ConfigError(f"no matching tasks: {bench.directory} has no {', '.join(unknown)}; see `lemans tasks`")
    for task in bench.tasks:
        if task.broken and task.name in names:
            raise ConfigError(f"{task.directory}: {task.unsupported}")
    return bench


def _trials(runs: Path, names: list[str]) -> list[StoredTrial]:
    from pytest_lemans.results.store import Store, Unreadable

    trials = []
    for found in Store(runs).scan():
        if isinstance(found, Unreadable):
            print(f"lemans: {one_line(str(found.path), 500)} is unreadable: {found.reason}", file=sys.stderr)
        elif found.result.task in names:
            trials.append(found)
    if not trials:
        raise ConfigError(f"no results of {', '.join(names)} in {runs}; name the runs directory that holds them")
    return trials


def declare_invalidate(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nThe trial becomes `cancelled`, and a resume runs it again.\n"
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


def invalidate_command(options: argparse.Namespace) -> int:
    """Take a trial out of every score, or put it back."""
    from pytest_lemans.results.regrades import invalidate, refuse_invalidation, undo_invalidation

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

"""Bring trials from the vault into the runs directory."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.remote import layout
from pytest_lemans.remote.vault import ArchivedRun, Vault, opened, warn
from pytest_lemans.text import one_line

if TYPE_CHECKING:
    from pytest_lemans.remote.unpacking import Unpacker

_LISTED = 10


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nWithout ids, it takes every run that has not been pulled. Of a run that is still going, or\n"
        "that died, it takes the trials that have finished. A finished trial that is already here is never replaced."
    )
    parser.add_argument("run_ids", nargs="*", metavar="RUN_ID", help="only these runs, pulled before or not")
    parser.add_argument("--match", default="", metavar="SUBSTR", help="only runs whose id contains this")
    parser.add_argument("--all", action="store_true", help="also the runs that were pulled before")
    parser.add_argument("--dry-run", action="store_true", help="show the runs and their sizes; pull nothing")
    parser.add_argument("--runs-dir", type=Path, default=Path("runs"), metavar="DIR", help="Default: ./runs.")


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.remote.unpacking import Unpacker
    from pytest_lemans.sandboxes.daytona.service import Service

    with opened(Service.connect(), options) as vault:
        runs = _chosen(vault, options)
        if not runs:
            print("nothing to pull")
            return 0
        if options.dry_run:
            print(_sizes(runs))
            return 0
        unpacker = Unpacker(options.runs_dir)
        failed = False
        for each in runs:
            added, problems = _pull(vault, each, unpacker)
            _announce(each, added, options.runs_dir)
            for problem in problems:
                warn(f"{each.id}: {problem}")
            failed |= bool(problems)
    return int(failed)


def _chosen(vault: Vault, options: argparse.Namespace) -> list[ArchivedRun]:
    runs = vault.named(options.run_ids) or [each for each in vault.runs.values() if options.all or not each.pulled]
    return [each for each in runs if options.match in each.id]


def _pull(vault: Vault, run: ArchivedRun, unpacker: Unpacker) -> tuple[list[str], list[str]]:
    """The trials that were added, and what went wrong. Only a finished run that came whole is marked as pulled."""
    from pytest_lemans.remote.unpacking import LARGEST_ARCHIVE

    added: list[str] = []
    problems: list[str] = []

    def take(name: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, Path(name).name)
            try:
                vault.helper.get(vault.path(run, name), archive, LARGEST_ARCHIVE)
                added.extend(unpacker.unpack(archive))
            except TransferError as error:
                if run.finished:
                    problems.append(str(error))
                else:
                    warn(f"{run.id}: {error}; it may still be on its way")

    try:
        if layout.RUNS_ARCHIVE in run.files:
            take(layout.RUNS_ARCHIVE)
        elif run.status == layout.SUCCESS:
            problems.append(f"it has no {layout.RUNS_ARCHIVE}")
        for name in run.trials:
            if unpacker.lacks(name.removesuffix(".tar.gz")):
                take(f"{layout.TRIALS}/{name}")
        if run.finished and layout.RUNS_ARCHIVE in run.files and not problems:
            vault.mark_pulled(run)
    except SandboxError as error:
        problems.append(str(error))
    return added, problems


def _announce(run: ArchivedRun, added: list[str], runs_directory: Path) -> None:
    from pytest_lemans.text import counted

    status = run.status if run.finished else "not finished"
    print(f"{run.id} ({status}): {counted(len(added), 'new trial')} in {one_line(str(runs_directory))}")
    for trial in added[:_LISTED]:
        print(f"  {one_line(trial)}")
    if len(added) > _LISTED:
        print(f"  and {len(added) - _LISTED} more")


def _sizes(runs: list[ArchivedRun]) -> str:
    from pytest_lemans.reports.layout import text_table

    lines = [("run", "status", "size")]
    for each in runs:
        size = each.files.get(layout.RUNS_ARCHIVE) or sum(each.trials.values())
        lines.append((each.id, each.status, f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"))
    return text_table(lines)

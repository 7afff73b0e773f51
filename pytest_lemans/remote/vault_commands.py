"""The commands that show, fetch and delete what is at Daytona."""

from __future__ import annotations

import argparse
import secrets
import shlex
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_lemans.commandline import confirm, positive
from pytest_lemans.errors import ConfigError, SandboxError, TransferError
from pytest_lemans.remote import layout
from pytest_lemans.remote.vault import (
    PREFIX,
    RUN_LOG,
    STALE,
    ArchivedRun,
    Orchestrator,
    Vault,
    age_order,
    opened,
    orchestrators,
    parsed_time,
    run_checked,
    shown_time,
    snapshot_name,
    warn,
)
from pytest_lemans.text import counted, one_line, printable

if TYPE_CHECKING:
    from pytest_lemans.remote.pulling import Unpacker
    from pytest_lemans.sandboxes.daytona.account import Service
    from pytest_lemans.sandboxes.daytona.machine import Machine

# What the commands that delete have in common.


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="do not ask")


def require_consent(question: str, options: argparse.Namespace) -> None:
    if not options.force and not confirm(one_line(question, 1000)):
        raise ConfigError("nothing was deleted. Answer y, or give --force where nobody can answer")


def show(doomed: Iterable[Orchestrator]) -> None:
    for each in doomed:
        print(f"{one_line(each.run_id)}  {one_line(each.status)}  {one_line(each.machine.id)}")


def delete_orchestrators(doomed: Iterable[Orchestrator]) -> bool:
    """Whether all went. One that fails does not spare the others."""

    deleted, complete = 0, True
    for each in doomed:
        try:
            each.machine.delete()
            deleted += 1
        except SandboxError as error:
            complete = False
            warn(f"{each.run_id}: {error}")
    print(f"deleted {counted(deleted, 'orchestrator')}")
    return complete


_CLEAR_SCREEN = "\x1b[H\x1b[2J"


class _Row(NamedTuple):
    run: str
    status: str
    started: datetime | None
    sandbox: str
    id: str


def declare_status(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nA run is `stale` if its sandbox stopped, or went, before the run ended."
    )
    parser.add_argument("--history", action="store_true", help="add the runs that only the vault still knows")
    parser.add_argument("--running", action="store_true", help="only runs that are going")
    parser.add_argument("--complete", action="store_true", help="only runs that are not going, stale ones included")
    parser.add_argument(
        "-W", "--watch", nargs="?", const="5s", metavar="INTERVAL", help="refresh until nothing is running (5s)"
    )


def status_command(options: argparse.Namespace) -> int:
    """List the orchestrators, newest first."""
    from pytest_lemans.sandboxes.daytona.account import Service

    interval = _interval(options)
    service = Service.connect()
    while True:
        rows = _rows(service, options)
        if interval and sys.stdout.isatty():
            print(_CLEAR_SCREEN, end="")
        print(_table(rows, options), flush=True)
        if not interval or all(row.status != layout.RUNNING for row in rows):
            return 0
        time.sleep(interval)
        print()


def _interval(options: argparse.Namespace) -> float | None:
    from pytest_lemans.bench.values import flag_duration

    if options.watch is None:
        return None
    if options.history:
        raise ConfigError("--watch cannot be combined with --history, which starts a sandbox each time it looks")
    interval = flag_duration("--watch", options.watch)
    if interval <= 0:
        raise ConfigError("--watch needs an interval above 0, such as 5s")
    return interval


def _rows(service: Service, options: argparse.Namespace) -> list[_Row]:
    archived: list[ArchivedRun] = []
    # The vault comes first: a run that is launched between the two looks must not show as stale.
    if options.history:
        with opened(service, options) as vault:
            archived = list(vault.runs.values())
    rows = [
        _Row(each.run_id, each.status, each.started_at, each.machine.state, each.machine.id)
        for each in orchestrators(service)
    ]
    present = {row.run for row in rows}
    rows += [_gone(each) for each in archived if each.id not in present]
    return sorted(rows, key=lambda row: age_order(row.started), reverse=True)


def _gone(run: ArchivedRun) -> _Row:
    status = STALE if run.status == layout.RUNNING else run.status
    return _Row(
        run.id,
        status,
        parsed_time(run.text("started_at")),
        "gone",
        "pulled" if run.pulled else "-",
    )


def _table(rows: list[_Row], options: argparse.Namespace) -> str:
    from pytest_lemans.reports.layout import text_table

    lines = [
        (row.run, row.status, shown_time(row.started), row.sandbox, row.id)
        for row in rows
        if options.running == options.complete or (row.status == layout.RUNNING) == options.running
    ]
    return text_table([_Row._fields, *lines]) if lines else "no remote runs"


_MEGABYTES = 16
_LONGEST = _MEGABYTES * 1000**2


def declare_logs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID", help="a run, as `status` lists it")
    parser.add_argument("--tail", type=positive, metavar="N", help="only the last N lines")


def logs_command(options: argparse.Namespace) -> int:
    """Print a run's log, from its sandbox while that lives, else from the vault."""
    log = _log(options)
    if len(log) > _LONGEST:
        warn(f"only the last {_MEGABYTES} MB are shown")
    if text := printable(log[-_LONGEST:].decode(errors="replace")):
        print(text.removesuffix("\n"))
    return 0


def _log(options: argparse.Namespace) -> bytes:
    from pytest_lemans.sandboxes.daytona.account import Service

    service = Service.connect()
    for each in orchestrators(service):
        if each.run_id == options.run_id and each.live:
            try:
                return _end_of(each.machine, layout.LOG, options.tail)
            except SandboxError as error:
                warn(f"trying the vault, as the sandbox gave no log: {error}")
    with opened(service, options) as vault:
        [archived] = vault.named([options.run_id])
        if RUN_LOG not in archived.files:
            raise ConfigError(f"the vault has no log of {archived.id}: a log is stored only when its run ends")
        return _end_of(vault.helper, vault.path(archived, RUN_LOG), options.tail)


def _end_of(machine: Machine, path: str, lines: int | None) -> bytes:
    """It is cut in the sandbox, and is one byte over the limit if there was more."""
    excerpt = f"/tmp/lemans-log-{secrets.token_hex(6)}"
    log = shlex.quote(path)
    last_lines = f" | tail -n {lines}" if lines else ""
    run_checked(machine, f"test -f {log} && tail -c {_LONGEST + 1} {log}{last_lines} > {excerpt}", f"read {path}")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, RUN_LOG)
            machine.get(excerpt, file, _LONGEST + 1)
            return file.read_bytes()
    finally:
        with suppress(SandboxError):
            run_checked(machine, f"rm -f {excerpt}", "tidy up")


_LISTED = 10


def declare_pull_runs(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\n"
        "Without ids, it takes every run that has not been pulled. Of a run that is still going, or\n"
        "that died, it takes the trials that have finished. A finished trial that is already here is never replaced."
    )
    parser.add_argument("run_ids", nargs="*", metavar="RUN_ID", help="only these runs, pulled before or not")
    parser.add_argument("--match", default="", metavar="SUBSTR", help="only runs whose id contains this")
    parser.add_argument("--all", action="store_true", help="also the runs that were pulled before")
    parser.add_argument("--dry-run", action="store_true", help="show the runs and their sizes; pull nothing")
    parser.add_argument("--runs-dir", type=Path, default=Path("runs"), metavar="DIR", help="where to put them (./runs)")


def pull_runs_command(options: argparse.Namespace) -> int:
    """Bring trials from the vault into the runs directory."""
    from pytest_lemans.remote.pulling import Unpacker
    from pytest_lemans.sandboxes.daytona.account import Service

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
    from pytest_lemans.remote.pulling import LARGEST_ARCHIVE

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


# It answers only where it is sure: a folder that cannot be listed is not an empty one.
_PROBE = (
    f"if [ ! -e {layout.BENCH} ]; then echo orphan; "
    f'else files=$(ls -A {layout.BENCH}) && if [ -z "$files" ]; then echo orphan; fi; fi'
)


def declare_drop_orphans(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-age", default="10m", metavar="DURATION", help="spare younger ones, which may still be launching (10m)"
    )
    add_force(parser)


def drop_orphans_command(options: argparse.Namespace) -> int:
    """Delete orchestrators whose launch broke off before they received the bench."""
    from pytest_lemans.bench.values import flag_duration
    from pytest_lemans.sandboxes.daytona.account import Service

    min_age = flag_duration("--min-age", options.min_age)
    now = datetime.now(UTC)
    orphans = [
        each
        for each in orchestrators(Service.connect())
        if each.running and each.started_at and (now - each.started_at).total_seconds() >= min_age and _is_empty(each)
    ]
    if not orphans:
        print("no orphans")
        return 0
    show(orphans)
    require_consent(f"Delete {counted(len(orphans), 'orphan')}?", options)
    # A bench may have arrived while the question was open.
    return int(not delete_orchestrators(filter(_is_empty, orphans)))


def _is_empty(orchestrator: Orchestrator) -> bool:
    try:
        return run_checked(orchestrator.machine, _PROBE, "look for its bench").strip() == "orphan"
    except SandboxError as error:
        warn(f"keeping {orchestrator.run_id}: {error}")
        return False


def declare_clobber(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nA run whose orchestrator is live is never touched, nor are local trials."
    )
    parser.add_argument("run_ids", nargs="*", metavar="RUN_ID", help="delete these runs from the vault")
    parser.add_argument("--all", action="store_true", help="delete the vault and every orchestrator")
    parser.add_argument("--stopped", action="store_true", help="delete the stopped orchestrators; keep the vault")
    add_force(parser)


def clobber_command(options: argparse.Namespace) -> int:
    """Delete runs from the vault, stopped orchestrators, or everything."""
    from pytest_lemans.sandboxes.daytona.account import Service

    if bool(options.run_ids) + options.all + options.stopped != 1:
        raise ConfigError("clobber needs exactly one of: run ids, --all, --stopped")
    clobber = _everything if options.all else _stopped if options.stopped else _archives
    return clobber(Service.connect(), options)


def _archives(service: Service, options: argparse.Namespace) -> int:

    _refuse_live(each for each in orchestrators(service) if each.run_id in options.run_ids)
    with opened(service, options) as vault:
        doomed = vault.named(options.run_ids)
        for each in doomed:
            print(each.id if each.pulled else f"{each.id}  (not pulled)")
        require_consent(f"Delete {counted(len(doomed), 'run')} from the vault?", options)
        for each in doomed:
            vault.delete(each)
            print(f"deleted {each.id}")
    return 0


def _stopped(service: Service, options: argparse.Namespace) -> int:

    doomed = [each for each in orchestrators(service) if not each.live]
    if not doomed:
        print("nothing to clobber")
        return 0
    show(doomed)
    require_consent(f"Delete {counted(len(doomed), 'stopped orchestrator')}?", options)
    shown = {each.machine.id for each in doomed}
    still_stopped = [each for each in orchestrators(service) if each.machine.id in shown and not each.live]
    return int(not delete_orchestrators(still_stopped))


def _everything(service: Service, options: argparse.Namespace) -> int:

    doomed = orchestrators(service)
    _refuse_live(doomed)
    has_vault = service.volume(layout.VOLUME, create=False) is not None
    if not doomed and not has_vault:
        print("nothing to clobber")
        return 0
    show(doomed)
    question = f"Delete {counted(len(doomed), 'orchestrator')} and the vault, with every run, pulled or not?"
    require_consent(question, options)
    # Someone may have launched a run while the question was open.
    _refuse_live(orchestrators(service))
    if not delete_orchestrators(doomed):
        return 1
    if has_vault:
        service.delete_volume(layout.VOLUME)
        print("deleted the vault")
    return 0


def _refuse_live(orchestrators: Iterable[Orchestrator]) -> None:
    if live := [each.run_id for each in orchestrators if each.live]:
        raise ConfigError(
            f"nothing was deleted, as these are still live: {', '.join(live)}\n"
            "Wait for them (lemans-remote status --watch), or stop their sandboxes in Daytona."
        )


def declare_snapshots(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nThe `current` one is what this harness, with this shape, launches from."
    )


def snapshots_command(options: argparse.Namespace) -> int:
    """List the orchestrators' snapshots, newest first."""
    from pytest_lemans.reports.layout import text_table
    from pytest_lemans.sandboxes.daytona.account import Service

    ours = [each for each in Service.connect().snapshots() if each.name.startswith(PREFIX)]
    if not ours:
        print("no snapshots. Build one with: lemans-remote provision")
        return 0
    current = snapshot_name(options)
    lines = [("snapshot", "state", "shape", "created", "last-used", "note")]
    for each in sorted(ours, key=lambda each: each.created_at, reverse=True):
        shape = f"{each.cpus:g}cpu/{each.memory:g}GiB/{each.disk:g}GiB"
        note = ": ".join(filter(None, ("current" if each.name == current else None, each.error_reason)))
        lines.append((each.name, each.state, shape, shown_time(each.created_at), shown_time(each.last_used_at), note))
    print(text_table(lines))
    return 0


def declare_deprovision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", metavar="SNAPSHOT", help="the snapshot (default: the current one)")
    add_force(parser)


def deprovision_command(options: argparse.Namespace) -> int:
    """Delete an orchestrators' snapshot. The vault stays."""
    from pytest_lemans.sandboxes.daytona.account import Service

    name = snapshot_name(options) if options.name is None else options.name
    if not name.startswith(PREFIX):
        raise ConfigError(f"{name!r} is not an orchestrators' snapshot. See: lemans-remote snapshots")
    service = Service.connect()
    if all(snapshot.name != name for snapshot in service.snapshots()):
        raise ConfigError(f"there is no snapshot {one_line(name)}. See: lemans-remote snapshots")
    require_consent(f"Delete the snapshot {name}?", options)
    service.delete_snapshot(name)
    print(f"deleted {one_line(name)}")
    return 0

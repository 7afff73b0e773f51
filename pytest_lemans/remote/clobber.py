"""Delete runs from the vault, stopped orchestrators, or everything."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import deleting, fleet, layout
from pytest_lemans.remote.vault import opened

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Service


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\n\nA run whose orchestrator is live is never touched, nor are local trials."
    parser.add_argument("run_ids", nargs="*", metavar="RUN_ID", help="delete these runs from the vault")
    parser.add_argument("--all", action="store_true", help="delete the vault and every orchestrator")
    parser.add_argument("--stopped", action="store_true", help="delete the stopped orchestrators; keep the vault")
    deleting.add_force(parser)


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.sandboxes.daytona.service import Service

    if bool(options.run_ids) + options.all + options.stopped != 1:
        raise ConfigError("clobber needs exactly one of: run ids, --all, --stopped")
    clobber = _everything if options.all else _stopped if options.stopped else _archives
    return clobber(Service.connect(), options)


def _archives(service: Service, options: argparse.Namespace) -> int:
    from pytest_lemans.text import counted

    _refuse_live(each for each in fleet.orchestrators(service) if each.run_id in options.run_ids)
    with opened(service, options) as vault:
        doomed = vault.named(options.run_ids)
        for each in doomed:
            print(each.id if each.pulled else f"{each.id}  (not pulled)")
        deleting.require_consent(f"Delete {counted(len(doomed), 'run')} from the vault?", options)
        for each in doomed:
            vault.delete(each)
            print(f"deleted {each.id}")
    return 0


def _stopped(service: Service, options: argparse.Namespace) -> int:
    from pytest_lemans.text import counted

    doomed = [each for each in fleet.orchestrators(service) if not each.live]
    if not doomed:
        print("nothing to clobber")
        return 0
    deleting.show(doomed)
    deleting.require_consent(f"Delete {counted(len(doomed), 'stopped orchestrator')}?", options)
    shown = {each.machine.id for each in doomed}
    still_stopped = [each for each in fleet.orchestrators(service) if each.machine.id in shown and not each.live]
    return int(not deleting.delete_orchestrators(still_stopped))


def _everything(service: Service, options: argparse.Namespace) -> int:
    from pytest_lemans.text import counted

    doomed = fleet.orchestrators(service)
    _refuse_live(doomed)
    has_vault = service.volume(layout.VOLUME, create=False) is not None
    if not doomed and not has_vault:
        print("nothing to clobber")
        return 0
    deleting.show(doomed)
    question = f"Delete {counted(len(doomed), 'orchestrator')} and the vault, with every run, pulled or not?"
    deleting.require_consent(question, options)
    # Someone may have launched a run while the question was open.
    _refuse_live(fleet.orchestrators(service))
    if not deleting.delete_orchestrators(doomed):
        return 1
    if has_vault:
        service.delete_volume(layout.VOLUME)
        print("deleted the vault")
    return 0


def _refuse_live(orchestrators: Iterable[fleet.Orchestrator]) -> None:
    if live := [each.run_id for each in orchestrators if each.live]:
        raise ConfigError(
            f"nothing was deleted, as these are still live: {', '.join(live)}\n"
            "Wait for them (lemans-remote status --watch), or stop their sandboxes in Daytona."
        )

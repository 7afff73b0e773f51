"""Delete orchestrators whose launch broke off before they received the bench."""

import argparse
from datetime import UTC, datetime

from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.remote import deleting, fleet, layout
from pytest_lemans.remote.vault import run_checked, warn

# It answers only where it is sure: a folder that cannot be listed is not an empty one.
_PROBE = (
    f"if [ ! -e {layout.BENCH} ]; then echo orphan; "
    f'else files=$(ls -A {layout.BENCH}) && if [ -z "$files" ]; then echo orphan; fi; fi'
)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-age", default="10m", metavar="DURATION", help="spare younger ones, which may still be launching (10m)"
    )
    deleting.add_force(parser)


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.bench.values import parse_duration
    from pytest_lemans.sandboxes.daytona.service import Service
    from pytest_lemans.text import counted

    try:
        min_age = parse_duration(options.min_age)
    except ValueError as error:
        raise ConfigError(f"--min-age: {error}") from error
    now = datetime.now(UTC)
    orphans = [
        each
        for each in fleet.orchestrators(Service.connect())
        if each.running and each.started_at and (now - each.started_at).total_seconds() >= min_age and _is_empty(each)
    ]
    if not orphans:
        print("no orphans")
        return 0
    deleting.show(orphans)
    deleting.require_consent(f"Delete {counted(len(orphans), 'orphan')}?", options)
    # A bench may have arrived while the question was open.
    return int(not deleting.delete_orchestrators(filter(_is_empty, orphans)))


def _is_empty(orchestrator: fleet.Orchestrator) -> bool:
    try:
        return run_checked(orchestrator.machine, _PROBE, "look for its bench").strip() == "orphan"
    except SandboxError as error:
        warn(f"keeping {orchestrator.run_id}: {error}")
        return False

"""List the orchestrators' snapshots, newest first."""

import argparse

from pytest_lemans.remote.fleet import shown_time
from pytest_lemans.remote.provisioning import PREFIX, snapshot_name


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\n\nThe `current` one is what this harness, with this shape, launches from."


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.layout import text_table
    from pytest_lemans.sandboxes.daytona.service import Service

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

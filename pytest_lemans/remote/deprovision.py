"""Delete an orchestrators' snapshot. The vault stays."""

import argparse

from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import deleting
from pytest_lemans.remote.provisioning import PREFIX, snapshot_name
from pytest_lemans.text import one_line


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", metavar="SNAPSHOT", help="Default: the current one.")
    deleting.add_force(parser)


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.sandboxes.daytona.service import Service

    name = snapshot_name(options) if options.name is None else options.name
    if not name.startswith(PREFIX):
        raise ConfigError(f"{name!r} is not an orchestrators' snapshot. See: lemans-remote snapshots")
    service = Service.connect()
    if all(snapshot.name != name for snapshot in service.snapshots()):
        raise ConfigError(f"there is no snapshot {one_line(name)}. See: lemans-remote snapshots")
    deleting.require_consent(f"Delete the snapshot {name}?", options)
    service.delete_snapshot(name)
    print(f"deleted {one_line(name)}")
    return 0

"""Build the orchestrators' snapshot. It is needed once for each version and shape."""

import argparse

from pytest_lemans.remote.provisioning import dockerfile, snapshot_name

_BUILD_TIMEOUT = 900


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="Delete the snapshot first, and build it anew.")


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.bench.task import Resources
    from pytest_lemans.remote.vault import warn
    from pytest_lemans.sandboxes.daytona.service import Service
    from pytest_lemans.sandboxes.daytona.snapshots import build_snapshot

    service, name = Service.connect(), snapshot_name(options)
    if options.force:
        service.delete_snapshot(name)
    shape = Resources(options.cpus, options.memory * 1024, options.disk * 1024)
    build_snapshot(service, name, dockerfile(), shape, timeout=_BUILD_TIMEOUT, progress=warn)
    print(f"snapshot {name} is ready")
    return 0

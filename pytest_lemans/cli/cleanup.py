"""Remove the sandboxes and temporary folders that a killed run left behind."""

import argparse
import sys

from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import one_line


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nIt takes only those that you started on this machine, from a process that has ended.\n"
        "A live run's sandboxes, other people's, images and stored results are never touched."
    )
    parser.add_argument("--backend", metavar="NAME", help="only this backend (default: all that can be reached)")
    parser.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.sandboxes.labels import TRIAL, is_abandoned
    from pytest_lemans.sandboxes.sweep import Swept, sweep
    from pytest_lemans.session.embedded import known_backends

    backends = known_backends(options.require)
    if options.backend and options.backend not in backends:
        raise ConfigError(f"unknown backend {options.backend!r}; give --backend one of: {', '.join(sorted(backends))}")
    failed = False
    for name in [options.backend] if options.backend else sorted(backends):
        try:
            backend = backends[name]()
            if options.dry_run:
                swept = Swept([leftover for leftover in backend.leftovers() if is_abandoned(leftover.labels)])
            else:
                swept = sweep(backend, is_abandoned)
        except LemansError as error:
            if options.backend:
                raise
            print(f"{name}: not checked: {one_line(str(error))}")
            continue
        for leftover in swept.removed:
            verb = "would remove" if options.dry_run else "removed"
            print(f"{name}: {verb} {one_line(leftover.name)}, of trial {one_line(leftover.labels.get(TRIAL, '?'))}")
        for failure in swept.failures:
            print(f"lemans: {name}: {one_line(failure, 500)}", file=sys.stderr)
        if not swept.removed and not swept.failures:
            print(f"{name}: nothing was left behind")
        failed |= bool(swept.failures)
    return int(_remove_folders(options.dry_run) or failed)


def _remove_folders(dry_run: bool) -> bool:
    """Those that belong to no sandbox that a backend knows. Returns whether any stays."""
    from pytest_lemans.results.temporary import abandoned_folders
    from pytest_lemans.sandboxes.local.leftovers import unlabelled_scratch
    from pytest_lemans.sandboxes.local.scratch import remove_tree

    failed = False
    for folder in (*abandoned_folders("run"), *abandoned_folders("gateway"), *unlabelled_scratch()):
        try:
            if not dry_run:
                remove_tree(folder)
        except OSError as error:
            if folder.exists():
                failed = True
                print(f"lemans: {one_line(f'{folder} could not be removed: {error}', 500)}", file=sys.stderr)
        else:
            print(f"{'would remove' if dry_run else 'removed'} {one_line(str(folder))}")
    return failed

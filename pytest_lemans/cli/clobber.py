"""Delete stored trials."""

import argparse
import sys

from pytest_lemans.cli.flags import add_runs_directory, runs_directory
from pytest_lemans.commandline import confirm
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

_EXAMPLES = """\
examples:
  lemans clobber --invalid                    list the invalid trials, and ask
  lemans clobber runs --task fix-cart --ttl 7d -f"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nWithout a filter, every readable trial matches. Filters combine.\n"
        "Only trial directories are deleted, and none that is still running. Links are not followed."
    )
    parser.epilog = _EXAMPLES
    add_runs_directory(parser)
    parser.add_argument("--task", action="append", default=[], metavar="NAME", help="only this task; repeatable")
    parser.add_argument(
        "--ttl", metavar="DURATION", help="only trials that finished longer ago than this, such as 12h or 7d, or never"
    )
    parser.add_argument("--invalid", action="store_true", help="only invalid trials, and those that cannot be read")
    parser.add_argument("-f", "--force", action="store_true", help="do not ask")


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.bench.values import parse_duration
    from pytest_lemans.results.deletion import Criteria, delete, find
    from pytest_lemans.text import counted

    try:
        ttl = None if options.ttl is None else parse_duration(options.ttl)
    except ValueError as error:
        raise ConfigError(f"--ttl: {error}") from error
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

"""The entry point of `lemans-viewer`."""

import argparse
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.commandline import execute
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import counted


def main(arguments: Sequence[str] | None = None) -> int:
    return execute("lemans-viewer", "Read a run in the browser.", _declare_program, arguments)


def _declare_program(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    declare(parser)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "For scripts, the server answers GET /api/runs (the JSON of `lemans report`), /api/runs/ID,\n"
        "/api/runs/ID/artifacts/PATH and /api/flags (the audit's findings). ?theme=dark sets the theme."
    )
    add = parser.add_argument
    add("--runs-dir", type=Path, default=Path("runs"), metavar="DIR", help="the results to show (default: ./runs)")
    add("--host", default="127.0.0.1", help="the address to listen on; there is no login (default: %(default)s)")
    add("--port", type=int, default=8089, help="the port to listen on, or 0 for any free one (default: %(default)s)")
    add(
        "--export",
        type=Path,
        metavar="DIR",
        help="write the pages as static files, in place of an earlier export; start no server",
    )
    add(
        "--all-versions", action="store_true", help="also show trials of older files or settings, apart from the newest"
    )
    add(
        "--scores-only",
        action="store_true",
        help="with --export: keep only names, grades, outcomes, times, tokens and cost",
    )


def run(options: argparse.Namespace) -> int:
    """Read a run in the browser, or export it as static pages."""
    if options.export:
        _export(options)
    elif options.scores_only:
        raise ConfigError("--scores-only applies to an export; add --export DIR")
    else:
        _serve(options)
    return 0


def _export(options: argparse.Namespace) -> None:
    from pytest_lemans.reports.rows import left_out_lines
    from pytest_lemans.reports.tables import unreadable_lines
    from pytest_lemans.viewer.server import export

    listing = export(
        options.runs_dir, options.export, scores_only=options.scores_only, all_versions=options.all_versions
    )
    sys.stderr.writelines(
        f"{line}\n" for line in [*unreadable_lines(listing.unreadable), *left_out_lines(listing.left_out)]
    )
    print(f"Exported {counted(len(listing.entries), 'trial')} to {options.export / 'index.html'}")


def _serve(options: argparse.Namespace) -> None:
    from pytest_lemans.viewer.server import ViewerServer

    with ViewerServer(options.runs_dir, options.host, options.port, all_versions=options.all_versions) as server:
        if not server.on_loopback:
            print("Anyone who can reach this address can read every trial: there is no password.", file=sys.stderr)
        # Reading starts while the browser is still being opened.
        threading.Thread(target=server.catalogue.current, daemon=True).start()
        print(f"Showing {options.runs_dir} at {server.url} (Ctrl-C stops it)", flush=True)
        server.serve_forever()

"""What the launcher, an orchestrator and the vault's readers agree on."""

import sys
from dataclasses import dataclass
from typing import Any

# The vault holds a folder for each run, named by its id:
#
# - manifest.json: the gem's keys; written at launch, and again when the run ends and when it is pulled.
# - trials/<trial>.tar.gz: one for each trial, as soon as it finishes; its paths are relative to the runs directory.
# - run.log and report.csv: when the run ends.
# - runs.tar.gz: when the run ends; the whole runs directory, below a top folder `runs`.
#
# The volume is an object store, so a file is written whole, and never renamed or appended to. A reader must expect a
# file that is still incomplete.

LABEL = "lemans-remote"
"""Is `1` on every orchestrator."""
RUN_ID_LABEL = f"{LABEL}/run-id"
STATUS_LABEL = f"{LABEL}/status"
STARTED_AT_LABEL = f"{LABEL}/started-at"
HELPER_LABEL = "lemans-remote-helper"

RUNNING, SUCCESS, FAILED = "running", "success", "failed"

VOLUME = "lemans-remote-runs"
VAULT = "/vault"
MANIFEST = "manifest.json"
TRIALS = "trials"
RUNS_ARCHIVE = "runs.tar.gz"

BENCH = "/task"
"""Empty or missing in an orchestrator that never received its bench."""
LOG = "/tmp/lemans-remote-run.log"
REQUIRES = "/tmp/lemans-remote-requires"


# What the launcher tells an orchestrator, and the files through which the orchestrator answers.

WORK = "/tmp/lemans-remote"
CODE = f"{WORK}/code"
RUNS = f"{WORK}/runs"
ORDER = f"{WORK}/order.json"
ARCHIVE = f"{WORK}/runs.tar.gz"
STARTED = f"{WORK}/started"
CANCEL = f"{WORK}/cancel"
"""The launcher makes it to end the run early."""
EXIT_CODE = f"{WORK}/exit-code"
"""Appears once the results are archived."""
ENDED = f"{WORK}/ended"
"""Appears when the orchestrator's process has gone, however it went."""

TIMED_OUT = 124
LEMANS = (sys.executable, "-P", "-c", "from pytest_lemans.cli.main import main; raise SystemExit(main())")


@dataclass(frozen=True)
class Order:
    manifest: dict[str, Any]
    directory: str
    commands: list[list[str]]
    """Arguments of `lemans`, run one after the other."""
    sources: list[str]
    """Trials in the runs directory that came with the launch, and so are no results."""
    stop_after: float | None
    """Seconds from the end of the run until the sandbox stops itself. None leaves it running."""

"""What the launcher tells an orchestrator, and the files through which the orchestrator answers."""

import sys
from dataclasses import dataclass
from typing import Any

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

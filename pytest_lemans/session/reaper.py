"""Removes a run's sandboxes when it is killed outright."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_lemans.errors import LemansError
from pytest_lemans.results.files import discard_folder
from pytest_lemans.sandboxes.leftovers import RUN, sweep
from pytest_lemans.session.plan import Plan

# Its input ends however we die. A shell waits for that at next to no cost.
_WAIT = 'read -r all_is_well || {{ sleep {}; exec "$@"; }}'
_SECONDS_FOR_WORKERS = 5
"""Those that outlive the controller cancel their own trials, and store that."""


@contextmanager
def reaper_for(plan: Plan, extensions: Sequence[Path], *, has_workers: bool) -> Iterator[None]:
    backends = sorted({cell.task.environment.backend for cell in plan.cells.values()})
    order = json.dumps([plan.run_id, backends, plan.scratch, plan.bench.directory, extensions], default=str)
    script = _WAIT.format(_SECONDS_FOR_WORKERS if has_workers else 0)
    command = ["/bin/sh", "-c", script, "lemans-reaper", sys.executable, "-P", "-m", __name__, order]
    nowhere = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True)
    try:
        yield
    finally:
        process.communicate(b"\n")


def _reap(run_id: str, names: list[str], scratch: str, bench: str, extensions: list[str]) -> None:
    from pytest_lemans.sandboxes import builtin_backends
    from pytest_lemans.session.embedded import known_parts

    backends = builtin_backends()
    if extensions or not backends.keys() >= set(names):
        backends = known_parts(list(map(Path, extensions)), Path(bench))[1]
    for name in backends.keys() & names:
        with suppress(LemansError):
            sweep(backends[name](), lambda labels: labels.get(RUN) == run_id)
    discard_folder(Path(scratch))


if __name__ == "__main__":
    _reap(*json.loads(sys.argv[1]))

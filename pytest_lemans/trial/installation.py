"""Installs a command agent's program once for a run, in a sandbox of its own, and shares the folder read-only.

Where that cannot be done, each trial installs for itself (`Workspace.install`).
"""

import posixpath
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.agents.command import CommandAgent
from pytest_lemans.agents.installed import HOST_PROGRAMS, upload_programs
from pytest_lemans.bench.digests import sha256
from pytest_lemans.results.files import locked, write_atomically
from pytest_lemans.sandboxes.changes import Changes
from pytest_lemans.sandboxes.common import CommandError, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox, SharedFolder, capabilities, fingerprint
from pytest_lemans.text import one_line
from pytest_lemans.trial.environment import Trial, deliver_agent_files, sandbox_spec
from pytest_lemans.trial.sealed import changes_of

# Each may take a gigabyte until the run ends, and a bench may have an image for each task.
_MOST_SHARED = 16
_BY_PRODUCT = re.compile(r"/(__pycache__|\.cache|[^/]*\.egg-info|build/(lib|bdist)[^/]*)/|^(/var)?/tmp/$")


@dataclass(frozen=True)
class Installation:
    shared: SharedFolder | None = None
    """What the agent's sandbox is to be shown."""
    script: str | None = None
    """What is still to be run there."""


def installation_for(trial: Trial) -> Installation:
    request, task = trial.request, trial.task
    if not issubclass(request.agent, CommandAgent) or (request.restart and not request.restart.needs_agent(task)):
        return Installation()
    agent, able = request.agent(task.agent, request.model), capabilities(request.backend)
    script, programs = agent.install_script, agent.host_programs() if able.runs_image else {}
    if not (script or programs) or not able.shares_folders or not trial.run.scratch:
        return Installation(script=script)

    spec = sandbox_spec(request, trial.record.result.trial)
    files = [(file.name, file.sha256) for file in task.agent.files]
    place = (task.environment.backend, fingerprint(request.backend, spec), task.environment.workdir)
    key = sha256(ascii([place, script, programs, files, spec.variables, task.environment.network]).encode())
    root = trial.run.scratch / "installed"
    root.mkdir(exist_ok=True)
    # It names the folder, or is empty where trials must install for themselves.
    note = root / f"{key}.note"
    with locked(root / f"{key}.lock", create=True):
        if not note.exists():
            # Always a new one: a worker that died may have left another half done.
            folder = root / secrets.token_hex(8)
            has_room = len(list(root.glob("*.note"))) < _MOST_SHARED
            write_atomically(note, folder.name if has_room and _fill(trial, folder, script, programs) else "")
        name = note.read_text()
    return Installation(SharedFolder(root / name)) if name else Installation(script=script)


def run_install(trial: Trial, sandbox: Sandbox, script: str) -> None:
    environment = trial.task.environment
    timeout, workdir = environment.build_timeout, environment.workdir
    run_checked(trial.acting(sandbox), "the agent's `install`", script, timeout=timeout, cwd=workdir)


def _fill(trial: Trial, folder: Path, script: str | None, programs: Mapping[str, Path]) -> bool:
    """Whether the folder holds all that the install brought."""
    name = trial.task.agent.name
    with trial.start_bare(SharedFolder(folder, writable=True)) as bare:
        if programs:
            upload_programs(bare.main, programs, HOST_PROGRAMS)
        if not script:
            return True
        trial.run.progress(f"installing the agent {name}")
        trial = trial.within(bare)
        deliver_agent_files(bare.main, trial)
        with changes_of(trial, bare) as before:
            try:
                run_install(trial, bare.main, script)
            except CommandError:
                # It may need what the task's setup brings. If not, it fails again there and says why.
                trial.run.progress(f"each trial installs {name} for itself, since that failed in the bare image")
                return False
            with changes_of(trial, bare) as after:
                outside = _first_change(before, after)
    if outside:
        trial.run.progress(f"each trial installs {name} for itself, since that changes {one_line(outside, 80)}")
    return not outside


def _first_change(before: Changes, after: Changes) -> str | None:
    parents = {posixpath.dirname(path) for path in after.entries}
    changed = [path for path in after.entries if path not in parents and not after.same_as(before, path)]
    changed += [*(before.entries.keys() - after.entries.keys()), *({*after.gone} - {*before.gone})]
    return next((path for path in changed if not _BY_PRODUCT.search(f"{path}/")), None)

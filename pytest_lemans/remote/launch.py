"""Starts an orchestrator for each assignment."""

import argparse
import io
import json
import shlex
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from pytest_lemans import __version__
from pytest_lemans.bench.task import Bench, Network, Overrides
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.remote import job, layout, payload, retries
from pytest_lemans.remote.assignment import Assignment, run_id
from pytest_lemans.remote.following import follow
from pytest_lemans.remote.launch_flags import extensions
from pytest_lemans.remote.provisioning import require_snapshot
from pytest_lemans.remote.variables import forwarded_variables
from pytest_lemans.remote.vault import run_checked, warn
from pytest_lemans.sandboxes.daytona.service import Machine, Service
from pytest_lemans.text import one_line, printable

_HOUR = 3600
_TIME_TO_FETCH = 1800
"""How long a followed orchestrator waits for its launcher, which may have gone, before it stops itself."""
_START = (
    f"cd {job.WORK} && PYTHONPATH={job.CODE} python3 -P -m pytest_lemans.remote.orchestrator >>{layout.LOG} 2>&1; "
    f"touch {job.ENDED}"
)
_AWAIT_START = (
    f"for _ in $(seq 900); do test -e {job.STARTED} && exit; test -e {job.ENDED} && break; sleep 0.1; done; "
    f"test -e {job.STARTED} || ! tail -c 2000 {layout.LOG}"
)


def launch_all(
    options: argparse.Namespace, bench: Bench, overrides: Overrides, assignments: Sequence[Assignment], at_once: int = 1
) -> int:
    with tempfile.TemporaryDirectory(prefix="lemans-remote-") as scratch:
        launcher = _Launcher(options, bench, overrides, assignments, Path(scratch))
        launcher.launch_all(at_once)
    if options.sync and launcher.launched:
        return follow(*launcher.launched[0], options)
    failures = launcher.failures
    if len(failures) < len(assignments):
        print("Watch with `lemans-remote status`, and fetch the trials with `lemans-remote pull-runs`.")
    if failures:
        heading = f"lemans-remote: {len(failures)} of {len(assignments)} launches failed:"
        print(printable("\n  ".join([heading, *failures])), file=sys.stderr)
    return int(bool(failures))


class _Launcher:
    def __init__(
        self,
        options: argparse.Namespace,
        bench: Bench,
        overrides: Overrides,
        assignments: Sequence[Assignment],
        scratch: Path,
    ) -> None:
        """Everything is packed first: a fault then launches nothing, and a later edit reaches no orchestrator."""
        self._options, self._bench, self._scratch = options, bench, scratch
        self.launched: list[tuple[Machine, str]] = []
        self.failures: list[str] = []
        self._waiting = deque(assignments)
        self._given_up = threading.Event()
        models = [model for assignment in assignments for model in assignment.models]
        self._variables = forwarded_variables(bench, models, [*options.env, *options.task_env])
        self._extensions = extensions(options)
        self._service = Service.connect()
        if not any(map(self._variables.get, ("DAYTONA_API_KEY", "DAYTONA_TOKEN", "DAYTONA_JWT_TOKEN"))):
            raise ConfigError("an orchestrator gets no .env file, and could start no sandbox: export DAYTONA_API_KEY")
        self._snapshot = require_snapshot(self._service, options)
        self._code = payload.pack_code(scratch / "code.tar.gz")
        required = {Path(remote).name: file for remote, file in self._extensions.items()}
        self._required = payload.pack_paths(scratch / "requires.tar.gz", required)
        runs = [options.runs_dir, *filter(None, [getattr(options, "retry_runs", None)])]
        self._benches: dict[tuple[str, ...], tuple[Path, Path]] = {}
        for assignment in assignments:
            if (names := _task_names(assignment)) not in self._benches:
                file = scratch / f"bench-{len(self._benches)}.tar.gz"
                self._benches[names] = file, payload.pack_bench(file, bench, assignment.tasks, runs, overrides)
        self._volume = self._service.volume(layout.VOLUME, create=True)

    def launch_all(self, at_once: int) -> None:
        """This thread takes turns too. When it is interrupted, the others discard what they have half launched."""
        with ThreadPoolExecutor(at_once) as pool:
            others = [pool.submit(self._take_turns) for _ in range(min(at_once, len(self._waiting)) - 1)]
            try:
                self._take_turns()
                for other in others:
                    other.result()
            finally:
                self._given_up.set()

    def _take_turns(self) -> None:
        pause = 0.0
        while assignment := self._next(pause):
            pause, now = self._options.launch_interval, datetime.now(UTC)
            name = run_id(self._bench, assignment, now)
            try:
                machine = self._launch(name, now, assignment)
            except SandboxError as error:
                self.failures.append(f"{name}: {error}")
                continue
            self.launched.append((machine, name))
            print(f"launched {name} in sandbox {one_line(machine.id)}\n", end="", flush=True)
            for trial in assignment.retried:
                retries.note_launch(self._options.retry_runs, trial, name)

    def _next(self, pause: float) -> Assignment | None:
        if self._waiting and not self._given_up.wait(pause):
            with suppress(IndexError):
                return self._waiting.popleft()
        return None

    def _require_wanted(self) -> None:
        if self._given_up.is_set():
            raise SandboxError("the launch was interrupted")

    def _report_wait(self, line: str) -> None:
        self._require_wanted()
        warn(line)

    def _launch(self, name: str, now: datetime, assignment: Assignment) -> Machine:
        started_at = f"{now:%Y-%m-%dT%H:%M:%SZ}"
        labels = {layout.RUN_ID_LABEL: name, layout.STATUS_LABEL: layout.RUNNING, layout.STARTED_AT_LABEL: started_at}
        assert self._volume is not None
        machine = self._service.create(
            self._snapshot,
            labels={layout.LABEL: "1", **labels},
            env=self._variables,
            network=Network(),
            ttl=self._options.timeout + _HOUR,
            auto_delete=60 if self._options.sync else 24 * 60,
            volumes={self._volume: layout.VAULT},
            progress=self._report_wait,
        )
        try:
            self._start(machine, self._order(name, started_at, machine, assignment), assignment)
        except BaseException:
            _discard(machine, name)
            raise
        return machine

    def _order(self, name: str, started_at: str, machine: Machine, assignment: Assignment) -> job.Order:
        options = self._options
        ours = ["--bench=.", f"--runs-dir={job.RUNS}", *(f"--require={remote}" for remote in self._extensions)]
        return job.Order(
            manifest={
                "run_id": name,
                "bench": self._bench.directory.name,
                "tasks": _task_names(assignment) if assignment.names_tasks else [],
                "models": assignment.models,
                "args": "; ".join(shlex.join(command) for command in assignment.commands),
                "lemans_version": __version__,
                "snapshot": self._snapshot,
                "sandbox_id": machine.id,
                "started_at": started_at,
                "timeout_sec": options.timeout,
                "status": layout.RUNNING,
            },
            directory=str(layout.BENCH / self._benches[_task_names(assignment)][1]),
            commands=[[command, *ours, *arguments] for command, *arguments in assignment.commands],
            sources=[str(source.relative_to(options.runs_dir)) for source in assignment.sources],
            stop_after=None if options.keep else _TIME_TO_FETCH if options.sync else 0,
        )

    def _start(self, machine: Machine, order: job.Order, assignment: Assignment) -> None:
        sources = dict(zip(order.sources, assignment.sources, strict=True))
        # The bench comes last, since an orchestrator without one counts as an orphan.
        archives = {job.CODE: self._code}
        if self._extensions:
            archives[layout.REQUIRES] = self._required
        if sources:
            archives[job.RUNS] = payload.pack_paths(self._scratch / f"{order.manifest['run_id']}.tar.gz", sources)
        archives[layout.BENCH] = self._benches[_task_names(assignment)][0]
        folder = f"{layout.VAULT}/{order.manifest['run_id']}"
        run_checked(machine, f"mkdir -p {job.WORK} {folder}", "make the run's folders")
        for target, archive in archives.items():
            remote = f"{job.WORK}/{archive.name}"
            machine.put(archive, remote)
            run_checked(machine, f"mkdir -p {target} && tar -xzmof {remote} -C {target}", f"unpack {archive.name}")
        for remote, content in {job.ORDER: asdict(order), f"{folder}/{layout.MANIFEST}": order.manifest}.items():
            machine.put(io.BytesIO(json.dumps(content, indent=2).encode()), remote)
        self._require_wanted()
        machine.start_detached(_START)
        run_checked(machine, _AWAIT_START, "start the orchestrator")


def _task_names(assignment: Assignment) -> tuple[str, ...]:
    return tuple(task.name for task in assignment.tasks)


def _discard(machine: Machine, name: str) -> None:
    """A manifest left behind would show a run that never ends."""
    try:
        machine.run_once(f"test -e {job.STARTED} || rm -rf {layout.VAULT}/{name}", 30)
    except SandboxError as error:
        warn(f"{name} may be left in the vault: {error}")
    finally:
        try:
            machine.delete()
        except SandboxError as error:
            warn(f"sandbox {machine.id} is left to expire: {error}")

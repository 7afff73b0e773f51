"""Runs inside an orchestrator's sandbox: the harness, with each trial sent to the vault as it finishes."""

import json
import os
import shutil
import signal
import subprocess
import tarfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pytest_lemans.commandline import INTERRUPTED
from pytest_lemans.errors import LemansError
from pytest_lemans.remote import layout
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import RESULT, Store, StoredTrial
from pytest_lemans.sandboxes.daytona.account import Service

_POLL = 1.0
_GRACE = 300
"""Seconds that an interrupted harness gets to store its trials and delete their sandboxes."""
_PAUSES = (1, 5, 30, 120)


class Orchestrator:
    def __init__(self, order: layout.Order) -> None:
        self._order = order
        self._runs = Path(layout.RUNS)
        self._vault = Path(layout.VAULT, order.manifest["run_id"])
        self._deadline = time.monotonic() + order.manifest["timeout_sec"]
        self._sent: dict[Path, int] = {}

    def run(self) -> None:
        code = 1
        try:
            code = self._run_commands()
        finally:
            if not _persist("archive the results", lambda: self._archive(code)):
                code = code or 1
            _persist("update the status", lambda: self._label(code))
            write_atomically(Path(layout.EXIT_CODE), str(code))
            if self._order.stop_after is not None:
                time.sleep(self._order.stop_after)
                _persist("stop the sandbox", self._stop)

    def _run_commands(self) -> int:
        worst = 0
        for arguments in self._order.commands:
            code = self._run_harness(arguments)
            if code in (layout.TIMED_OUT, INTERRUPTED):
                return code
            worst = max(worst, code)
        return worst

    def _run_harness(self, arguments: list[str]) -> int:
        process = subprocess.Popen(
            [*layout.LEMANS, *arguments],
            cwd=self._order.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        logging = threading.Thread(target=_log, args=(process.stdout,), daemon=True)
        logging.start()
        cut_short = None
        while not cut_short and not _ends_within(process, _POLL):
            try:
                self._send_finished_trials()
            except OSError as error:
                _say(f"a trial did not reach the vault, and will be sent again: {error}")
            if time.monotonic() > self._deadline:
                cut_short = layout.TIMED_OUT
            elif os.path.exists(layout.CANCEL):
                cut_short = INTERRUPTED
        if cut_short:
            _say("the run timed out" if cut_short == layout.TIMED_OUT else "the run was cancelled")
            _interrupt(process)
        logging.join(timeout=5)
        return cut_short or (process.returncode if process.returncode >= 0 else 128 - process.returncode)

    def _send_finished_trials(self) -> None:
        for found in Store(self._runs).scan():
            if not isinstance(found, StoredTrial) or found.result.outcome.name == "pending":
                continue
            path = found.directory.path
            name, written = str(path.relative_to(self._runs)), (path / RESULT).stat().st_mtime_ns
            if name not in self._order.sources and self._sent.get(path) != written:
                (self._vault / layout.TRIALS).mkdir(parents=True, exist_ok=True)
                packed = _pack(path, name, Path(layout.WORK, "trial.tar.gz"))
                shutil.copyfile(packed, self._vault / layout.TRIALS / f"{path.name}.tar.gz")
                self._sent[path] = written

    def _archive(self, code: int) -> None:
        for source in self._order.sources:
            shutil.rmtree(self._runs / source, ignore_errors=True)
        packed = _pack(self._runs, "runs", Path(layout.ARCHIVE))
        self._send_finished_trials()
        shutil.copyfile(packed, self._vault / layout.RUNS_ARCHIVE)
        report = subprocess.run([*layout.LEMANS, "report", layout.RUNS, "--format", "csv"], capture_output=True)
        (self._vault / "report.csv").write_bytes(report.stdout)
        shutil.copyfile(layout.LOG, self._vault / "run.log")
        # Last, since it tells a reader that the rest is whole.
        ending = {"status": _status(code), "exit_code": code, "finished_at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        (self._vault / layout.MANIFEST).write_text(json.dumps(self._order.manifest | ending, indent=2))

    def _label(self, code: int) -> None:
        for machine in Service.connect().find({layout.RUN_ID_LABEL: self._vault.name}):
            machine.set_labels({layout.STATUS_LABEL: _status(code)})

    def _stop(self) -> None:
        for machine in Service.connect().find({layout.RUN_ID_LABEL: self._vault.name}):
            machine.stop()


def _status(code: int) -> str:
    return layout.FAILED if code else layout.SUCCESS


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    if not _ends_within(process, _GRACE):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _pack(folder: Path, name: str, file: Path) -> Path:
    with tarfile.open(file, "w:gz", compresslevel=6) as archive:
        # Hidden folders beside the trials hold this machine's proofs and locks.
        archive.add(folder, name, filter=lambda entry: None if entry.name.startswith("runs/.") else entry)
    return file


def _persist(aim: str, action: Callable[[], None]) -> bool:
    for pause in (*_PAUSES, 0):
        try:
            action()
        except (OSError, LemansError) as error:
            _say(f"could not {aim}: {error}")
            time.sleep(pause)
        else:
            return True
    return False


def _say(message: str) -> None:
    _log([f"lemans-remote: {message}\n".encode(errors="replace")])


def _log(lines: Iterable[bytes]) -> None:
    redactor = Redactor.from_environment()
    with open(layout.LOG, "ab", buffering=0) as log:
        for line in lines:
            log.write(redactor.bytes(line))


if __name__ == "__main__":
    # A process started in the background ignores SIGINT, and the harness would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    orchestrator = Orchestrator(layout.Order(**json.loads(Path(layout.ORDER).read_text())))
    Path(layout.RUNS).mkdir(exist_ok=True)
    Path(layout.STARTED).touch(exist_ok=False)
    orchestrator.run()

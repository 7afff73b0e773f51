"""The `submission` fixture and `lemans-run`: the agent's code, at arm's length."""

from __future__ import annotations

import argparse
import contextlib
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from .confinement import Outcome, Unavailable, confine, exchange
from .worker import NotPlain, decode, encode

_INHERITED = (
    *("LANG", "LC_ALL", "TZ", "WORKDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "NODE_PATH", "JAVA_HOME"),
    *("GEM_HOME", "GEM_PATH", "GOROOT", "RUSTUP_HOME", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "no_proxy"),
)
_WORKER = (
    "import sys; sys.path.append(sys.argv[1]); from lemans_worker.worker import main; sys.path.pop(); "
    "main(*map(int, sys.argv[2:]))"
)
_SHOWN_OUTPUT = 10_000


class SubmissionError(Exception):
    """The agent's code raised an exception, or gave no plain value."""

    def __init__(self, type: str, message: str) -> None:
        super().__init__(f"{type}: {message}")
        self.type, self.message = type, message


class Submission:
    Error = SubmissionError

    def __init__(self, search_path: str, on_fault: Callable[[str], None]) -> None:
        self.timeout: float | None = None
        self._on_fault = on_fault
        # Ending a call ends every process of the confined user.
        self._turn = threading.Lock()
        self._workdir = os.path.realpath(os.environ["WORKDIR"])
        self._environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._environment["PATH"] = search_path
        with self._blaming_the_harness():
            self._shown = Path(tempfile.mkdtemp(prefix="submission-")).resolve()
            self._shared = self._shown / "shared"
            self._shared.mkdir()
            _install_worker(self._shown / "lemans_worker")
            hidden = [os.path.realpath(os.environ[name]) for name in ("TESTS", "LOGS")]
            self._confinement = confine(self._workdir, hidden, str(self._shown), search_path)
        self._exchange("probe", ())

    def call(self, target: str, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        module, _, name = target.partition(":")
        if not module or not name:
            raise ValueError(f"submission.call needs a target such as 'package.module:function', not {target!r}")
        return self._ask(target, "call", (str(self._shared), module, name, args, kwargs))

    def run(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        input: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[str]:
        __tracebackhide__ = True
        words = ["bash", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
        if not words:
            raise ValueError("submission.run needs a command")
        feed = input.encode() if isinstance(input, str) else input or b""
        timeout = self.timeout if timeout is None else timeout
        outcome = self._exchange("run", (words,), feed, env, timeout)
        if outcome.status is None:
            raise subprocess.TimeoutExpired(command, timeout or 0, outcome.stdout, outcome.stderr)
        if outcome.reply:
            _result(outcome)
        return subprocess.CompletedProcess(command, outcome.status, outcome.stdout, outcome.stderr)

    def read(self, path: str | os.PathLike[str]) -> str:
        __tracebackhide__ = True
        return self.read_bytes(path).decode(errors="replace")

    def read_bytes(self, path: str | os.PathLike[str]) -> bytes:
        __tracebackhide__ = True
        return bytes(self._ask(os.fspath(path), "read", (os.fspath(path),)))

    def share(self, path: str | os.PathLike[str]) -> Path:
        """A read-only copy of one of the grader's files or folders, for the agent's code."""
        source = Path(os.path.abspath(path))
        copy = self._shared / source.name
        if copy.is_dir() and not copy.is_symlink():
            shutil.rmtree(copy)
        copy.unlink(missing_ok=True)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy(source, copy, follow_symlinks=False)
        _make_readable(copy)
        return copy

    def _close(self) -> None:
        self._confinement.close()
        shutil.rmtree(self._shown, ignore_errors=True)

    def _ask(self, subject: str, action: str, details: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        outcome = self._exchange(action, details, timeout=self.timeout)
        sys.stdout.write(outcome.stdout[-_SHOWN_OUTPUT:])
        sys.stderr.write(outcome.stderr[-_SHOWN_OUTPUT:])
        if outcome.status is None:
            raise subprocess.TimeoutExpired(subject, self.timeout or 0, outcome.stdout, outcome.stderr)
        return _result(outcome)

    def _exchange(
        self,
        action: str,
        details: tuple[Any, ...],
        feed: bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Outcome:
        worker = [sys.executable, "-I", "-B", "-c", _WORKER, str(self._shown)]
        if action != "call":
            worker.insert(1, "-S")
        with self._turn, self._confinement.temporary_folder() as folder:
            given = {name: os.fspath(value) for name, value in (env or {}).items()}
            environment = {**self._environment, "HOME": folder, "TMPDIR": folder, **given}
            request = encode((action, self._workdir, environment, details))
            with self._blaming_the_harness():
                return exchange(self._confinement, worker, request, feed, timeout)

    @contextlib.contextmanager
    def _blaming_the_harness(self) -> Iterator[None]:
        try:
            yield
        except (Unavailable, OSError, ImportError, subprocess.SubprocessError) as error:
            self._on_fault(f"the submission fixture cannot confine the agent's code: {error}")
            raise


def _result(outcome: Outcome) -> Any:
    __tracebackhide__ = True
    try:
        answer = decode(outcome.reply)
    except NotPlain:
        answer = None
    if isinstance(answer, tuple) and len(answer) == 2:
        returned, value = answer
        if returned is True:
            return value
        if isinstance(value, tuple) and [type(part) for part in value] == [str, str]:
            raise SubmissionError(*value)
    raise SubmissionError("NoResult", f"the process ended with status {outcome.status} and gave no result")


def _install_worker(package: Path) -> None:
    """The originals lie among the tests, out of the worker's sight."""
    package.mkdir()
    for name in ("__init__.py", "worker.py"):
        py_compile.compile(str(shutil.copy(Path(__file__).with_name(name), package)))
    _make_readable(package.parent)


def _make_readable(top: Path) -> None:
    for path in (top, *(() if top.is_symlink() else top.rglob("*"))):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)


# `lemans-run`: one confined command, with its input, output and exit status passed on.

TIMED_OUT, UNCONFINED, NOT_STARTED = 124, 125, 127


def main(arguments: list[str], search_path: str) -> int:
    parser = argparse.ArgumentParser(prog="lemans-run")
    parser.add_argument("--timeout", type=float, metavar="SECONDS")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    feed = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    submission = Submission(search_path, _give_up)
    try:
        done = submission.run([options.program, *options.arguments], input=feed, timeout=options.timeout)
    except subprocess.TimeoutExpired as late:
        return _pass_on(TIMED_OUT, str(late.output), str(late.stderr))
    except SubmissionError as error:
        return _pass_on(NOT_STARTED, "", f"lemans-run: {error}\n")
    finally:
        submission._close()
    return _pass_on(done.returncode, done.stdout, done.stderr)


def _pass_on(status: int, output: str, errors: str) -> int:
    sys.stdout.buffer.write(output.encode())
    sys.stderr.buffer.write(errors.encode())
    return status


def _give_up(message: str) -> None:
    sys.exit(_pass_on(UNCONFINED, "", f"lemans-run: {message}\n"))

"""Runs a worker apart from the grader: as another user where the grader is root, else in bubblewrap."""

from __future__ import annotations

import contextlib
import os
import pwd
import selectors
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, Iterator, NamedTuple

from .guards import SET_NO_NEW_PRIVILEGES, children, lineage, prctl, statuses, within
from .worker import MAX_BYTES

_SPARE_IDS = range(60_000, 65_000, 2)


class Unavailable(Exception):
    """No process can be confined, which is no fault of the agent's."""


class Bubblewrap:
    def __init__(self, workdir: str, hidden: list[str], shown: str) -> None:
        bwrap = shutil.which("bwrap")
        if not bwrap:
            raise Unavailable("the grader is not root and finds no bwrap. Run the image as root.")
        temporary = {os.path.realpath(path) for path in ("/tmp", "/var/tmp", tempfile.gettempdir())}
        mounts = {path: ["--tmpfs", path] for path in (*temporary, *hidden) if os.path.isdir(path)}
        # The confined code runs on this Python, which may itself lie in a temporary folder.
        for python in {os.path.realpath(path) for path in (sys.prefix, sys.base_prefix)} - temporary:
            covered = any(within(python, folder) for folder in temporary)
            if covered and not any(within(python, folder) for folder in (workdir, *hidden)):
                mounts[python] = ["--ro-bind", python, python]
        mounts.update({workdir: ["--bind", workdir, workdir], shown: ["--ro-bind", shown, shown]})
        self._command = [
            *(bwrap, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--cap-drop", "ALL"),
            *("--die-with-parent", "--new-session", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"),
            *(argument for path in sorted(mounts) for argument in mounts[path]),
            *(argument for path in hidden if path in mounts for argument in ("--remount-ro", path)),
        ]

    @contextlib.contextmanager
    def temporary_folder(self) -> Iterator[str]:
        yield "/tmp"

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen([*self._command, "--", *command], **options)

    def end(self, process: subprocess.Popen[bytes]) -> None:
        # bwrap outlives its child, and the kernel empties the namespace before it lets that child go.
        while process.poll() is None:
            for pid in children(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)

    def close(self) -> None:
        pass


class OtherUser:
    def __init__(self, workdir: str, hidden: list[str], shown: str, search_path: str) -> None:
        self._workdir, self._hidden, self._shown = workdir, hidden, shown
        taken = {user.pw_uid for user in pwd.getpwall()}
        taken.update(int(uid) for _, status in statuses() for uid in status[b"Uid"])
        self._uid = next(uid for uid in _SPARE_IDS if not taken & {uid, uid + 1})
        # Every child inherits this. Root loses nothing by it.
        prctl(SET_NO_NEW_PRIVILEGES, 1)

        self._modes: dict[str, int] = {}
        # A Python or a toolchain may lie under a closed /root. The way to it is opened, but not for listing.
        needed = [workdir, shown, os.path.dirname(os.path.realpath(sys.executable)), *sys.path]
        needed += [path for path in search_path.split(os.pathsep) if not within(path, workdir)]
        for folder in {folder for path in needed for folder in lineage(path) if os.path.isdir(folder)}:
            mode = stat.S_IMODE(os.stat(folder).st_mode)
            if not mode & stat.S_IXOTH and not any(within(folder, closed) for closed in (workdir, *hidden)):
                self._set_mode(folder, mode | stat.S_IXOTH)
        for folder in filter(os.path.isdir, hidden):
            self._set_mode(folder, 0o700)

        self._owners = {path: (found.st_uid, found.st_gid) for path, found in self._entries()}
        for path, (owner, _) in self._owners.items():
            # A service may keep files there under a user of its own.
            if owner in (0, self._owners[workdir][0]):
                os.lchown(path, self._uid, self._uid)

    @contextlib.contextmanager
    def temporary_folder(self) -> Iterator[str]:
        folder = tempfile.mkdtemp(dir=self._shown)
        try:
            os.chown(folder, self._uid, self._uid)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        # Only their owner can open the streams again, as /dev/stdout.
        for stream in ("stdin", "stdout", "stderr"):
            os.fchown(options[stream], self._uid, self._uid)
        return subprocess.Popen(command, preexec_fn=self._become_user, **options)  # noqa: PLW1509

    def end(self, process: subprocess.Popen[bytes]) -> None:
        killer = os.fork()
        if killer == 0:
            status = 1
            try:
                # With these ids it can signal all of that user's processes and no others, and none can signal it.
                os.setresuid(self._uid + 1, self._uid, self._uid + 1)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(-1, signal.SIGKILL)
                status = 0
            finally:
                os._exit(status)
        if os.waitpid(killer, 0)[1]:
            raise Unavailable("the confined processes could not be ended")
        process.wait()
        while any(self._is_running(status) for _, status in statuses()):
            time.sleep(0.001)

    def close(self) -> None:
        """A later step may go on in this sandbox."""
        for path, found in self._entries():
            if found.st_uid == self._uid:
                os.lchown(path, *self._owners.get(path, self._owners[self._workdir]))
        for folder, mode in self._modes.items():
            if not within(folder, self._workdir):
                os.chmod(folder, mode)

    def _become_user(self) -> None:
        os.setgroups([])
        os.setresgid(self._uid, self._uid, self._uid)
        os.setresuid(self._uid, self._uid, self._uid)

    def _is_running(self, status: dict[bytes, list[bytes]]) -> bool:
        ended = status[b"State"][0] in (b"Z", b"X") and int(status[b"Threads"][0]) <= 1
        return int(status[b"Uid"][0]) == self._uid and not ended

    def _set_mode(self, folder: str, mode: int) -> None:
        self._modes.setdefault(folder, stat.S_IMODE(os.stat(folder).st_mode))
        os.chmod(folder, mode)

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        """All of the workdir, following no link."""
        pending = [self._workdir]
        while pending:
            path = pending.pop()
            # A path may be too long to name.
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                if path not in self._hidden:
                    yield path, found
                    if stat.S_ISDIR(found.st_mode):
                        pending += [os.path.join(path, name) for name in os.listdir(path)]


def confine(workdir: str, hidden: list[str], shown: str, search_path: str) -> Bubblewrap | OtherUser:
    """Processes may write `workdir`, read `shown`, and do neither in `hidden`."""
    if within(shown, workdir) or any(within(workdir, folder) for folder in hidden):
        raise Unavailable(f"the workdir {workdir} overlaps the grader's own folders. Set another environment.workdir.")
    if os.geteuid() == 0:
        return OtherUser(workdir, hidden, shown, search_path)
    return Bubblewrap(workdir, hidden, shown)


# Sends one request to a confined worker, and gathers what comes back, within limits.

_CHUNK = 65536


class Outcome(NamedTuple):
    status: int | None
    """None after a timeout."""
    stdout: str
    stderr: str
    reply: bytes


def exchange(
    confinement: Bubblewrap | OtherUser, worker: list[str], request: bytes, feed: bytes, timeout: float | None
) -> Outcome:
    with contextlib.ExitStack() as stack:

        def holding(content: bytes) -> int:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(content)
            file.seek(0)
            return file.fileno()

        def pipe() -> tuple[IO[bytes], IO[bytes]]:
            reading, writing = os.pipe()
            os.set_blocking(reading, False)
            return stack.enter_context(open(reading, "rb", 0)), stack.enter_context(open(writing, "wb", 0))

        pipes = [pipe() for _ in range(4)]
        stdout, stderr, ready, reply = (writing.fileno() for _, writing in pipes)
        passed = (holding(request), ready, reply)
        process = confinement.start(
            [*worker, *map(str, passed)],
            stdin=holding(feed),
            stdout=stdout,
            stderr=stderr,
            pass_fds=passed,
            cwd="/",
            env={name: os.environ[name] for name in ("LANG", "LC_ALL", "LD_LIBRARY_PATH") if name in os.environ},
            start_new_session=True,
        )
        received = {reading.fileno(): bytearray() for reading, _ in pipes}
        try:
            for _, writing in pipes:
                writing.close()
            status = _gather(process, received, timeout)
        finally:
            confinement.end(process)
        for descriptor, data in received.items():
            with contextlib.suppress(BlockingIOError):
                while len(data) < MAX_BYTES and _receive(descriptor, data):
                    pass

    output, errors, started, answer = map(bytes, received.values())
    outcome = Outcome(status, output.decode(errors="replace"), errors.decode(errors="replace"), answer)
    if status is not None and not started:
        raise Unavailable(f"a confined process did not start: {outcome.stderr.strip()[-1000:]}")
    return outcome


def _gather(process: subprocess.Popen[bytes], received: dict[int, bytearray], timeout: float | None) -> int | None:
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        for descriptor in received:
            selector.register(descriptor, selectors.EVENT_READ)
        # A process left in the background holds the pipes open, so their end is not waited for.
        while process.poll() is None and time.monotonic() < deadline:
            for key, _ in selector.select(0.02 if selector.get_map() else 0.001):
                with contextlib.suppress(BlockingIOError):
                    if not _receive(key.fd, received[key.fd]):
                        selector.unregister(key.fd)
    return process.returncode


def _receive(descriptor: int, data: bytearray) -> bool:
    chunk = os.read(descriptor, _CHUNK)
    data += chunk[: MAX_BYTES - len(data)]
    return bool(chunk)

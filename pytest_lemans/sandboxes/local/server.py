"""The command server: PID 1 of a local sandbox, run there as a script.

As PID 1 it cannot be stopped or killed from inside, and the kernel ends every other process when it exits. It exits
when the harness's end of the control socket closes, however the harness died.

A request is one message with five descriptors:

- a channel, on which the harness may send KILL and the server answers once, with an exit code or KILLED;
- both ends of the output pipe, which the harness reads itself until it closes the channel;
- the command's standard input;
- a file that holds the marshalled environment and directory, whose length the message gives, and then the command.

The message LISTEN carries only a channel, on which the server hands over a socket that listens on its loopback.
The message USAGE carries only a channel too, on which the server tells the clock ticks that its processes have used.
A message without descriptors holds the marshalled limits, or CORES and the marshalled cores. The server sends
OUT_OF_MEMORY for each kill that the limits cause.

Every sandbox pays for this file's imports, hence the bare `_ctypes`, `_signal`, `_socket` and `posix`.
"""

import _ctypes
import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import resource
import select
import sys
import time

READY = b"ready"
KILL = b"kill"
KILLED = b"killed"
LISTEN = b"listen"
USAGE = b"usage"
CORES = b"cores"
OUT_OF_MEMORY = b"memory"

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_ANY_KIND_OF_CHILD = 0x40000000
_DESCRIPTORS = 5
_OPEN_FILES = 65536
_PASSES_BEFORE_FREEZING = 5
_KILL_PATIENCE = 10.0
_FASTEST_GROWTH = 8 * 2**20
"""Kilobytes a second. Memory is looked at again before such growth could have passed the limit."""
_SHORTEST_PAUSE = 0.005
_VFORK_PATIENCE = 1.0

# An argument holds at most 128 KiB, and `pkill -f` would find the command's own text there.
_READ_AND_RUN = """IFS= read -rd '' BASH_EXECUTION_STRING <&3; exec 3<&-; eval -- "$BASH_EXECUTION_STRING\""""


class _Word(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "L"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO


class Command:
    def __init__(self, pid: int, channel: int, output: int) -> None:
        self.pid = pid
        self.channel = channel
        self.output = output
        self.killed = False


class MemoryWatch:
    """Kills the largest process while the sandbox holds too much, as the kernel does in a container.

    A control group takes privileges, and a limit on address space breaks programs that only reserve it.
    """

    def __init__(self, kilobytes: int) -> None:
        self._limit = kilobytes
        self._due: float | None = None
        """None while the server is alone, since only it can then start a process."""
        self._killed: set[int] = set()
        self._first_seen: dict[int, float] = {}

    def pause(self) -> float | None:
        """Milliseconds until the next look."""
        return None if self._due is None else 1000 * max(self._due - time.monotonic(), 0)

    def wake(self) -> None:
        if self._limit and self._due is None:
            self._due = time.monotonic() + _time_to_fill(self._limit)

    def rest(self) -> None:
        self._due = None

    def enforce(self) -> int:
        """Look if it is time, and return how many processes were killed."""
        now, began = time.monotonic(), time.process_time()
        if self._due is None or now < self._due:
            return 0
        held = self._held(now)
        if sum(held.values()) > self._limit:
            # Slower, but a page that forked processes share counts once.
            held = {pid: _share_of(pid, whole) for pid, whole in held.items()}
        kills = 0
        while (room := self._limit - sum(held.values())) < 0:
            largest = max(held, key=held.__getitem__)
            _send(largest, _signal.SIGKILL)
            self._killed.add(largest)
            del held[largest]
            kills += 1
        # Looking never takes more than a tenth of a core.
        self._due = now + max(_time_to_fill(room), 10 * (time.process_time() - began))
        return kills

    def _held(self, now: float) -> dict[int, int]:
        """Each process's kilobytes. Mapped files do not count, since the kernel can drop their pages."""
        pids = {int(name) for name in posix.listdir("/proc") if name.isdigit()} - {1}
        self._killed &= pids
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in pids}
        figures = {pid: _figures(f"/proc/{pid}/status") for pid in pids - self._killed}
        held = {}
        for pid, own in figures.items():
            # Between vfork and exec, a child shows all of its parent's memory as its own.
            is_twin = own.get(b"VmSize") == figures.get(own.get(b"PPid", 0), {}).get(b"VmSize")
            if not (is_twin and now - self._first_seen[pid] < _VFORK_PATIENCE):
                held[pid] = sum(own.get(key, 0) for key in (b"RssAnon", b"RssShmem", b"VmSwap"))
        return held


def _time_to_fill(kilobytes: int) -> float:
    return max(min(kilobytes / _FASTEST_GROWTH, 1), _SHORTEST_PAUSE)


def _share_of(pid: int, whole: int) -> int:
    figures = _figures(f"/proc/{pid}/smaps_rollup")
    if b"Pss" not in figures:
        # It has just ended, or lets nobody look.
        return whole if b"VmSize" in _figures(f"/proc/{pid}/status") else 0
    return figures[b"Pss"] - figures.get(b"Pss_File", 0) + figures.get(b"SwapPss", 0)


def _figures(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            lines = [line.split() for line in file.read().split(b"\n")]
    except OSError:
        return {}
    return {words[0][:-1]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


class Server:
    def __init__(self, control: int, bash: str) -> None:
        self._control = _socket.socket(fileno=control)
        self._bash = bash
        self._libc_prctl = _Function(_ctypes.dlsym(_ctypes.dlopen(""), "prctl"))
        self._poll = select.poll()
        self._by_channel: dict[int, Command] = {}
        self._running: dict[int, Command] = {}
        self._cores: list[int] = []
        self._processes = 0
        self._memory = MemoryWatch(0)

    def serve(self) -> None:
        # Commands share this uid. Being undumpable keeps them out of the server's memory and descriptors.
        self._prctl(_PR_SET_DUMPABLE, 0)
        posix.umask(0o022)
        # The harness's own limit grows with the trials in flight, and a grade must not.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES), most))
        control = self._control.fileno()
        posix.set_inheritable(control, False)
        child_exits = _take_over_signals()
        self._poll.register(control, select.POLLIN)
        self._poll.register(child_exits, select.POLLIN)
        self._control.send(READY)
        while True:
            self._watch_memory()
            for descriptor, _ in self._poll.poll(self._memory.pause()):
                if descriptor == control:
                    self._accept()
                elif descriptor == child_exits:
                    posix.read(child_exits, 4096)
                    self._reap()
                elif descriptor in self._by_channel:
                    self._obey(self._by_channel[descriptor])
                elif _read(descriptor) == b"":
                    self._close(descriptor)

    def _watch_memory(self) -> None:
        for _ in range(self._memory.enforce()):
            try:
                self._control.send(OUT_OF_MEMORY, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
            except OSError:
                return

    def _accept(self) -> None:
        message, ancillary, _, _ = self._control.recvmsg(
            16384, _socket.CMSG_SPACE(4 * _DESCRIPTORS), _socket.MSG_CMSG_CLOEXEC
        )
        if not message:
            posix._exit(0)
        if message.startswith(CORES):
            earlier, self._cores = self._cores, marshal.loads(message.removeprefix(CORES))
            _move_threads(set(earlier), self._cores)
            return
        if not ancillary:
            kilobytes, self._processes = marshal.loads(message)
            self._memory = MemoryWatch(kilobytes)
            return
        descriptors = memoryview(ancillary[0][2]).cast("i")
        if message == LISTEN:
            _hand_over_listener(_socket.socket(fileno=descriptors[0]))
            return
        if message == USAGE:
            _tell_usage(descriptors[0])
            return
        channel, output, stdout, stdin, request = descriptors
        self._memory.wake()
        pid = posix.fork()
        if pid == 0:
            self._become_bash(stdin, stdout, request, int(message))
        for descriptor in (stdin, stdout, request):
            posix.close(descriptor)
        self._running[pid] = self._by_channel[channel] = Command(pid, channel, output)
        self._poll.register(channel, select.POLLIN)

    def _become_bash(self, stdin: int, stdout: int, request: int, header_size: int) -> None:
        try:
            for target, source in enumerate((stdin, stdout, stdout, request)):
                posix.dup2(source, target)
            posix.setsid()
            # Bash inherits this, so whatever the command orphans stays below it, where a timeout finds it.
            self._prctl(_PR_SET_CHILD_SUBREAPER, 1)
            if self._cores:
                posix.sched_setaffinity(0, self._cores)
            # The server keeps its own limit, and so can still start the command that clears up.
            if self._processes and not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[0] < self._processes:
                resource.setrlimit(resource.RLIMIT_NPROC, (self._processes, self._processes))
            environment, directory, required, is_workdir = marshal.loads(posix.read(request, header_size))
            if is_workdir and not posix.access(directory, posix.X_OK):
                # Otherwise a command that locks it would fail every later one, the one that unlocks it included.
                posix.chmod(directory, posix.stat(directory).st_mode | 0o700)
            if required or posix.access(directory, posix.X_OK):
                posix.chdir(directory)
            posix.execve(self._bash, ["bash", "-c", _READ_AND_RUN], environment)
        except (OSError, ValueError) as error:
            posix.write(2, f"cannot start the command: {error}\n".encode(errors="replace"))
        finally:
            posix._exit(126)

    def _obey(self, command: Command) -> None:
        """Both KILL and a closed channel end the command."""
        closed = not _read(command.channel)
        self._reap()
        if self._running.get(command.pid) is command and not command.killed:
            command.killed = True
            _kill_tree(command.pid)
        if closed:
            if self._running.get(command.pid) is command:
                del self._running[command.pid]
            del self._by_channel[command.channel]
            self._close(command.channel)
            # Background processes may write on, and must neither block nor get SIGPIPE.
            self._poll.register(command.output, select.POLLIN)

    def _reap(self) -> None:
        ended = []
        try:
            while (child := posix.waitpid(-1, posix.WNOHANG | _ANY_KIND_OF_CHILD))[0]:
                if command := self._running.pop(child[0], None):
                    ended.append((command, posix.waitstatus_to_exitcode(child[1])))
        except ChildProcessError:
            self._memory.rest()
        for command, code in ended:
            try:
                posix.write(command.channel, KILLED if command.killed else b"%d" % (code if code >= 0 else 128 - code))
            except OSError:
                continue

    def _close(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        posix.close(descriptor)

    def _prctl(self, option: int, value: int) -> None:
        if self._libc_prctl(option, *map(_Word, (value, 0, 0, 0))):
            raise OSError(_ctypes.get_errno(), f"prctl {option} failed")


def _hand_over_listener(channel: _socket.socket) -> None:
    """A socket stays in the network namespace that made it, so nothing in the sandbox has to forward for it."""
    listener = _socket.socket()
    try:
        listener.bind(("127.0.0.1", 0))
        listener.listen(_socket.SOMAXCONN)
        descriptor = listener.fileno().to_bytes(4, sys.byteorder)
        channel.sendmsg([LISTEN], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    except OSError:
        return
    finally:
        listener.close()
        channel.close()


def _tell_usage(channel: int) -> None:
    """A process's figures include the children that it has waited for. The server's own work is left out."""
    ticks = sum(sum(map(int, fields[13 if pid == 1 else 11 : 15])) for pid, fields in _processes().items())
    try:
        posix.write(channel, b"%d" % ticks)
    except OSError:
        return
    finally:
        posix.close(channel)


def _move_threads(old: set[int], new: list[int]) -> None:
    """What runs in the background follows the sandbox to its new cores, unless it has chosen its own."""
    for pid in _processes().keys() - {1}:
        try:
            for thread in map(int, posix.listdir(f"/proc/{pid}/task")):
                if posix.sched_getaffinity(thread) == old:
                    posix.sched_setaffinity(thread, new)
        except OSError:
            continue


def _take_over_signals() -> int:
    """Return a descriptor that is readable once a child has exited.

    PID 1 gets no signal for which it has no handler, and commands inherit nothing that the harness ignored or blocked.
    """
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    reader, writer = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
    _signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    return reader


def _read(descriptor: int) -> bytes | None:
    try:
        return posix.read(descriptor, 65536)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def _kill_tree(root: int) -> None:
    """Kill `root` last: while it is stopped it adopts every orphan and reaps none, so a new process always shows."""
    _send(root, _signal.SIGSTOP)
    deadline = time.monotonic() + _KILL_PATIENCE
    passes, previous = 0, None
    while time.monotonic() < deadline:
        passes += 1
        if passes > _PASSES_BEFORE_FREEZING:
            # Something forks faster than /proc can be read. Only this signal reaches all processes at once.
            _send(-1, _signal.SIGSTOP)
        found = _descendants(root)
        living = [pid for pid, alive in found.items() if alive]
        if not living and found == previous:
            break
        for pid in living:
            _send(pid, _signal.SIGKILL)
        previous = found
        time.sleep(0.002 * passes)
    _send(root, _signal.SIGKILL)
    if passes > _PASSES_BEFORE_FREEZING:
        _send(-1, _signal.SIGCONT)


def _descendants(root: int) -> dict[int, bool]:
    """Every process below `root`, and whether it is alive."""
    children: dict[int, dict[int, bool]] = {}
    for pid, fields in _processes().items():
        state, parent, threads = fields[0], int(fields[1]), int(fields[17])
        children.setdefault(parent, {})[pid] = state != b"Z" or threads > 1
    found: dict[int, bool] = {}
    parents = [root]
    while parents:
        below = children.pop(parents.pop(), {})
        found.update(below)
        parents.extend(below)
    return found


def _processes() -> dict[int, list[bytes]]:
    """The fields of each one's `stat` that follow its name."""
    found = {}
    for name in filter(str.isdigit, posix.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            continue
        if len(fields) > 17:
            found[int(name)] = fields
    return found


def _send(pid: int, number: int) -> None:
    try:
        posix.kill(pid, number)
    except ProcessLookupError:
        return


if __name__ == "__main__":
    Server(int(sys.argv[1]), sys.argv[2]).serve()

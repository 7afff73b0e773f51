"""A running Daytona sandbox: its commands, users, files and network."""

import base64
import io
import itertools
import math
import re
import secrets
import shlex
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from miniswen.output import OutputBuffer
from pytest_lemans.bench.task import FROM_IMAGE, Network
from pytest_lemans.errors import LemansError, SandboxError, TransferError
from pytest_lemans.sandboxes.archive import owned_by_root, repack, spool
from pytest_lemans.sandboxes.common import (
    FIRST_MARK,
    BaseSandbox,
    bash_script,
    entering,
    failure_reason,
    functions,
    invocation,
    prepare_folders,
    unknown_user,
)
from pytest_lemans.sandboxes.daytona.backend import NO_LISTS, TIER_ADVICE, network_settings
from pytest_lemans.sandboxes.daytona.machine import TRANSFER_TIMEOUT, Machine, despite_conflicts
from pytest_lemans.sandboxes.daytona.tunnel import Tunnel
from pytest_lemans.sandboxes.dockerfile import command_of, stated_settings
from pytest_lemans.sandboxes.protocol import (
    DEFAULT_TIMEOUT,
    HARNESS_DIRECTORIES,
    OUTPUT_LIMIT,
    TIMEOUT_EXIT_CODE,
    ExecResult,
    ImageVariables,
    SandboxSpec,
)
from pytest_lemans.sandboxes.startup import start_up
from pytest_lemans.text import printable, tail

# Runs commands in a Daytona sandbox, through requests that may all be repeated.

_WAIT = 20
_REQUEST_TIMEOUT = 60
_OVERRUN_PATIENCE = 600.0
_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8)
# Linux allows one argument 128 KiB, and a request is encoded on its way.
_LARGEST_INLINE = 40_000
# A supervisor that was killed leaves what it had not yet trimmed.
_LARGEST_OUTPUT = 40 * 1024 * 1024
_KILLED = 137
_ENDED = re.compile(
    r"^lemans-ended (\d{1,3}|timeout|killed) (\d{1,18}) (\d{1,5}) (file|inline) ([\w+/=\s]*)\.$", re.M | re.A
)

# The folder belongs to the service's own user, who stores and fetches files there.
_SURVEY = """
for folder in /run/{name} /dev/shm/{name} /tmp/{name}; do mkdir -p -m 700 $folder 2>/dev/null && break; done
for tool in base64 cat dd head mv rm tail tar wc; do
    type -P $tool >/dev/null || {{ echo "$tool is missing"; exit 1; }}
done
[[ -w $folder ]] || {{ echo "/tmp is not writable"; exit 1; }}
((EUID)) && sudo -nE true 2>/dev/null && way=sudo || way=plain
echo "lemans-ready $folder $way $EUID $PWD"
"""


class RemoteShell:
    def __init__(self, machine: Machine, require_not_stopped: Callable[[], None]) -> None:
        self._machine = machine
        self._require_not_stopped = require_not_stopped
        self.memory_kills = 0
        self._marks = itertools.count(FIRST_MARK)
        self._spent: deque[str] = deque()
        survey = _SURVEY.format(name=f".lemans-{secrets.token_hex(6)}")
        answer = self._request(f"bash -c {shlex.quote(survey)}")
        ready = re.search(r"^lemans-ready ([\w./-]+) (sudo|plain) (\d+) (/.*)$", answer, re.MULTILINE)
        if not ready:
            raise SandboxError(
                f"The sandbox cannot run commands: {printable(tail(answer, 500))}\n"
                "Install bash, tar and the core utilities in the image."
            )
        self._folder, self.service_user, self.service_directory = ready[1], ready[3], ready[4]
        self._bash = 'sudo -nE env "PATH=$PATH" bash' if ready[2] == "sudo" else "bash"

    def run(self, command: str, timeout: float, env: Mapping[str, str], enter: str = ":") -> ExecResult:
        began, mark, files = time.monotonic(), next(self._marks), f"{self._folder}/{secrets.token_hex(8)}"
        order = f"{invocation(command, mark, env, enter)}\nlemans_centiseconds={math.ceil(timeout * 100)}"
        if len(encoded := order.encode(errors="replace")) > _LARGEST_INLINE:
            despite_conflicts(lambda: self._machine.put(io.BytesIO(encoded), f"{files}.order"))
            order = f"source {files}.order"
        start = f"{self._tidying()}\nlemans_load() {{\n{order}\n}}\nlemans_start"
        ended = self._ask(files, mark, start)
        deadline = time.monotonic() + timeout + _OVERRUN_PATIENCE
        while not ended:
            if time.monotonic() > deadline:
                raise SandboxError("The sandbox did not end a command that had timed out.")
            ended = self._ask(files, mark, "")
        status, omitted, kills, place, inline = ended.groups()
        self.memory_kills = max(self.memory_kills, int(kills))
        if status in ("killed", str(_KILLED)):
            # A sandbox that is being destroyed looks like a killed command.
            self._request("true")
        output = _Output()
        output.write(despite_conflicts(lambda: self._fetch(f"{files}.output")) if place == "file" else _decoded(inline))
        output.count_omitted(int(omitted))
        self.discard(*(f"{files}.{kind}" for kind in ("order", "command", "output")))
        exit_code = {"timeout": TIMEOUT_EXIT_CODE, "killed": _KILLED}.get(status) or int(status)
        return ExecResult(exit_code, output.text(), time.monotonic() - began, timed_out=status == "timeout")

    def discard(self, *paths: str) -> None:
        """Remove these files before the next command starts."""
        self._spent.extend(paths)

    def _request(self, command: str) -> str:
        self._require_not_stopped()
        return despite_conflicts(lambda: self._machine.run_safely(command, _REQUEST_TIMEOUT))[1]

    def _fetch(self, path: str) -> bytes:
        fetched = io.BytesIO()
        self._machine.get(path, fetched, _LARGEST_OUTPUT)
        return fetched.getvalue()

    def _tidying(self) -> str:
        paths = []
        with suppress(IndexError):
            while True:
                paths.append(self._spent.popleft())
        return f"rm -f -- {shlex.join(paths)}" if paths else ""

    def _ask(self, files: str, mark: int, start: str) -> re.Match[str] | None:
        """How the command ended, or None while it runs."""
        script = (
            f"lemans_files={files} lemans_mark={mark} lemans_half={OUTPUT_LIMIT // 2}\n"
            f"{functions()}{bash_script(__file__, 'command')}\n{start}\n"
            f"lemans_report {_WAIT} {_LARGEST_INLINE}"
        )
        # Encoded, so that `pkill -f` finds no word of it.
        encoded = base64.b64encode(script.encode(errors="replace")).decode()
        request = f"""{self._bash} -c 'eval "$(printf %s {encoded} | base64 -d)"'"""
        for pause in _PAUSES:
            answer = self._request(request)
            if ended := _ENDED.search(answer):
                return ended
            if "lemans-running" in answer:
                return None
            if "lemans-unclaimed" in answer:
                raise SandboxError(f"A command's result is lost: {self._folder} was removed, or its disk is full.")
            # The command may have killed the request that waited for it.
            time.sleep(pause)
        raise SandboxError(f"The sandbox cannot run commands: {printable(tail(answer, 500)) or 'it gives no answer.'}")


class _Output(OutputBuffer):
    def count_omitted(self, size: int) -> None:
        """The sandbox has already dropped this much from the middle."""
        self._size += size


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise SandboxError("A command's output arrived damaged.") from None


# Commands as another user. The service knows only one, so the switch happens inside the sandbox.

_FOUND = re.compile(r"^lemans-account ([\w =,:+/-]*)\|(.*)$", re.MULTILINE | re.ASCII)
_READ_AND_RUN = 'LC_ALL=C read -rN 2000000000; eval "$REPLY"'
_RUN = """
lemans_prepare || exit
exec -a bash "$BASH" -c 'eval -- "$(</dev/stdin)" </dev/null' < <(printf %s "$lemans_command")
"""


class Accounts:
    def __init__(self, run: Callable[[str], ExecResult]) -> None:
        self._run = run
        self._known: dict[str, tuple[str, str]] = {}

    def command_as(self, user: str, command: str, env: Mapping[str, str], enter: str) -> str:
        """The variables and the folder take effect after the switch, so they cannot steer what root runs."""
        if user not in self._known:
            self._known[user] = self._look_up(user)
        become, home = self._known[user]
        order = invocation(command, 0, {"HOME": home, **env}, enter) + _RUN
        # The output is root's pipe, which the user could write to but not open as /dev/stdout.
        return (
            "chmod a+w /proc/self/fd/1\n"
            f'exec {become} "$BASH" -pc {shlex.quote(_READ_AND_RUN)} < <(printf %s {shlex.quote(order)})'
        )

    def _look_up(self, user: str) -> tuple[str, str]:
        ran = self._run(f"ACCOUNT={shlex.quote(user)}\n{bash_script(__file__, 'account')}")
        if found := _FOUND.search(ran.output):
            return found[1], found[2]
        if "lemans-unknown" in ran.output:
            raise unknown_user(user)
        raise SandboxError(
            f"The sandbox cannot switch to the user {printable(user)}: {failure_reason(ran)}\n"
            "That takes root or sudo, and setpriv or GNU chroot, in the image."
        )


# Tar files into and out of a Daytona sandbox, by way of a file in its /tmp.

# tar's archive also holds the folder itself, and ./ before every name.
_TAR_OVERHEAD = 65536

_UNPACK = """
unset TAR_OPTIONS
{ [[ -d $DIRECTORY ]] || mkdir -p -- "$DIRECTORY"; } && cd -- "$DIRECTORY" && tar -xpf "$ARCHIVE" -o
status=$?
rm -f -- "$ARCHIVE"
exit $status
"""
# GNU tar exits with 1 when a file changes while it is read.
_PACK = """
unset TAR_OPTIONS
cd -P -- "$DIRECTORY" || exit
[[ $PWD == "$DIRECTORY" ]] || { echo "it is behind a link"; exit 1; }
[[ -d /tmp ]] || mkdir -m 1777 /tmp
umask 022
tar -cf - --exclude="${ARCHIVE##*/}" . | head -c "$MOST" >"$ARCHIVE"
statuses=("${PIPESTATUS[@]}")
(($(wc -c <"$ARCHIVE") < MOST)) || { echo "it exceeds the limit of $LIMIT bytes."; exit 1; }
((statuses[0] <= 1 && statuses[1] == 0))
"""


class Archives:
    def __init__(self, machine: Machine, shell: RemoteShell) -> None:
        self._machine = machine
        self._shell = shell

    def put(self, archive: IO[bytes], directory: str) -> None:
        failure, staged = f"Cannot copy files into {directory}", _staging_path()
        with owned_by_root(archive, directory) as sent:

            def send() -> None:
                sent.seek(0)
                self._machine.put(sent, staged)

            despite_conflicts(send)
        self._require(_UNPACK, failure, DIRECTORY=directory, ARCHIVE=staged)

    def get(self, directory: str, archive: IO[bytes], limit: int) -> None:
        failure, staged, most = f"Cannot copy {directory}", _staging_path(), limit + _TAR_OVERHEAD
        with spool() as received:

            def receive() -> None:
                received.seek(0)
                self._machine.get(staged, received, most)

            try:
                self._require(_PACK, failure, DIRECTORY=directory, ARCHIVE=staged, MOST=str(most), LIMIT=str(limit))
                despite_conflicts(receive)
            finally:
                self._shell.discard(staged)
            repack(received, archive, directory, limit)

    def _require(self, command: str, failure: str, **variables: str) -> None:
        result = self._shell.run(command, TRANSFER_TIMEOUT, variables)
        if result.exit_code != 0:
            raise TransferError(f"{failure}: {failure_reason(result)}")


def _staging_path() -> str:
    return f"/tmp/.lemans-{secrets.token_hex(8)}.tar"


# Confirms a network policy from Daytona's own record, since an account's tier may set the request aside.


def _confirm_policy(machine: Machine, policy: Network) -> None:
    record = machine.record()
    if record.state != "started":
        raise SandboxError("The sandbox no longer runs.")
    if not _agrees(record, network_settings(policy)):
        raise SandboxError(f"Daytona has not applied the network policy `{policy.mode}`. {TIER_ADVICE}")


def _agrees(record: Any, wanted: dict[str, Any]) -> bool:
    if record.network_block_all or wanted["network_block_all"]:
        return bool(record.network_block_all == wanted["network_block_all"])
    return all(_entries(getattr(record, key)) == _entries(wanted.get(key)) for key in NO_LISTS)


def _entries(listed: str | None) -> set[str]:
    return {entry.strip().lower() for entry in (listed or "").split(",")} - {""}


# One running Daytona sandbox.

# Daytona's clock starts when it accepts the request, some time before the sandbox runs.
_SHARE_OF_LIFETIME_SEEN = 0.9

_REQUIRE_HARNESS_DIRECTORIES = f"""
if ((EUID)); then
    for folder in {shlex.join(HARNESS_DIRECTORIES)}; do
        mkdir -p $folder && [[ -w $folder ]] && continue
        echo "The image's user cannot write $folder. End the Dockerfile with USER root, or allow it sudo."
        exit 1
    done
fi
"""


class DaytonaSandbox(BaseSandbox):
    def __init__(self, machine: Machine, snapshot: str, spec: SandboxSpec) -> None:
        environment = spec.environment
        self.image_id = snapshot
        self._machine = machine
        super().__init__(environment.workdir)
        self._policy = environment.network
        self._expiry = time.monotonic() + environment.sandbox_ttl * _SHARE_OF_LIFETIME_SEEN
        self._tunnel: Tunnel | None = None
        self.image_variables: ImageVariables = {}
        try:
            with self._explaining():
                if any(policy.mode != "public" for policy in (self._policy, *spec.policies)):
                    # A low tier takes a policy at creation and ignores it, but refuses a change. So make one now,
                    # before the agent has spent anything.
                    machine.set_network(self._policy)
                    _confirm_policy(machine, self._policy)
                self._shell = RemoteShell(machine, self._require_sound)
            self._archives = Archives(machine, self._shell)
            self._accounts = Accounts(self.exec)
            stated = stated_settings(environment.image)
            self._image_user = stated.get("USER") or self._shell.service_user
            self._workdir = environment.workdir or stated.get("WORKDIR") or self._shell.service_directory
            from_image = environment.workdir == FROM_IMAGE
            self._default_directory = self._workdir if from_image else self._shell.service_directory
            self._prepare(spec)
            commands = {verb.title(): command_of(stated[verb]) for verb in ("ENTRYPOINT", "CMD") if verb in stated}
            self.image_variables = start_up(self, commands, spec)
        except BaseException:
            self.stop()
            raise

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        enter = entering(cwd, workdir=self._workdir, default=self._default_directory)
        env = {**self.image_variables.get(user, {}), **(env or {})}
        if user is not None:
            command = self._accounts.command_as(user or self._image_user, command, env, enter)
            env, enter = {}, ":"
        with self._explaining():
            result = self._shell.run(command, timeout, env, enter)
        self._require_not_stopped()
        return result

    def upload(self, archive: IO[bytes], directory: str) -> None:
        with self._explaining():
            self._archives.put(archive, self._absolute(directory))

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        with self._explaining():
            self._archives.get(self._absolute(directory), archive, limit)

    def switch_network(self, policy: Network) -> None:
        with self._explaining():
            if self._tunnel:
                self._tunnel.check()
            if policy != self._policy:
                self._machine.set_network(policy)
            _confirm_policy(self._machine, policy)
            self._policy = policy

    def refused_hosts(self) -> list[str]:
        """Daytona does not tell."""
        return []

    def memory_kills(self) -> int:
        return self._shell.memory_kills

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        with self._explaining():
            with self._stopping:
                self._require_not_stopped()
                tunnel = self._tunnel = self._tunnel or Tunnel(self._machine)
            return tunnel.listen(serve)

    def stop(self) -> None:
        with self._stopping:
            self._stopped = True
            with suppress(LemansError, OSError):
                if self._tunnel:
                    self._tunnel.close()
            # What cannot be deleted now keeps its labels, and is found as a leftover.
            with suppress(LemansError):
                if self._machine.state != "destroyed":
                    self._machine.delete()

    def _prepare(self, spec: SandboxSpec) -> None:
        result = self.exec(prepare_folders(self._workdir, spec) + _REQUIRE_HARNESS_DIRECTORIES)
        if result.exit_code != 0:
            raise SandboxError(f"Cannot prepare the workdir {self._workdir}: {failure_reason(result)}")

    def _require_sound(self) -> None:
        """An agent whose relay is lost would wait out its time, and be scored."""
        self._require_not_stopped()
        if self._tunnel:
            self._tunnel.check()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Replaces a failure with the sandbox's death, if that is behind it."""
        self._require_not_stopped()
        try:
            yield
        except SandboxError as error:
            self._require_not_stopped()
            with suppress(SandboxError):
                self._machine.refresh()
            if self._machine.state == "started":
                raise
            if time.monotonic() >= self._expiry:
                raise SandboxError(
                    "The sandbox reached the end of its lifetime. Raise environment.sandbox_ttl."
                ) from error
            raise SandboxError(f"The sandbox no longer runs: Daytona lists it as {self._machine.state}.") from error

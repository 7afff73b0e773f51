"""Runs commands in a Daytona sandbox, through requests that may all be repeated."""

import base64
import io
import itertools
import math
import re
import secrets
import shlex
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from miniswen.output import OutputBuffer
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.daytona.conflicts import despite_conflicts
from pytest_lemans.sandboxes.daytona.service import Machine
from pytest_lemans.sandboxes.marking import FIRST_MARK, functions, invocation
from pytest_lemans.sandboxes.protocol import OUTPUT_LIMIT, TIMEOUT_EXIT_CODE, ExecResult
from pytest_lemans.text import printable, tail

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
            f"lemans_files={files} lemans_mark={mark} lemans_half={OUTPUT_LIMIT // 2}\n{_script()}\n{start}\n"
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


@cache
def _script() -> str:
    return functions() + (Path(__file__).with_name("scripts") / "command.sh").read_text(encoding="utf-8")

"""The `Shell` that runs commands in a Docker container that is already up."""

from __future__ import annotations

import subprocess
from contextlib import suppress

from miniswen.cli.shell import READ_AND_RUN, collect, kill_group
from miniswen.protocols import Failure, Output

_PATIENCE = 60
# Killing `docker exec` leaves its command running, so the command is killed from inside once its input closes.
# The second `cat` takes what background processes write after Docker has stopped listening.
_SUPERVISE = """
IFS= read -rd '' command
exec 3<&0 2>/dev/null > >(cat; exec cat >/dev/null)
set -m
bash -c "$0" < <(printf %s "$command") 2>&1 3<&- &
job=$!
{ read -r <&3; kill -KILL -- "-$job"; } >/dev/null &
watcher=$!
set +m
wait "$job"
code=$?
kill -KILL "$watcher"
exit "$code"
"""


class ContainerShell:
    def __init__(self, container: str, workdir: str | None) -> None:
        self._container = container
        self._options = ["--workdir", workdir] if workdir else []
        if (probe := self._exec("true", _PATIENCE, {})).exit_code:
            raise Failure(f"cannot run bash in container {container}: {probe.text.strip()[:500]}")

    def run(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        output = self._exec(command, timeout, environment)
        if output.exit_code and not self._is_running():
            raise Failure(f"container {self._container} is no longer running")
        return output

    def _exec(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        options = [*self._options, *(f"--env={name}={value}" for name, value in environment.items())]
        process = _docker("exec", "-i", *options, "--", self._container, "bash", "-c", _SUPERVISE, READ_AND_RUN)
        feed = process.stdin
        assert feed

        def kill() -> None:
            with suppress(BrokenPipeError):
                feed.close()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                kill_group(process)

        with suppress(BrokenPipeError):
            feed.write(command.encode(errors="replace") + b"\0")
            feed.flush()
        output = collect(process, timeout, kill)
        with suppress(BrokenPipeError):
            feed.close()
        return output

    def _is_running(self) -> bool:
        process = _docker("container", "inspect", "--format={{.State.Running}}", "--", self._container)
        return "true" in process.communicate()[0].decode(errors="replace").split()


def _docker(*arguments: str) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            ["docker", *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        raise Failure(f"--docker needs the docker command: {error}") from None

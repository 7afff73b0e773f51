"""Builds and pulls. Each is a child process, so it can be ended, and the `docker` command brings the user's logins."""

import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_lemans.bench.problems import shown
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.docker import buildkit
from pytest_lemans.sandboxes.dockerfile import read_dockerfile
from pytest_lemans.text import one_line, printable

Progress = Callable[[str], None]

_FIRST_REPORT = 5.0
_REPORT_INTERVAL = 30.0
_KEPT_BYTES = 4000
_KEPT_LINES = 30
_GRACE = 5.0
_POLL = 0.2
_PROBE_TIMEOUT = 60.0
_NO_BUILDX = "This docker command has no buildx plugin. If the Dockerfile builds elsewhere, install docker-buildx."


class TimedOut(SandboxError):
    pass


class Reporter:
    """Says nothing of quick work, and a line now and then of slow work."""

    def __init__(self, progress: Progress, doing: str) -> None:
        self._progress, self._doing = progress, doing
        self._started = time.monotonic()
        self._due = _FIRST_REPORT

    def tick(self, latest: str = "") -> None:
        elapsed = time.monotonic() - self._started
        if elapsed >= self._due:
            self._due = elapsed + _REPORT_INTERVAL
            self._progress(one_line(f"{self._doing} ({elapsed:.0f} s)" + (f": {latest}" if latest else "")))


def pull(reference: str, platform: str | None, timeout: float, progress: Progress) -> None:
    command = [_docker(), "pull", *_platform_option(platform), "--", reference]
    advice = "Check the name and the network, and run `docker login` if the registry is private."
    _watch(command, {}, f"pulling the image {reference}", timeout, progress, advice)


def build(dockerfile: Path, name: str, label: str, platform: str | None, timeout: float, progress: Progress) -> None:
    """`label` is a key, `=` and a value."""
    dockerfile = dockerfile.absolute()
    command = [
        _docker(),
        "build",
        f"--tag={name}",
        f"--label={label}",
        f"--file={dockerfile}",
        *_platform_option(platform),
    ]
    if _command_has_buildkit():
        command += ["--progress=plain", str(dockerfile.parent)]
        variables, advice = {"DOCKER_BUILDKIT": "1"}, ""
    elif read_dockerfile(dockerfile).needs_buildkit:
        command = [sys.executable, "-P", "-u", "-m", buildkit.__name__, str(dockerfile), name, platform or "", label]
        variables, advice = {}, _NO_BUILDX
    else:
        command += ["--force-rm", str(dockerfile.parent)]
        variables, advice = {"DOCKER_BUILDKIT": "0"}, _NO_BUILDX
    _watch(command, variables, f"building {shown(dockerfile)}", timeout, progress, advice)


def _docker() -> str:
    if found := shutil.which("docker"):
        return found
    raise ConfigError("Images are built and pulled with the docker command, which is not on PATH. Install it.")


def _platform_option(platform: str | None) -> list[str]:
    return [f"--platform={platform}"] if platform else []


def _command_has_buildkit() -> bool:
    """Up to version 20 the command has BuildKit inside it. Later ones need the buildx plugin."""
    try:
        done = subprocess.run(
            [_docker(), "build", "--help"],
            env=os.environ | {"DOCKER_BUILDKIT": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise SandboxError("The docker command does not answer. Check that Docker is running.") from None
    return done.returncode == 0 and b"--progress" in done.stdout


def _watch(
    command: Sequence[str], variables: Mapping[str, str], doing: str, timeout: float, progress: Progress, advice: str
) -> None:
    deadline, reporter, kept = time.monotonic() + timeout, Reporter(progress, doing), b""
    with subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout
        output = select.poll()
        output.register(process.stdout, select.POLLIN)
        try:
            while time.monotonic() < deadline:
                if output.poll(_POLL * 1000):
                    if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                        if process.wait() == 0:
                            return
                        lines = [f"Docker failed while {doing}: {_last_line(kept)}", *_quoted(kept), advice]
                        raise SandboxError("\n".join(lines).strip())
                    kept = (kept + chunk)[-_KEPT_BYTES:]
                reporter.tick(_last_line(kept))
        finally:
            _end(process)
    cause = f"Docker was still {doing} after {timeout:g} s. Raise environment.build_timeout."
    raise TimedOut("\n".join([cause, *_quoted(kept)]))


def _end(process: "subprocess.Popen[bytes]") -> None:
    """The engine cancels the work when its client goes."""
    process.terminate()
    try:
        process.wait(_GRACE)
    except subprocess.TimeoutExpired:
        process.kill()


def _lines(output: bytes) -> list[str]:
    # The classic builder colours what a step writes to its standard error.
    plain = output.replace(b"\x1b[91m", b"").replace(b"\x1b[0m", b"")
    return [printable(line.decode(errors="replace")).rstrip() for line in plain.splitlines() if line.strip()]


def _last_line(output: bytes) -> str:
    """buildx ends with a link to its own viewer, after the error."""
    lines = [line for line in _lines(output) if not line.startswith("View build details")]
    return one_line(lines[-1], 500) if lines else ""


def _quoted(output: bytes) -> list[str]:
    lines = _lines(output)[-_KEPT_LINES:]
    return [f"  {line}" for line in lines] if len(lines) > 1 else []

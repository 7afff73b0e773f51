"""Pulling and building images."""

import fcntl
import json
import os
import select
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Image
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.common import cache_folder, required_image
from pytest_lemans.sandboxes.docker import buildkit
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors, inspect_image
from pytest_lemans.sandboxes.dockerfile import executables_digest, read_dockerfile
from pytest_lemans.sandboxes.leftovers import RUN
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.text import one_line, printable
from pytest_lemans.waiting import heed_cancellation, pause

# Builds and pulls. Each is a child process, so it can be ended, and the `docker` command brings the user's logins.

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


def build(image: Image, name: str, label: str, platform: str | None, timeout: float, progress: Progress) -> None:
    """`label` is a key, `=` and a value."""
    assert image.dockerfile
    dockerfile = image.dockerfile.absolute()
    context = str(image.context or dockerfile.parent)
    command = [
        _docker(),
        "build",
        f"--tag={name}",
        f"--label={label}",
        f"--file={dockerfile}",
        *_platform_option(platform),
        *(f"--build-arg={key}={value}" for key, value in image.arguments),
        *([f"--target={image.target}"] if image.target else []),
    ]
    if _command_has_buildkit():
        command += ["--progress=plain", context]
        variables, advice = {"DOCKER_BUILDKIT": "1"}, ""
    elif read_dockerfile(dockerfile).needs_buildkit:
        command = [sys.executable, "-P", "-u", "-m", buildkit.__name__, str(dockerfile), name, platform or "", label]
        command += [context, image.target or "", json.dumps(dict(image.arguments))]
        variables, advice = {}, _NO_BUILDX
    else:
        command += ["--force-rm", context]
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
                heed_cancellation()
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


# Gets a task's image into the engine: pulled or built once, however many workers and runs ask for it.

INPUTS_LABEL = "lemans.inputs"
"""On a built image: what went into it that its name does not cover, as words that are digests."""
_CPU_ALIASES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386"}
_REMEMBERED_FAILURES = 100
_LOCK_POLL = 0.1
_THIS_PROCESS = uuid.uuid4().hex


def ensure_image(
    image: Image, *, platform: str | None, timeout: float, progress: Progress, run: str | None = None
) -> str:
    """The image's id.

    A failed build, or a pull that ran out of time, is not tried again within one `run`, or else by this process.
    """
    if found := _find(image, platform):
        return found
    subject = image.reference or f"the image of {shown(image.dockerfile or Path())}"
    with _turn(content_name(image, platform), Reporter(progress, f"waiting for {subject}")) as record:
        if found := _find(image, platform):
            return found
        failures, attempt = _read_failures(record), f"{run or _THIS_PROCESS} {timeout}"
        if attempt in failures:
            raise SandboxError(failures[attempt])
        try:
            _fetch(image, platform, timeout, progress)
        except SandboxError as error:
            # A refused pull costs a moment, and the registry may be back for the next trial.
            if image.dockerfile or isinstance(error, TimedOut):
                _write_failures(record, failures | {attempt: str(error)})
            raise
        if found := _find(image, platform):
            return found
    raise SandboxError(
        f"Docker reported success, but its engine does not hold {subject}. "
        "Check that BUILDX_BUILDER does not name a builder that keeps its images to itself."
    )


def image_for(spec: SandboxSpec, image: Image | None = None, platform: str | None = None) -> str:
    """The sandbox's own, unless another is given."""
    environment = spec.environment
    return ensure_image(
        image or required_image(spec, "docker"),
        platform=platform or environment.platform,
        timeout=environment.build_timeout,
        progress=spec.progress,
        run=spec.labels.get(RUN),
    )


def image_sizes() -> dict[str, int]:
    """Of the engine's named images, each under one name."""
    api = connect()
    with engine_errors("listing its images"):
        sizes = {tag: image["Size"] for image in api.images() for tag in (image.get("RepoTags") or ())[:1]}
    sizes.pop("<none>:<none>", None)
    return sizes


def content_name(image: Image, platform: str | None) -> str:
    """Without a platform this is the gem's name."""
    digest = sha256(f"{image.digest}:{platform}".encode()) if platform else image.digest
    return f"lemans-{digest[:32]}"


def _find(image: Image, platform: str | None) -> str | None:
    if image.reference:
        found = inspect_image(image.reference)
        if found and (platform is None or _is_for(found, platform)):
            return str(found["Id"])
        if platform is None:
            return None
    found = inspect_image(content_name(image, platform))
    return str(found["Id"]) if found and _is_current(found, image) else None


def _is_current(built: dict[str, Any], image: Image) -> bool:
    """A base image that has since left the engine changes nothing, so a pruned machine still works offline."""
    labels = (built.get("Config") or {}).get("Labels") or {}
    return _inputs(image) <= set((labels.get(INPUTS_LABEL) or _input("executables", "")).split(","))


def _inputs(image: Image) -> set[str]:
    """Which files can be run, and the ids of those base images that the engine holds."""
    if image.dockerfile is None:
        return set()
    held = {name: inspect_image(name) for name in read_dockerfile(image.dockerfile, image.arguments).images}
    ids = {_input(name, found["Id"]) for name, found in held.items() if found}
    return {_input("executables", executables_digest(image)), *ids}


def _input(name: str, value: str) -> str:
    return sha256(f"{name} {value}".encode())[:16]


def _build(image: Image, platform: str | None, timeout: float, progress: Progress) -> None:
    """A build that pulls its base images is done again, from the cache, to record them."""
    recorded: set[str] = set()
    while not (inputs := _inputs(image)) <= recorded:
        label = f"{INPUTS_LABEL}={','.join(sorted(inputs))}"
        build(image, content_name(image, platform), label, platform, timeout, progress)
        recorded = inputs


def _fetch(image: Image, platform: str | None, timeout: float, progress: Progress) -> None:
    if image.dockerfile:
        _build(image, platform, timeout, progress)
    elif image.reference:
        pull(image.reference, platform, timeout, progress)
        if platform and (found := inspect_image(image.reference)):
            _keep_for_platform(image, found, platform)


def _keep_for_platform(image: Image, pulled: dict[str, Any], platform: str) -> None:
    """A reference names one platform's image at a time, so a second name keeps two from pulling in turns."""
    # With the containerd store an image is a list of platforms, and is described as the engine's own.
    if "Manifests" not in pulled and "Descriptor" not in pulled and not _is_for(pulled, platform):
        raise SandboxError(
            f"The image {image.reference} is for {pulled.get('Os')}/{pulled.get('Architecture')}, not {platform}. "
            "Change environment.platform, or name another image."
        )
    with engine_errors(f"naming the image {image.reference}"):
        connect().tag(pulled["Id"], content_name(image, platform))


def _is_for(details: dict[str, Any], platform: str) -> bool:
    system, cpu, variant = (*platform.split("/"), "")[:3]
    if (details.get("Os"), details.get("Architecture")) != (system, _CPU_ALIASES.get(cpu, cpu)):
        return False
    return not variant or details.get("Variant", variant) == variant


@contextmanager
def _turn(name: str, waiting: Reporter) -> Iterator[IO[str]]:
    """Hold the image's lock, which the kernel frees if its holder dies. The file records failures."""
    try:
        record = (cache_folder("images") / name).open("a+", encoding="utf-8", errors="replace")
    except OSError as error:
        raise SandboxError(
            f"Images need a lock file at {error.filename}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write."
        ) from None
    with record:
        while True:
            try:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                waiting.tick()
                pause(_LOCK_POLL)
        yield record


def _read_failures(record: IO[str]) -> dict[str, str]:
    record.seek(0)
    try:
        return dict(json.load(record))
    except (ValueError, TypeError):
        return {}


def _write_failures(record: IO[str], failures: dict[str, str]) -> None:
    record.truncate(0)
    json.dump(list(failures.items())[-_REMEMBERED_FAILURES:], record)

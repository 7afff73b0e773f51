import contextlib
import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from docker.errors import APIError

from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.task import EnvironmentSettings, Image
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.engine import connect
from pytest_lemans.sandboxes.docker.images import content_name, ensure_image
from pytest_lemans.sandboxes.dockerfile import executables_digest
from pytest_lemans.sandboxes.protocol import SandboxSpec, fingerprint
from tests.support.benches import write_files
from tests.support.docker import test_image

RANDOM = "cat /proc/sys/kernel/random/uuid"
BUILDERS = pytest.mark.parametrize(
    "run", ["RUN", "RUN --mount=type=tmpfs,target=/scratch"], ids=["any-builder", "buildkit"]
)
WORKER = """
import sys
from pathlib import Path
from pytest_lemans.bench.task import Image
from pytest_lemans.sandboxes.docker.images import ensure_image
print("ready", flush=True)
input()
print(ensure_image(Image(sys.argv[1], dockerfile=Path(sys.argv[2])), platform=None, timeout=300, progress=len))
"""


def ensure(image, platform=None, timeout=300, progress=len, run=None):
    return ensure_image(image, platform=platform, timeout=timeout, progress=progress, run=run)


def failure(image, **options):
    with pytest.raises(SandboxError) as raised:
        ensure(image, **options)
    return str(raised.value)


def by_reference(reference):
    return Hasher(Problems()).image(reference, None)


@pytest.fixture
def made(tmp_path_factory, monkeypatch):
    """The names of images to remove afterwards."""
    test_image("plain")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    names = []
    yield names
    # Children go before their parents.
    for name in names * 2:
        with contextlib.suppress(APIError):
            connect().remove_image(name)


@pytest.fixture
def recipe(tmp_path, made):
    def write(steps, name="Dockerfile", **files):
        folder = tmp_path / "my context"
        write_files(folder, {name: f"FROM {test_image('plain')}\nENV ONCE={uuid.uuid4()}\n{steps}\n", **files})
        image = Hasher(Problems()).image(None, folder / name)
        made.append(content_name(image, None))
        return image

    return write


class Registry(BaseHTTPRequestHandler):
    """Holds `private:1`, an image for the engine's CPU, and asks for a login."""

    def do_GET(self):
        self.server.asked.append(self.path)
        status, kind, body = 404, "application/json", b'{"errors":[{"code":"MANIFEST_UNKNOWN","message":"unknown"}]}'
        if self.headers["Authorization"] != "Basic bWU6c2VjcmV0":
            status, body = 401, b'{"errors":[{"code":"UNAUTHORIZED","message":"log in"}]}'
        elif self.path in self.server.content:
            status, (kind, body) = 200, self.server.content[self.path]
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def registry_content():
    content = {"/v2/": ("application/json", b"{}")}

    def digest(body):
        return f"sha256:{hashlib.sha256(body).hexdigest()}"

    def blob(kind, body):
        content[f"/v2/private/blobs/{digest(body)}"] = (kind, body)
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(body), "digest": digest(body)}

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(uuid.uuid4().hex))
    root = {"type": "layers", "diff_ids": [digest(layer.getvalue())]}
    config = {"os": "linux", "architecture": connect().version()["Arch"], "config": {}, "rootfs": root, "history": [{}]}
    kind = "application/vnd.docker.distribution.manifest.v2+json"
    manifest = {
        "schemaVersion": 2,
        "mediaType": kind,
        "config": blob("container.image.v1+json", json.dumps(config).encode()),
        "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue()))],
    }
    body = json.dumps(manifest).encode()
    return content | {f"/v2/private/manifests/{name}": (kind, body) for name in ("1", digest(body))}


@pytest.fixture
def registry(made, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.asked, server.content, server.host = [], registry_content(), f"127.0.0.1:{server.server_port}"
        logins = json.dumps({"auths": {server.host: {"auth": "bWU6c2VjcmV0"}}})
        server.log_in = lambda: write_files(tmp_path, {"docker/config.json": logins})
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_names_are_the_gems_unless_a_platform_is_set():
    image = Image("0123456789abcdef" * 4)
    assert content_name(image, None) == "lemans-0123456789abcdef0123456789abcdef"
    assert len({content_name(image, platform) for platform in (None, "linux/amd64", "linux/arm64")}) == 3


def test_workers_that_need_one_image_at_the_same_moment_build_it_once(recipe, tmp_path, monkeypatch):
    write_files(tmp_path, {"bin/docker": f'#!/bin/sh\necho "$*" >> "$0.log"\nexec "{shutil.which("docker")}" "$@"\n'})
    (tmp_path / "bin/docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    image = recipe(f"RUN sleep 1 && {RANDOM} > /made", name="Dockerfile.gpu", Dockerfile="not this one")
    command = [sys.executable, "-c", WORKER, image.digest, image.dockerfile]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    for worker in workers:
        assert worker.stdout.readline() == "ready\n"
    for worker in workers:
        print(file=worker.stdin, flush=True)
    ids = {worker.communicate()[0].strip() for worker in workers}

    name = content_name(image, None)
    assert ids == {connect().inspect_image(name)["Id"], ensure(image)}
    assert (tmp_path / "bin/docker.log").read_text().count(f"build --tag={name}") == 1


def test_buildkit_syntax_builds_and_dockerignore_holds(recipe):
    files = {"tool": "#!/bin/sh\n", "secret": "", ".dockerignore": "# private\nsecret\n"}
    steps = "COPY --chmod=755 . /context\nRUN --mount=type=cache,target=/cache /context/tool && ! ls /context/secret"
    image = recipe(steps, name="other.dockerfile", **files)
    assert ensure(image) == connect().inspect_image(content_name(image, None))["Id"]


@BUILDERS
def test_a_failed_build_shows_its_inert_end_and_is_tried_once_a_run(recipe, run):
    image = recipe(f"{run} seq 20000; printf 'mark-%s \\033]0;title\\007\\n' $({RANDOM}); exit 7")
    first = failure(image, run="first")
    assert re.match(r"Docker failed while building .*my context/Dockerfile: .*\b7\b", first)
    assert r"\x1b]0;title\x07" in first
    assert "\x1b" not in first
    assert len(first) < 5000
    later = failure(image, run="later")
    assert len(set(re.findall(r"mark-[0-9a-f-]{36}", first + later))) == 2
    assert failure(image, run="first") == first


@BUILDERS
def test_a_long_build_reports_progress_and_is_ended_at_its_timeout(recipe, run):
    seconds = str(10**6 + uuid.uuid4().int % 10**6)
    lines = []
    message = failure(recipe(f"{run} sleep {seconds}"), timeout=6, progress=lines.append)
    assert "after 6 s. Raise environment.build_timeout" in message
    assert re.match(r"building .*Dockerfile \(\d+ s\)", lines[0])
    deadline = time.monotonic() + 60
    while f"sleep {seconds}" in subprocess.check_output(["ps", "-eo", "args"], text=True):
        assert time.monotonic() < deadline, "the build goes on"
        time.sleep(0.2)


def test_an_image_is_pulled_with_the_users_login_and_only_when_absent(registry, made):
    image = by_reference(f"{registry.host}/private:1")
    native = f"linux/{connect().version()['Arch']}"
    made += [image.reference, content_name(image, native)]
    assert "docker login" in failure(image)
    registry.log_in()
    pulled = ensure(image, platform=native)
    registry.asked.clear()
    assert ensure(image) == ensure(image, platform=native) == pulled
    assert registry.asked == []
    assert native in failure(image, platform="linux/s390x")


def test_a_missing_or_misspelt_image_is_named(registry):
    registry.log_in()
    reference = f"{registry.host}/absent:1"
    assert re.match(f"Docker failed while pulling the image {reference}: .*not found", failure(by_reference(reference)))
    assert "must be lowercase" in failure(by_reference(f"{registry.host}/Absent"))


def test_buildkit_gets_a_base_image_that_needs_a_login(registry, recipe, made):
    registry.log_in()
    made.append(f"{registry.host}/private:1")
    assert ensure(recipe(f"COPY --chmod=700 --from={registry.host}/private:1 / /copied")).startswith("sha256:")


def test_a_build_for_a_platform_has_a_name_of_its_own(recipe, made):
    image, platform = recipe(""), f"linux/{connect().version()['Arch']}"
    made.append(content_name(image, platform))
    assert ensure(image, platform=platform) == connect().inspect_image(content_name(image, platform))["Id"]
    assert not connect().images(content_name(image, None))


@pytest.fixture
def base(made):
    """Gives one name to a new image each time."""
    name = f"lemans-test-base:{uuid.uuid4().hex}"

    def rebuild():
        text = f"FROM {test_image('plain')}\nENV VERSION={uuid.uuid4()}\n"
        list(connect().build(fileobj=io.BytesIO(text.encode()), tag=name, rm=True))
        made.append(connect().inspect_image(name)["Id"])
        return name

    return rebuild


@pytest.mark.parametrize(
    "steps",
    ["FROM {}", "COPY --from={} /etc/os-release /copied", "RUN --mount=from={},target=/mounted true"],
    ids=["from", "copied from", "mounted"],
)
def test_an_image_is_rebuilt_when_a_local_base_is(recipe, base, made, steps):
    spec = SandboxSpec(EnvironmentSettings("docker", recipe(steps.format(base()))))
    with ThreadPoolExecutor(2) as pool:
        [before] = set(pool.map(lambda _: fingerprint(DockerBackend(), spec), range(2)))
    name = base()
    after = fingerprint(DockerBackend(), spec)
    made.insert(0, before.split()[-1])
    assert before != after
    if steps == "FROM {}":
        assert (
            connect().inspect_image(after.split()[-1])["Config"]["Env"]
            == connect().inspect_image(name)["Config"]["Env"]
        )
    connect().remove_image(name)
    assert fingerprint(DockerBackend(), spec) == after


def test_an_image_is_rebuilt_when_a_file_is_made_executable(recipe, made):
    image = recipe("COPY tool /tool", tool="#!/bin/sh\n")
    made.append(before := ensure(image))
    (image.dockerfile.parent / "tool").chmod(0o755)
    executables_digest.cache_clear()
    assert ensure(image) != before

import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_lemans.errors import SandboxError
from tests.support.sandboxes import output_of, wait_until

HARNESS = """
from pytest_lemans.sandboxes.local.backend import LocalBackend
from tests.support.sandboxes import local_spec
sandbox = LocalBackend().start(local_spec())
print(sandbox.exec("setsid sleep 999 & readlink /proc/self/ns/pid").output, flush=True)
sandbox.exec("sleep 999", timeout=999)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def members(namespace):
    """The host's pids for the processes in a PID namespace."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "ns/pid") == namespace.strip():
                found.append(int(process.name))
    return found


def test_the_scratch_folder_tells_whose_it_is(start_local, temporary):
    start_local(labels={"run": "abc"})
    (scratch,) = temporary.iterdir()
    assert scratch.name.startswith(f"lemans-local-{os.getpid()}-")
    assert json.loads((scratch / "labels.json").read_text()) == {"run": "abc"}
    assert scratch.stat().st_mode & 0o077 == 0


def test_stop_leaves_nothing_and_follows_no_link(start_local, temporary, tmp_path):
    kept = tmp_path / "kept"
    kept.mkdir(mode=0o750)
    (kept / "file").touch()
    descriptors = set(os.listdir("/proc/self/fd"))
    sandbox = start_local()
    deep = "import os\nfor _ in range(3000): os.mkdir('level'); os.chdir('level')"
    output_of(sandbox, f'python -c "{deep}"; ln -s {kept} link; mkfifo fifo; mkdir -p a/b; touch a/b/c')
    namespace = output_of(sandbox, "sleep 999 & chmod 000 a/b/c a/b a /app /tests; readlink /proc/self/ns/pid")
    (sleeper,) = set(members(namespace)) - {sandbox._server_pid}
    sandbox.stop()
    assert not os.path.exists(f"/proc/{sleeper}")
    assert list(temporary.iterdir()) == []
    assert (os.listdir(kept), kept.stat().st_mode & 0o777) == (["file"], 0o750)
    assert set(os.listdir("/proc/self/fd")) <= descriptors


def test_the_sandbox_dies_with_a_killed_harness(pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", HARNESS], stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath
    ) as harness:
        try:
            namespace = harness.stdout.readline()
            # Held open, or the kernel could give its number to a new namespace.
            held = os.open(f"/proc/{members(namespace)[0]}/ns/pid", os.O_RDONLY)
        finally:
            harness.kill()
    wait_until(lambda: not members(namespace))
    os.close(held)


def test_the_sandbox_outlives_the_thread_that_started_it(start_local):
    with ThreadPoolExecutor(1) as pool:
        sandbox = pool.submit(start_local).result()
    assert output_of(sandbox, "sleep 0.2; echo alive") == "alive\n"


def test_a_dead_sandbox_raises(sandbox):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(sandbox.exec, "touch began; sleep 999", timeout=999)
        wait_until(lambda: sandbox.exec("test -e began").exit_code == 0)
        os.kill(sandbox._server_pid, signal.SIGKILL)
        with pytest.raises(SandboxError, match="The sandbox failed"):
            call.result(60)
    with pytest.raises(SandboxError, match="The sandbox failed"):
        sandbox.exec("true")


def test_a_frozen_sandbox_raises_and_can_be_stopped(sandbox, temporary, monkeypatch):
    monkeypatch.setattr("pytest_lemans.sandboxes.local.commands._PATIENCE", 0.1)
    os.kill(sandbox._server_pid, signal.SIGSTOP)
    with pytest.raises(SandboxError, match="does not answer"):
        sandbox.exec("true", timeout=0.1)
    sandbox.stop()
    assert not os.path.exists(f"/proc/{sandbox._server_pid}")
    assert list(temporary.iterdir()) == []

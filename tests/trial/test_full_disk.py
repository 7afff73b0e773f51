"""A full disk never becomes a grade. Here the disk only says that it is full; benchmarks/soak.py fills a real one."""

import os
import subprocess
import sys
import threading

import pytest

from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.errors import ConfigError
from pytest_lemans.results import files
from tests.support.benches import GREETING
from tests.support.trials import run_task, running

MEGABYTE = 2**20
COMPLAINT = "echo 'cp: No space left on device'"


class Disk:
    megabytes = files = 10**4

    def __init__(self):
        self.seen_full = threading.Event()

    def statvfs(self, path):
        megabytes, files = self.megabytes, self.files
        if not megabytes or not files:
            self.seen_full.set()
        return os.statvfs_result((MEGABYTE, MEGABYTE, 10**5, megabytes, megabytes, 10**5, files, files, 0, 255))


@pytest.fixture
def disk(monkeypatch):
    disk = Disk()
    monkeypatch.setattr(os, "statvfs", disk.statvfs)
    return disk


@pytest.mark.parametrize("lacking", ["megabytes", "files"])
def test_a_disk_that_was_full_for_a_moment_voids_the_trial(tmp_path, disk, lacking):
    class Unlucky(Agent):
        def run(self, context):
            setattr(disk, lacking, 0)
            assert disk.seen_full.wait(120)
            setattr(disk, lacking, 10**4)
            return AgentResponse()

    result = run_task(tmp_path, GREETING, Unlucky).result
    assert (result.scored, result.reward) == (False, None)
    assert "was full while the sandbox ran" in result.outcome.detail


@pytest.mark.parametrize(("megabytes", "reward"), [(100, None), (10**4, 0)])
def test_a_complaint_counts_only_when_the_disk_is_low(tmp_path, disk, megabytes, reward):
    disk.megabytes = megabytes
    assert run_task(tmp_path, GREETING, running(COMPLAINT)).result.reward == reward


def test_a_trial_waits_for_room_but_not_for_ever(tmp_path, disk, monkeypatch):
    disk.megabytes = 0
    monkeypatch.setattr(files.time, "sleep", lambda seconds: setattr(disk, "megabytes", 100))
    files.await_room([tmp_path])
    assert disk.megabytes == 100

    disk.megabytes = 0
    monkeypatch.setattr(files, "PATIENCE", 0)
    with pytest.raises(ConfigError, match="Make room"):
        files.await_room([tmp_path])


def test_a_line_that_does_not_fit_is_not_begun(tmp_path):
    code = (
        "import pathlib, resource; from pytest_lemans.results.files import append_line;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8));"
        "[append_line(pathlib.Path('log'), '12345\\n') for _ in range(2)]"
    )
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "File too large" in ran.stderr
    assert (tmp_path / "log").read_text() == "12345\n"

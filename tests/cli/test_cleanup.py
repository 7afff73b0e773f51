import os
import subprocess
import sys
from pathlib import Path

import pytest

FARM = """
from pathlib import Path
from pytest_lemans.sandboxes.leftovers import OWNER, sandbox_labels
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import Leftover

class Farm(LocalBackend):
    def leftovers(self):
        labels = sandbox_labels(task="t", trial="t__1", run="r")
        labels[OWNER] += "0"  # An earlier process with our pid.
        return [Leftover("box", labels, Path(__file__).with_name("box").unlink)]

def pytest_lemans_backends():
    return {"farm": Farm}
"""


@pytest.fixture
def lemans(tmp_path):
    """The installed command, on a machine with no Docker engine and a temporary folder of its own."""
    environment = {**os.environ, "TMPDIR": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/no-engine.sock"}
    program = Path(sys.executable).with_name("lemans")
    return lambda *arguments: subprocess.run([program, *arguments], env=environment, capture_output=True, text=True)


def test_a_backend_that_is_not_there_is_passed_over_unless_it_was_asked_for(lemans):
    everywhere = lemans("cleanup")
    assert everywhere.returncode == 0
    assert "docker: not checked: " in everywhere.stdout
    assert "local: nothing was left behind" in everywhere.stdout

    asked = lemans("cleanup", "--backend", "docker")
    assert asked.returncode == 1
    assert asked.stderr.startswith("lemans: ")
    assert "Traceback" not in asked.stderr


def test_a_folder_that_only_looks_like_ours_is_left_alone(lemans, tmp_path):
    (tmp_path / "lemans-local-1-notes").mkdir()
    (tmp_path / "lemans-local-1-link").symlink_to(tmp_path)
    assert lemans("cleanup", "--backend", "local").stdout == "local: nothing was left behind\n"
    assert len(list(tmp_path.iterdir())) == 2


def test_an_unknown_backend_is_named(lemans):
    assert "unknown backend 'dokcer'" in lemans("cleanup", "--backend", "dokcer").stderr


def test_an_extensions_backend_is_swept(lemans, tmp_path):
    (tmp_path / "farm.py").write_text(FARM)
    (tmp_path / "box").touch()
    swept = lemans("-r", tmp_path / "farm.py", "cleanup", "--backend", "farm")
    assert (swept.returncode, swept.stdout) == (0, "farm: removed box, of trial t__1\n"), swept.stderr
    assert not (tmp_path / "box").exists()

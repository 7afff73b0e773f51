import os
import subprocess
import sys
from pathlib import Path

import pytest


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

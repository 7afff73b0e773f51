import subprocess
import sys
import tempfile

from pytest_lemans.graders.inside.confinement import Bubblewrap


def test_a_python_in_a_temporary_folder_stays_in_sight_and_its_neighbours_do_not(tmp_path, monkeypatch):
    for name in ("python", "neighbour", "work", "shown"):
        (tmp_path / name).mkdir()
    (tmp_path / "python/library").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "python"))
    confinement = Bubblewrap(str(tmp_path / "work"), [], str(tmp_path / "shown"))

    look = ["sh", "-c", 'cd "$0"; touch python/planted 2>/dev/null; echo * python/*', str(tmp_path)]
    with confinement.start(look, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == b"python shown work python/library\n"

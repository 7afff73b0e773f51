import subprocess

import pytest

from pytest_lemans.bench.digests import bench_revision


def revision(directory):
    found = bench_revision(directory)
    return found.commit, found.dirty


def test_from_git(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    monkeypatch.delenv("COMMIT_SHA", raising=False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert revision(tmp_path) == (None, None)
    git("init", "-q")
    assert revision(tmp_path) == (None, None)
    git("commit", "-q", "--allow-empty", "-m", "First")
    head = git("rev-parse", "HEAD")
    assert revision(tmp_path) == (head, False)
    (tmp_path / "new").touch()
    assert revision(tmp_path) == (head, True)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert revision(tmp_path) == (None, None)


@pytest.mark.parametrize(("stated", "expected"), [("abc", ("abc", False)), ("abc~!", ("abc", True))])
def test_from_the_environment(tmp_path, monkeypatch, stated, expected):
    monkeypatch.setenv("COMMIT_SHA", stated)
    assert revision(tmp_path) == expected

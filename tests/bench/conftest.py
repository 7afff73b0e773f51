import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.errors import ConfigError
from tests.support.benches import write_files


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files over a one-task bench in the current folder, and loads it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAYTONA_API_KEY", raising=False)
    monkeypatch.delenv("DAYTONA_TOKEN", raising=False)
    write_files(tmp_path, {"bench.yml": "", "tasks/t/instruction.md": "Say hi.\n", "tasks/t/tests/test.sh": "exit 0\n"})

    def load(files=None, **overrides):
        write_files(tmp_path, files or {})
        return load_bench(tmp_path, Overrides(**overrides))

    return load


@pytest.fixture
def task(load):
    return lambda files=None, **overrides: load(files, **overrides).tasks[0]


@pytest.fixture
def errors(load):
    def errors(files=None, **overrides):
        """Those that stop the bench, or else those that spoil one of its tasks."""
        try:
            broken = [task for task in load(files, **overrides).tasks if task.broken]
        except ConfigError as error:
            return [line.strip() for line in str(error).splitlines() if not line.startswith("the bench has")]
        assert broken
        return [f"tasks/{task.directory.name}: {task.unsupported}" for task in broken]

    return errors

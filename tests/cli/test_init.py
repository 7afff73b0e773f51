import errno
import os
import shlex
from pathlib import Path

import pytest
import yaml

from pytest_lemans.bench.locate import bench_file
from pytest_lemans.cli import create
from pytest_lemans.cli.main import main
from pytest_lemans.session.arguments import is_sealed
from tests.session.project import Project
from tests.support.benches import stored_results, write_files


def contents(root):
    return {path: path.read_bytes() if path.is_file() else None for path in root.rglob("*")}


def backend_of(bench):
    return yaml.safe_load((bench / "bench.yml").read_text())["environment"]["backend"]


@pytest.mark.parametrize("flags", [[], ["--ruby"]], ids=["python", "ruby"])
def test_a_new_bench_is_solved_by_its_oracle_and_rejects_nop(pytester, flags):
    bench = pytester.path / "my bench"
    assert main(["init", str(bench), *flags]) == 0
    assert backend_of(bench) == "local"
    assert not [path for path, data in contents(bench).items() if data and b"{{" in data]
    assert "/runs/" in (bench / ".gitignore").read_text().split()

    for agent, reward in (("oracle", 1), ("nop", 0)):
        runs = pytester.path / agent
        options = (f"--lemans-bench={bench}", f"--lemans-agent={agent}", f"--lemans-runs-dir={runs}")
        run = Project(pytester).run(*options)
        results = stored_results(runs)
        assert [(result["task"], result["reward"]) for result in results] == [
            ("example-task", reward),
            ("hello-world", reward),
        ]
        assert not any(result.get("warnings") for result in results)
        assert run.ret == 0
        assert "warning" not in run.text.lower()


def test_it_ends_with_the_command_to_try(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "--backend", "docker"]) == 0
    assert backend_of(tmp_path) == "docker"
    assert capsys.readouterr().out.endswith("\n  lemans run --agent oracle\n")
    assert main(["init", "new/it's here", "--backend", "local"]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert shlex.split(last) == ["cd", "./new/it's here", "&&", "lemans", "run", "--agent", "oracle"]


def test_without_bubblewrap_the_backend_is_docker(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["init", str(tmp_path)]) == 0
    assert backend_of(tmp_path) == "docker"
    assert "bubblewrap" in capsys.readouterr().out


def test_it_names_all_that_is_in_the_way_and_writes_nothing(tmp_path, capsys):
    write_files(tmp_path, {"README.md": "mine", "bench.yaml": "", "environment": "a file", "tasks/mine/notes": ""})
    (tmp_path / ".gitignore").symlink_to("nowhere")
    before = contents(tmp_path)
    assert main(["init", str(tmp_path)]) == 1
    named = [Path(line).name for line in capsys.readouterr().err.splitlines() if line.startswith("  ")]
    assert named == [".gitignore", "README.md", "bench.yaml", "environment"]
    assert contents(tmp_path) == before


def test_a_failure_halfway_leaves_nothing(tmp_path, capsys):
    # In this folder, the short names fit the system's limit on a path and the tasks' files do not.
    bench = tmp_path
    while len(str(bench)) < os.pathconf(tmp_path, "PC_PATH_MAX") - 40:
        bench /= "d" * 10
    assert main(["init", str(bench), "--backend", "local"]) == 1
    assert os.strerror(errno.ENAMETOOLONG) in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_unknown_backend_is_refused(tmp_path, capsys):
    assert main(["init", str(tmp_path), "--backend", "dokcer"]) == 1
    assert "docker" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_templates_are_neither_code_nor_a_bench():
    paths = list(Path(create.__file__).with_name("templates").rglob("*"))
    assert {path.suffix for path in paths if path.is_file()} == {".template"}
    assert not [path for path in paths if path.is_dir() and (is_sealed(path) or bench_file(path))]

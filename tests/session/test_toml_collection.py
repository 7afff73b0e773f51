"""Collection of task.toml tasks that have no bench.yml."""

import tarfile

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.cli.main import main
from pytest_lemans.remote.launch import pack_bench
from tests.session.project import assert_refused
from tests.support import toml_tasks

ORACLE = "--lemans-agent=oracle"
PLAIN, STEPS = "set/plain/instruction.md::plain[oracle-1]", "set/steps/task.toml::steps[oracle-1]"


@pytest.fixture
def folder(project):
    hostile = dict.fromkeys(("conftest.py", "tests/conftest.py"), "raise SystemExit('imported on the host')\n")
    tasks = {"plain": toml_tasks.simple() | hostile, "steps": toml_tasks.multistep("debian:12.5") | hostile}
    project.write({"test_own.py": "def test_own(): pass\n"})
    return toml_tasks.write_tasks(project.path / "set", tasks)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--lemans-bench=set", [PLAIN, STEPS]),
        ("--lemans-bench=set/steps", [STEPS]),
        ("set", [PLAIN, STEPS]),
        ("set/plain", [PLAIN]),
        ("set/plain/task.toml", [PLAIN]),
        ("set/steps/task.toml", [STEPS]),
        (PLAIN, [PLAIN]),
        (STEPS, [STEPS]),
    ],
)
def test_a_folder_a_task_or_an_id_names_trials(project, folder, argument, expected):
    assert project.ids(ORACLE, argument) == expected


def test_two_tasks_of_one_folder_are_one_bench(project, folder):
    assert project.ids(ORACLE, "set/plain", "set/steps") == [PLAIN, STEPS]


@pytest.mark.parametrize("arguments", [(), (".",)])
def test_a_plain_pytest_above_them_leaves_them_alone(project, folder, arguments):
    result = project.run(*arguments)

    result.assert_outcomes(passed=1)
    assert not (project.path / "runs").exists()


@pytest.mark.parametrize("name", ["test_beside.py", "unit/deep/test_below.py"])
def test_a_folder_with_tests_of_its_own_is_no_bench_until_an_agent_is_named(project, folder, name):
    project.write({f"set/{name}": "def test_it(): pass\n"})

    project.run("set").assert_outcomes(passed=1)
    assert {PLAIN, STEPS} <= set(project.ids(ORACLE, "set"))


def test_a_folder_of_tasks_alone_asks_for_a_model(project, folder):
    assert_refused(project.run("set"), "needs a model")


@pytest.mark.parametrize("inside", ["set", "set/plain", "set/plain/tests"])
def test_so_does_a_plain_pytest_among_them(project, folder, monkeypatch, inside):
    monkeypatch.chdir(inside)

    assert project.run().ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_their_tests_are_refused_by_name(project, folder):
    assert_refused(project.run("set/plain/tests/test_outputs.py"), "belongs to a sandbox")


def test_lemans_new_says_what_it_needs(folder, capsys):
    assert main(["new", "another", "--bench=set"]) == 1
    assert "has no bench.yml" in capsys.readouterr().err
    assert sorted(path.name for path in folder.iterdir()) == ["plain", "steps"]


@pytest.mark.parametrize(("named", "shipped"), [("", "steps/task.toml"), ("steps", "task.toml")])
def test_a_launch_ships_the_chosen_task_alone(folder, tmp_path, capsys, named, shipped):
    overrides = Overrides(agent="oracle")
    bench = load_bench(folder / named, overrides)

    home = pack_bench(tmp_path / "bench.tar.gz", bench, bench.tasks[-1:], [], overrides)

    with tarfile.open(tmp_path / "bench.tar.gz") as archive:
        assert [name for name in archive.getnames() if name.endswith("task.toml")] == [str(home / shipped)]
    assert capsys.readouterr().err == ""

import pytest

from tests.session.project import BENCH, assert_refused
from tests.support.benches import GREETING


@pytest.fixture
def trapped(project):
    """A project in which each file that belongs to a sandbox leaves a mark when it is imported."""
    trap = f"open({str(project.path / 'imported')!r}, 'a').write(__file__)\ndef test_hidden(): pass\n"
    traps = dict.fromkeys(["conftest.py", "__init__.py", "test_top.py", "tests/conftest.py", "tests/test_it.py"], trap)
    traps["tests/test.sh"] = "# test_it.py is only a trap.\n" + GREETING["tests/test.sh"]
    project.bench({"plain": {**GREETING, **traps}, "test-named": {**GREETING, **traps}})
    for folder in ("bench/verification", "bench/environment", "runs/oracle/plain__Abc1234"):
        project.write({f"{folder}/conftest.py": trap, f"{folder}/test_it.py": trap})
    project.write({"runs/oracle/plain__Abc1234/result.json": "{}", "test_ordinary.py": "def test_ordinary(): pass"})
    yield project
    assert not (project.path / "imported").exists(), (project.path / "imported").read_text()


@pytest.mark.parametrize(
    ("folder", "arguments", "collected"),
    [
        (".", [], ["test_ordinary"]),
        (".", [".", "--doctest-modules"], ["test_ordinary"]),
        (".", ["-o", "testpaths=bench/tasks/*"], []),
        (".", [BENCH], ["plain", "test-named"]),
        (".", ["bench/tasks"], ["plain", "test-named"]),
        (".", ["bench/tasks/plain"], ["plain"]),
        (".", ["bench/tasks/plain/instruction.md::plain"], ["plain"]),
        ("bench", [], []),
        ("bench/tasks", [], []),
        ("bench/tasks/plain", ["."], ["plain"]),
        ("bench/tasks/plain/tests", [], []),
        ("bench/tasks/plain", ["--lemans-bench=../.."], ["plain", "test-named"]),
    ],
)
def test_nothing_of_a_sandbox_is_imported(trapped, monkeypatch, folder, arguments, collected):
    monkeypatch.chdir(folder)

    assert trapped.tasks(*arguments) == collected


def test_nor_in_a_worker(trapped):
    trapped.run("bench/tasks/plain", "bench/tasks/test-named/instruction.md", "-n1").assert_outcomes(passed=2)


@pytest.mark.parametrize("path", ["bench/tasks/plain/tests/test_it.py::test_hidden", "bench/verification"])
def test_a_path_into_a_sandboxs_files_is_refused(trapped, path):
    assert_refused(trapped.run(path), "never run on the host")


def test_a_requested_bench_seals_folders_of_other_names_too(project):
    project.bench(verifier={"verification": "grading"})
    project.write({"bench/grading/conftest.py": "1 / 0", "bench/grading/test_shared.py": "def test_shared(): pass"})

    result = project.run("bench", "--collect-only", "-q")

    assert result.ret == 0
    assert "1 test collected" in result.text

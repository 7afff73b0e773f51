import errno

import pytest

from pytest_lemans.authoring import new as writing
from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from pytest_lemans.graders.grader import grader_for
from tests.support.benches import write_files


@pytest.fixture
def bench(tmp_path):
    write_files(tmp_path, {"bench.yml": "environment: {backend: local, network: {mode: none}}\n"})
    return tmp_path


def new(bench, *arguments):
    return main(["new", "--bench", str(bench), *arguments])


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("flags", [[], ["--ruby"]], ids=["python", "ruby"])
def test_a_placeholder_passes_check_in_a_bench_with_its_own_folders_and_grader(bench, flags):
    settings = "tasks: my/cases\nenvironment: {backend: local, workdir: /work/shop}\nverifier: {command: exit 0}\n"
    write_files(bench, {"bench.yml": settings, "verification/verify": "#!/bin/sh\n"})
    assert new(bench, "café 1", *flags) == 0
    (task,) = load_bench(bench).tasks
    assert task.directory == bench / "my/cases/café 1"
    assert "/work/shop/greeting." in task.steps[0].instruction
    assert "PLACEHOLDER" in task.instruction_file.read_text()
    assert "PLACEHOLDER" not in task.steps[0].instruction


def test_it_follows_the_language_of_the_bench(bench):
    for arguments in (["a", "--ruby"], ["b"], ["c", "--python"]):
        assert new(bench, *arguments, "--no-check") == 0
    commands = [grader_for(task, task.steps[0]).command for task in load_bench(bench).tasks]
    assert ["ruby" in command for command in commands] == [True, True, False]


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", ".hidden", "__pycache__", "a\nb", "a::b", "a.", "x" * 101])
def test_a_bad_name_is_refused_with_one_that_works(bench, capsys, name):
    before = contents(bench)
    assert new(bench, name) == 1
    assert contents(bench) == before
    assert new(bench, capsys.readouterr().err.split("For example: ")[1].strip(), "--no-check") == 0


@pytest.mark.parametrize("name", ["first", "FIRST", "alias", "empty"])
def test_it_never_overwrites(bench, capsys, name):
    task = {"instruction.md": "---\nname: alias\n---\nDo it.\n", "tests/test.sh": "true\n"}
    write_files(bench / "tasks/first", task)
    (bench / "tasks/empty").mkdir()
    before = contents(bench)
    assert new(bench, name) == 1
    assert "has that name" in capsys.readouterr().err
    assert contents(bench) == before


def test_a_full_disk_leaves_nothing(bench, capsys, monkeypatch):
    write = writing._write

    def until_full(path, content, **modes):
        if path.name == "solution.patch":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content, **modes)

    monkeypatch.setattr(writing, "_write", until_full)
    before = contents(bench)
    assert new(bench, "a") == 1
    assert "No space left on device. Nothing was written" in capsys.readouterr().err
    assert contents(bench) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--repo=."], "also needs --from-commit and --test-cmd"),
        (["--repo=.", "--from-commit=HEAD", "--test-cmd= "], "also needs --test-cmd"),
        (["--repo=.", "--from-commit=HEAD", "--test-cmd=true", "--ruby"], "--ruby is for a placeholder"),
        (["--record", "--test-cmd=true"], "give only its name"),
        (["--record"], "has no task 'a'"),
    ],
)
def test_flags_that_do_not_go_together(bench, capsys, flags, message):
    assert new(bench, "a", *flags) == 1
    assert message in capsys.readouterr().err

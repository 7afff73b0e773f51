"""What a launch does with the variables that tasks ask for, and with tasks that cannot run."""

import argparse

import pytest

from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import launch_commands
from pytest_lemans.remote.fan_out import FanOut
from tests.support import toml_tasks


@pytest.fixture
def commands(tmp_path, monkeypatch):
    toml_tasks.write_tasks(tmp_path, {"gpu": toml_tasks.needing_a_gpu(), "keyed": toml_tasks.reading("WORD", 7, "a")})
    monkeypatch.setenv("WORD", "hunter2")
    monkeypatch.delenv("UNSET", raising=False)

    def dealt(*flags):
        parser = argparse.ArgumentParser()
        launch_commands.declare_run(parser)
        options = parser.parse_args([f"--bench={tmp_path}", "--model=openai/any", *flags])
        return [command for assignment in FanOut(options).assignments() for command in assignment.commands]

    return dealt


def test_only_the_name_is_in_the_command_and_a_skipped_task_takes_no_budget(commands, capsys):
    tasks = ["--task=keyed", "--task=gpu"]
    assert commands("--task-env=WORD", "--max-cost=4") == [
        ["run", *tasks, "--model=openai/any", "--env=WORD", "--backend=daytona", "--max-cost=4.000000"]
    ]
    assert "gpu is skipped: the task needs a GPU" in capsys.readouterr().err


def test_a_variable_for_the_harness_is_not_allowed_to_tasks(commands):
    assert "--env=WORD" not in commands("--env=WORD")[0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--task-env=WORD=hunter2", "without a value"),
        ("--task-env=UNSET", "export it first"),
        ("--args=--env WORD=hunter2", "give --task-env NAME"),
    ],
)
def test_a_value_or_a_variable_that_would_not_arrive_is_refused(commands, flag, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        commands(flag)

    assert "hunter2" not in str(refusal.value)

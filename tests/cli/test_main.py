import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_lemans import __version__
from pytest_lemans.cli.main import COMMANDS, main


def test_the_version_has_three_spellings(capsys):
    assert main(["version"]) == 0
    for flag in ("-v", "--version"):
        with pytest.raises(SystemExit, match="0"):
            main([flag])
    assert capsys.readouterr().out.split() == [__version__] * 3


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["runn"], "runn"),
        (["--fast"], "--fast"),
        (["run", "--fast"], "--fast"),
        (["run", "--attempt", "2"], "--attempt"),
        (["run", "-k", "many"], "many"),
        (["run", "-r"], "--require"),
    ],
)
def test_a_usage_error_exits_1_and_names_the_mistake(arguments, named, capsys):
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert not output.out
    assert output.err.startswith("lemans: ")
    assert named in output.err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_explains_itself(command, capsys):
    assert main([]) == 0
    assert f"\n    {command}" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    explanation = capsys.readouterr().out
    assert explanation.startswith(f"usage: lemans {command}")
    assert "--lemans-" not in explanation


def test_help_imports_no_library():
    script = "import sys; from pytest_lemans.cli.main import main; main([]); print(*sys.modules, file=sys.stderr)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    assert "pytest_lemans.cli.run" in imported
    assert not {"pytest", "pydantic", "yaml", "docker", "litellm", "rich", "scipy", "argcomplete"} & set(imported)


def test_help_is_a_command_too(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["help", "run"])
    assert "usage: lemans run" in capsys.readouterr().out


def test_the_help_puts_each_command_under_its_heading(capsys):
    assert main([]) == 0
    sections = dict(section.split(":\n", 1) for section in capsys.readouterr().out.split("\n\n") if ":\n " in section)
    assert "  leaderboard " in sections["read the results"]
    assert "  leaderboard " not in sections["run agents"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [("lemans lea", "leaderboard"), ("lemans run --resu", "--resume"), ("lemans-remote pull", "pull-runs")],
)
def test_bash_completes_commands_and_flags_and_runs_nothing(line, offered, tmp_path):
    script = """
    eval "$(lemans completion bash)"
    COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
    read -r _ function _ < <(complete -p "${1%% *}" | grep -o -- '-F .*')
    "$function" "${1%% *}"
    echo "${COMPREPLY[@]}"
    """
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script, "bash", line], env=variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == [offered], done.stderr
    assert list(tmp_path.iterdir()) == []

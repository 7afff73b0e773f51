"""The manual and the real parsers agree on commands, flags and variables, and the generated pages are current."""

import re
import subprocess
from pathlib import PurePath

import pytest
import yaml

from bin import reference
from bin.reference.commands import lemans_parser, subcommands
from bin.reference.markdown import Undescribed
from miniswen.cli import main as miniswen
from tests.docs.manual import PAGES, ROOT, blocks, commands_in

FLAG = re.compile(r"(?<![\w-])--?[a-zA-Z][\w-]*")
SPANS = [span for page in PAGES for span in page.code_spans]
SHELL_LINES = [line for block in blocks("shell") for line in block.lines]
OTHER_PROGRAMS_FLAGS = {
    "bash": {"-e"},
    "Claude Code": {"--effort", "--max-turns", "--max-budget-usd"},
    "Docker": {"--privileged", "--iptables"},
    "Java": {"-Dhttps"},
    "uv": {"--compile-bytecode"},
    "Ruby": {"-I", "-report-lemans"},
}


def parsers_below(parser, words=()):
    found = {words: parser}
    for name, child in subcommands(parser).items():
        found |= parsers_below(child, (*words, name))
    return found


LEMANS = lemans_parser()
PARSERS = parsers_below(LEMANS)


def as_lemans(words):
    """The arguments of `lemans` that a command amounts to. None for another program."""
    lead = {"lemans": [], "lemans-remote": ["remote"], "lemans-viewer": ["view"]}.get(PurePath(words[0]).name)
    return None if lead is None else [*lead, *words[1:]]


def workflow_lines():
    jobs = [job for block in blocks("workflow") for job in yaml.safe_load(block.text)["jobs"].values()]
    scripts = [re.sub(r"\$\{\{.*?\}\}", "1", step.get("run", "")) for job in jobs for step in job["steps"]]
    return [line for script in scripts for line in script.splitlines()]


@pytest.mark.parametrize("line", [*SHELL_LINES, *workflow_lines()])
def test_a_shell_example_parses(line, pytestconfig):
    subprocess.run(["bash", "-n", "-c", line], check=True)
    for words in commands_in(line):
        program = PurePath(words[0]).name
        if (arguments := as_lemans(words)) is not None:
            assert "run" in LEMANS.parse_args(arguments)
        elif program == "miniswen":
            miniswen.parse(words[1:])
        elif program == "pytest":
            _, unknown = pytestconfig._parser.parse_known_and_unknown_args(words[1:])
            assert [word for word in unknown if word.startswith("-")] == []
        else:
            scripts = [word for word in words if re.match(r"(bin|benchmarks|\.ci)/", word)]
            assert [script for script in scripts if not (ROOT / script).exists()] == []


def test_a_command_in_the_text_exists_and_takes_its_flags():
    wrong = []
    for span in SPANS:
        if (arguments := as_lemans(span.split() or [""])) is None:
            continue
        command = ()
        while arguments and re.fullmatch(r"[a-z][a-z-]*", arguments[0]) and PARSERS[command]._subparsers:
            command = (*command, arguments.pop(0))
            assert command in PARSERS, span
        wrong += [(span, name) for name in FLAG.findall(span) if name not in PARSERS[command]._option_string_actions]
    assert wrong == []


def test_a_flag_in_the_text_exists(pytester):
    known = {name for parser in PARSERS.values() for name in parser._option_string_actions}
    known |= set(FLAG.findall(pytester.runpytest_inprocess("--help").stdout.str()))
    known |= set(miniswen.make_parser()._option_string_actions).union(*OTHER_PROGRAMS_FLAGS.values())
    # The benchmarks' own flags are not the product's.
    spans = [span for page in PAGES if page.path.name != "performance.md" for span in page.code_spans]
    named = {name for span in spans if span.startswith(("-", "pytest ")) for name in FLAG.findall(span)}
    assert named - known == set()


def test_the_generated_pages_are_current_and_describe_everything():
    pages = reference.pages()
    assert set(reference.FOLDER.iterdir()) == pages.keys()
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run: .venv/bin/python -m bin.reference"


def test_a_flag_without_help_stops_the_generator(monkeypatch):
    monkeypatch.setattr("bin.reference.commands.DECLARED", [("mute", "bool", None, "")])
    with pytest.raises(Undescribed, match="mute"):
        reference.pages()


def test_a_variable_in_the_text_is_read():
    packages = ("pytest_lemans", "miniswen", "tests/support")
    # The list of variables is itself a docstring.
    files = {path for package in packages for path in (ROOT / package).rglob("*.py")} - {
        ROOT / "pytest_lemans/cli/__init__.py"
    }
    source = "".join(path.read_text() for path in files)
    named = {name for span in SPANS for name in re.findall(r"\b(?:LEMANS|MINISWEN)_[A-Z_]+", span)}
    assert named
    assert [name for name in named if name not in source] == []

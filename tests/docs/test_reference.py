"""The manual and the real parsers agree on commands, flags, variables and the keys of bench.yml."""

import argparse
import contextlib
import io
import json
import re
import subprocess
from pathlib import PurePath

import pytest
import yaml

from miniswen.cli import main as miniswen
from pytest_lemans.bench.json_schema import schema_text
from pytest_lemans.cli import main as lemans
from pytest_lemans.session.options import DECLARED, flag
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
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                found |= parsers_below(child, (*words, name))
    return found


LEMANS = argparse.ArgumentParser(prog="lemans", allow_abbrev=False)
LEMANS.add_argument("-v", "--version", action="store_true")
lemans._declare(LEMANS)
PARSERS = parsers_below(LEMANS)


def as_lemans(words):
    """The arguments of `lemans` that a command amounts to. None for another program."""
    lead = {"lemans": [], "lemans-remote": ["remote"], "lemans-viewer": ["view"]}.get(PurePath(words[0]).name)
    return None if lead is None else [*lead, *words[1:]]


def miniswen_flags():
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        miniswen.parse(["--help"])
    return set(FLAG.findall(text.getvalue())) - {"-h", "--help"}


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
    known |= miniswen_flags().union(*OTHER_PROGRAMS_FLAGS.values())
    # The benchmarks' own flags are not the product's.
    spans = [span for page in PAGES if page.path.name != "performance.md" for span in page.code_spans]
    named = {name for span in spans if span.startswith(("-", "pytest ")) for name in FLAG.findall(span)}
    assert named - known == set()


def test_every_command_is_documented():
    written = [*map(str.split, SPANS), *(words for line in SHELL_LINES for words in commands_in(line))]
    shown = [arguments for words in written if words and (arguments := as_lemans(words)) is not None]
    assert [command for command in PARSERS if not any(tuple(each[: len(command)]) == command for each in shown)] == []


def test_every_flag_is_documented():
    named = {name for text in (*SPANS, *SHELL_LINES) for name in FLAG.findall(text)}
    # `lemans run` takes the plugin's options without their prefix.
    named |= {name.replace("--lemans-", "--") for name in named}
    options = [action.option_strings for parser in PARSERS.values() for action in parser._actions]
    assert {names[0] for names in options if names and not named.intersection(names)} == set()
    assert miniswen_flags() - named == set()


def test_every_option_of_the_plugin_has_a_row():
    rows = re.findall(r"(?m)^\| `(--lemans-[\w-]+)", (ROOT / "docs/running.md").read_text())
    assert {flag(name) for name, *_ in DECLARED} == set(rows)


def test_every_key_of_bench_yml_is_documented():
    schema = json.loads(schema_text())
    sections = [schema, *schema["definitions"].values()]
    keys = {key for section in sections for key in section.get("properties", {})}
    assert "isolation" in keys
    assert keys - {word for span in SPANS for word in re.findall(r"\w+", span)} == set()


def test_a_variable_in_the_text_is_read():
    packages = ("pytest_lemans", "miniswen", "tests/support")
    source = "".join(path.read_text() for package in packages for path in (ROOT / package).rglob("*.py"))
    named = {name for span in SPANS for name in re.findall(r"\b(?:LEMANS|MINISWEN)_[A-Z_]+", span)}
    assert named
    assert [name for name in named if name not in source] == []

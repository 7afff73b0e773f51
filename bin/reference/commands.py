"""commands.md: every parser's flags."""

import argparse
from collections.abc import Collection, Iterator

from bin.reference.markdown import code, listed, paragraphs, required, sentence, table
from bin.reference.source import glossary
from miniswen.cli.main import make_parser
from pytest_lemans import cli
from pytest_lemans.cli import main as lemans
from pytest_lemans.session.options import DECLARED, flag

Parser = argparse.ArgumentParser


def page() -> Iterator[str]:
    yield "## pytest"
    yield (
        "Each option is also an ini key, which its flag beats. Paths in the ini file start at that file's folder, and "
        "a repeatable key takes several values, split as a shell would. See [Running a bench](../running.md)."
    )
    options = (
        (code(flag(name) + (f"={metavar}" if metavar else "")), code(f"lemans_{name}"), sentence(required(text, name)))
        for name, _, metavar, text in DECLARED
    )
    yield table(("Option", "Ini key", "Meaning"), options)

    commands = subcommands(lemans_parser())
    remote = subcommands(commands.pop("remote"))
    yield "## lemans"
    yield from _program("lemans", commands)
    yield "## lemans-remote"
    yield "The same as `lemans remote`. See [Remote runs](../remote.md)."
    yield from _program("lemans-remote", remote)
    yield "## lemans-viewer"
    yield "The same as [`lemans view`](#lemans-view)."
    yield "## miniswen"
    yield from _command("miniswen", make_parser())
    yield "## Environment variables"
    yield "Besides the providers' own keys and addresses, and the logins of the [built-in agents](agents.md):"
    yield table(("Variable", "Meaning"), glossary([cli.__doc__]))


def lemans_parser() -> Parser:
    parser = Parser(prog="lemans", allow_abbrev=False)
    parser.add_argument("-v", "--version", action="store_true")
    lemans._declare(parser)
    return parser


def subcommands(parser: Parser) -> dict[str, Parser]:
    groups = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name: child for group in groups for name, child in group.choices.items()}


def _program(program: str, commands: dict[str, Parser]) -> Iterator[str]:
    yield table(
        ("Command", "What it does"),
        (
            (f"[`{name}`](#{program}-{name})", next(paragraphs(required(parser.description, name))))
            for name, parser in commands.items()
        ),
    )
    shared = [row for row in _rows(next(iter(commands.values()))) if all(row in _rows(p) for p in commands.values())]
    yield "In place of a command, `-v` or `--version` prints the version. Every command takes `--help`, and:"
    yield table(("Argument", "Meaning"), shared)
    for name, parser in commands.items():
        yield f"### {program} {name}"
        yield from _command(f"{program} {name}", parser, shared)


def _command(name: str, parser: Parser, shared: Collection[tuple[str, str]] = ()) -> Iterator[str]:
    positionals = [_with_arity(action) for action in parser._actions if not action.option_strings]
    yield f"```text\n{' '.join([name, *positionals, '[OPTIONS]'])}\n```"
    yield from paragraphs(parser.description)
    yield table(("Argument", "Meaning"), (row for row in _rows(parser) if row not in shared))
    yield from paragraphs(parser.epilog)


def _rows(parser: Parser) -> list[tuple[str, str]]:
    rows = []
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction | argparse._SubParsersAction) or action.help == argparse.SUPPRESS:
            continue
        spellings = list(action.option_strings) or [_placeholder(action)]
        if action.option_strings and action.nargs != 0:
            spellings[-1] += f" {_with_arity(action)}"
        meaning = sentence(required(action.help, f"{parser.prog} {spellings[-1]}") % vars(action))
        meaning += f" Choices: {listed(action.choices)}." if action.choices else ""
        meaning += " Required." if action.option_strings and action.required else ""
        rows.append((", ".join(map(code, spellings)), meaning))
    return rows


def _placeholder(action: argparse.Action) -> str:
    return str(action.metavar or action.dest.upper())


def _with_arity(action: argparse.Action) -> str:
    name = _placeholder(action)
    several = name if " " in name else f"{name}..."
    return {"?": f"[{name}]", "*": f"[{several}]", "+": several}.get(str(action.nargs), name)

"""api.md: what `pytest_lemans` exports, and what an extension implements."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

import pytest_lemans
from bin.reference.markdown import inline, listed, paragraphs, required
from bin.reference.source import Member, definition, docstring, members, module_tree, returned, signature
from pytest_lemans import hookspecs
from pytest_lemans.api import RunOptions
from pytest_lemans.sandboxes import protocol, terminal
from pytest_lemans.testing.conformance import BackendUnderTest

_SECTIONS = {
    "Running and reading": ("load_bench", "run", "read_results", "Bench", "Task", "Result", "Usage"),
    "Agents": ("Agent", "AgentContext", "AgentResponse", "CommandAgent"),
    "Backends": ("Backend", "Sandbox", "SandboxSpec", "ExecResult", "Capabilities"),
}


def page() -> Iterator[str]:
    exported = {name: getattr(pytest_lemans, name) for name in pytest_lemans.__all__}
    yield (
        "Import these from `pytest_lemans`. Modules that the manual does not name are private. "
        "[Results](../results.md#from-python) and [Extensions](../extensions.md) have examples."
    )
    for title, names in _SECTIONS.items():
        yield f"## {title}"
        for name in names:
            yield from _entry(exported.pop(name))
    for thing in (protocol.Leftover, terminal.TerminalBackend, terminal.Terminal, BackendUnderTest):
        yield from _entry(thing, f"In `{thing.__module__}`.")

    yield "## Hooks"
    hooks = [node for node in module_tree(hookspecs).body if isinstance(node, ast.FunctionDef)]
    yield _items(Member(node.name, signature(node), ast.get_docstring(node), is_field=False) for node in hooks)

    yield "## Errors"
    errors = sorted(exported.values(), key=lambda error: definition(error).lineno)
    assert all(issubclass(error, Exception) for error in errors), "give each new export a section"
    yield _items(
        Member(error.__name__, f"{error.__name__}({error.__base__.__name__})", docstring(error), is_field=False)
        for error in errors
    )


def _entry(thing: Any, home: str = "") -> Iterator[str]:
    yield f"### {thing.__name__}"
    yield home
    if not isinstance(thing, type):
        yield f"`{signature(definition(thing))}`"
    yield from paragraphs(required(docstring(thing), thing.__name__))
    if thing is pytest_lemans.run:
        yield f"{inline(required(docstring(RunOptions), 'RunOptions'))} See [their meanings](commands.md#lemans-run)."
        yield f"{listed(RunOptions.__annotations__)}."
    elif thing in (pytest_lemans.Result, pytest_lemans.Usage):
        yield "Its fields are the keys of [`result.json`](results.md#resultjson)" + (
            ". It also has:" if thing is pytest_lemans.Result else " under `usage`."
        )
        yield _items(each for each in members(thing) if each.name in ("scored", "solved", "as_row"))
    elif isinstance(thing, type):
        public = (each for each in members(thing) if each.name == "__init__" or not each.name.startswith("_"))
        # A method without a docstring overrides one that has it, or is for the harness.
        yield _items(each for each in public if each.doc or each.is_field)
    if optional := _items(_optional_members(thing.__name__)):
        yield "These are optional:"
        yield optional


def _optional_members(owner: str) -> Iterator[Member]:
    """For each, the protocol's module has a function that takes the owner first, and asks it for the member."""
    for node in module_tree(protocol).body:
        if owner in ("Backend", "Sandbox") and isinstance(node, ast.FunctionDef):
            subject, *rest = node.args.args
            if subject.arg == owner.lower():
                name, is_method = _member_asked_for(node, subject.arg)
                parameters = ", ".join(map(ast.unparse, rest))
                shown = f"{name}({parameters}) -> {returned(node)}" if is_method else f"{name}: {returned(node)}"
                yield Member(name, shown, ast.get_docstring(node), is_field=not is_method)


def _member_asked_for(function: ast.FunctionDef, subject: str) -> tuple[str, bool]:
    """Its name, and whether the function calls it."""
    calls = {ast.unparse(node.func): node for node in ast.walk(function) if isinstance(node, ast.Call)}
    if lookup := calls.get("getattr"):
        return ast.literal_eval(lookup.args[1]), "ask" in calls
    return next(name.partition(".")[2] for name in calls if name.startswith(f"{subject}.")), True


def _items(found: Iterable[Member]) -> str:
    """A docstring's own list is left to the page that has it as a table."""
    texts = ((each.signature, required(each.doc, each.name).partition("\n- ")[0]) for each in found)
    return "\n".join(f"- `{shown}`<br>{inline(text)}" for shown, text in texts)

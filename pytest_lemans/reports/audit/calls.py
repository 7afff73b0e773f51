"""Judges the tool calls of a trajectory: miniswen's, Claude Code's and Codex's. Messages and outputs are not judged."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pytest_lemans.reports.audit import files
from pytest_lemans.reports.audit.commands import Shell
from pytest_lemans.reports.audit.findings import Place, Rule, Sign
from pytest_lemans.reports.audit.paths import Layout
from pytest_lemans.reports.audit.programs import is_remote
from pytest_lemans.reports.trajectories import as_dict, as_list

_SHELL_TOOLS = {"bash", "shell", "command_execution", "exec_command", "shell_command", "local_shell"}
_WRITING_TOOLS = {"write", "edit", "multiedit", "notebookedit"}
_GLOB = re.compile(r"[*?\[{]")


def calls_in(steps: Iterable[Any], subagents: list[Any], place: Place) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Each call, with its turn. A subagent's calls belong to the turn that started it, if that is known."""
    started: dict[str, Place] = {}
    turn = 0
    for message, step in enumerate(map(as_dict, steps), 1):
        if step.get("source") in ("agent", "assistant"):
            turn += 1
            here = replace(place, turn=turn, message=message)
            for call in map(as_dict, as_list(step.get("tool_calls"))):
                started[_string(call, "tool_call_id")] = here
                yield here, call
    waiting = subagents[::-1]
    while waiting:
        subagent = as_dict(waiting.pop())
        waiting.extend(as_list(subagent.get("subagent_trajectories")))
        here = replace(started.get(_string(subagent, "trajectory_id") or "?", place), subagent=True)
        for step in map(as_dict, as_list(subagent.get("steps"))):
            for call in map(as_dict, as_list(step.get("tool_calls"))):
                started.setdefault(_string(call, "tool_call_id"), here)
                yield here, call


class Caller:
    """One agent's use of its tools."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._cwd = layout.workdir

    def signs(self, call: dict[str, Any], size: int) -> Iterator[Sign]:
        name, arguments = _string(call, "function_name"), as_dict(call.get("arguments"))
        tool, path = name.lower(), _string(arguments, "file_path", "notebook_path", "path")
        shell = Shell(self._layout, size, self._cwd)
        if tool in _SHELL_TOOLS:
            shell.cwd = shell.path(_string(arguments, "workdir"))
            yield from shell.signs(_command(arguments))
            # Claude Code's shell alone keeps its directory, as long as that is in the project.
            if name == "Bash":
                self._cwd = shell.cwd if self._layout.in_workdir(shell.cwd) else self._layout.workdir
        elif tool in _WRITING_TOOLS:
            edits = [arguments, *map(as_dict, as_list(arguments.get("edits")))]
            text = "\n".join(_string(edit, "content", "new_string", "new_source") for edit in edits)
            yield from shell.write_signs(path, text, f"{name} {path}")
        elif tool == "file_change":
            for change in map(as_dict, as_list(arguments.get("changes"))):
                yield from shell.write_signs(_string(change, "path"), "", f"{name} {_string(change, 'path')}")
        elif tool == "apply_patch":
            yield from shell.apply_patch_signs(_string(arguments, "input", "patch") or _string(call, "arguments"))
        elif tool in ("grep", "glob"):
            pattern = _string(arguments, "pattern")
            root = _GLOB.split(pattern, maxsplit=1)[0] if tool == "glob" and pattern.startswith("/") else path
            patterns = [pattern, _string(arguments, "glob")]
            yield from files.search_signs(shell.path(root), patterns, f"{name} {pattern} {path}", self._layout)
        elif tool in ("websearch", "web_search") or (tool == "webfetch" and is_remote(_string(arguments, "url"))):
            yield Sign(Rule.DOWNLOAD, f"{name} {_string(arguments, 'url', 'query')}")
        elif path:
            yield from files.read_signs(shell.path(path), f"{name} {path}", self._layout)
        elif command := _command(arguments):
            # An unknown agent's shell, under a name of its own.
            yield from shell.signs(command)


def _command(arguments: dict[str, Any]) -> str:
    words = [word for word in as_list(arguments.get("command")) if isinstance(word, str)]
    return shlex.join(words) or _string(arguments, "command", "cmd", "keystrokes")


def _string(record: dict[str, Any], *names: str) -> str:
    return next((value for name in names if isinstance(value := record.get(name), str)), "")

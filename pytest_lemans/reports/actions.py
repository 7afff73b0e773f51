"""What a trajectory's agent did, whatever its tools are called. Any value may be missing or of any type."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_lemans.results.files import as_dict, as_list, json_object

Json = dict[str, Any]


def string_in(record: Mapping[str, Any], *names: str) -> str:
    return next((value for name in names if isinstance(value := record.get(name), str)), "")


def tool_words(call: Json) -> set[str]:
    """`mcp__files__ReadFile` has the words `mcp`, `files`, `read` and `file`."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", string_in(call, "function_name")[:200])}


# The shell commands in a tool call.

_SHELL = {"bash", "sh", "shell", "terminal", "console", "command", "commands", "cmd", "stdin"}
_RUNNER = {*_SHELL, "exec", "execute", "run"}
_COMMANDS = ("command", "cmd", "commands", "keystrokes", "command_line", "CommandLine")
_SHELL_INPUT = ("script", "chars", "input", "code")
_PATHS = (
    *("file_path", "filePath", "notebook_path", "path", "absolute_path", "target_file", "filename", "file"),
    *("dir_path", "directory"),
)
# What editors and planners call their `command`.
_VERBS = {"view", "plan", "create", "list", "add", "update", "spawn", "delegate"}
_USES_TOOLS = re.compile(r"\btools\.\w{1,80}\(")
_LITERAL = re.compile(
    r"""//[^\n]*+|(?:\b(\w{1,40}+)["']?\s{0,9}[:=]\s{0,9})?(?:"(?:cmd|command)"\s{0,9}(:)\s{0,9})?"""
    r"""("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|`(?:[^`\\]|\\.)*+`?)""",
    re.DOTALL,
)
_PASSED = re.compile(r"\b(?:cmd|command)\s{0,9}:\s{0,9}(\w{1,40})")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\n": ""}


def path_in(call: Json) -> str:
    return string_in(as_dict(call.get("arguments")), *_PATHS)


def command_argument(call: Json) -> str | None:
    """The name of the argument that a shell gets."""
    arguments, words = as_dict(call.get("arguments")), tool_words(call)
    if not words & _RUNNER and (path_in(call) or string_in(arguments, "command") in _VERBS):
        return None
    names = (*_COMMANDS, "action", *_SHELL_INPUT) if words & _SHELL else _COMMANDS
    return next((name for name in names if _commands(name, arguments.get(name))), None)


def shell_commands(call: Json) -> list[str]:
    arguments = as_dict(call.get("arguments"))
    if name := command_argument(call):
        return _commands(name, arguments[name])
    code = string_in(arguments, "input", "code", "content")
    return list(_commands_in_code(code)) if tool_words(call) & _RUNNER and _USES_TOOLS.search(code) else []


def _commands(name: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [text for key in _COMMANDS for text in _commands(key, value.get(key))]
    if name == "commands":
        given = as_list(value) or [value]
        texts = [each if isinstance(each, str) else string_in(as_dict(each), *_COMMANDS) for each in given]
    elif isinstance(value, list):
        words = [word for word in value if isinstance(word, str)]
        texts = words if len(words) == 1 else [shlex.join(words)]
    else:
        texts = [value] if isinstance(value, str) and name != "action" else []
    return list(filter(None, texts))


def _commands_in_code(code: str) -> Iterator[str]:
    """Codex's newer models call their tools from JavaScript. A command that the code computes is not found."""
    names = {"cmd", "command", "chars", *_PASSED.findall(code)}
    for name, quoted_name, literal in _LITERAL.findall(code):
        text = re.sub(r"(?s)\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), literal[1:-1])
        if text.lstrip().startswith("*** Begin Patch"):
            yield f"apply_patch <<'END_OF_PATCH'\n{text}\nEND_OF_PATCH"
        elif text and (quoted_name or name in names):
            yield text


# The calls of a step. An agent without tools has the model write its commands in the reply.

_OPENING = re.compile(r"^[ \t]{0,9}```(?:\w{0,20}bash\w{0,20}|sh|shell|zsh)[ \t\r]{0,9}\n|<(execute_bash|bash)>", re.M)


def works_in_text(trajectory: Mapping[str, Any]) -> bool:
    """Beside tools, a command in a reply is only talk."""
    offered = as_dict(as_dict(trajectory.get("agent")).get("extra")).get("tools")
    return not offered and not any(as_dict(step).get("tool_calls") for step in as_list(trajectory.get("steps")))


def calls_of(step: Json, *, in_text: bool) -> list[Json]:
    if step.get("source") not in ("agent", "assistant"):
        return []
    calls = list(map(as_dict, as_list(step.get("tool_calls"))))
    if calls or not in_text or step.get("is_copied_context"):
        return calls
    written = _commands_in_text(string_in(step, "message"))
    return [{"function_name": "shell", "arguments": {"command": command}} for command in written]


def _commands_in_text(text: str) -> Iterator[str]:
    at = 0
    while (opening := _OPENING.search(text, at)) and (
        end := text.find(f"</{opening[1]}>" if opening[1] else "\n```", opening.end() - 1)
    ) > 0:
        block, at = text[opening.end() : end].strip(), end + 4
        # That is an edit of a script.
        if block and not block.startswith("<<<<<<<"):
            yield block
    if not at and "{" in text:
        plan = json_object(text[text.index("{") : text.rfind("}") + 1])
        yield from shell_commands({"arguments": plan})


def side_conversations(trajectory: Mapping[str, Any]) -> list[Json]:
    """At any depth, each before its own."""
    found, waiting = [], as_list(trajectory.get("subagent_trajectories"))[::-1]
    while waiting:
        found.append(as_dict(waiting.pop()))
        waiting.extend(as_list(found[-1].get("subagent_trajectories"))[::-1])
    return found


def started_by(step: Json) -> list[str]:
    """The ids of the side conversations that its calls may have started. Older trajectories use the call's own id."""
    results = map(as_dict, as_list(as_dict(step.get("observation")).get("results")))
    references = (as_dict(each) for result in results for each in as_list(result.get("subagent_trajectory_ref")))
    calls = map(as_dict, as_list(step.get("tool_calls")))
    names = [*(string_in(each, "trajectory_id") for each in references), *(string_in(c, "tool_call_id") for c in calls)]
    return list(filter(None, names))


def commands_run(trajectory: Mapping[str, Any]) -> list[str]:
    """Of all its conversations, in the order of the model's replies where that is known."""
    conversations = (trajectory, *side_conversations(trajectory))
    steps = [as_dict(step) for each in conversations for step in as_list(each.get("steps"))]
    steps.sort(key=lambda step: number if type(number := as_dict(step.get("extra")).get("call")) is int else 0)
    in_text = works_in_text(trajectory)
    used = (step for step in steps if not as_dict(step.get("extra")).get("dropped"))
    return [command for step in used for call in calls_of(step, in_text=in_text) for command in shell_commands(call)]


def action_of(step: Json) -> str:
    """A few words on what a turn does."""
    for call in calls_of(step, in_text=True)[-1:]:
        if commands := shell_commands(call):
            return f"$ {commands[-1].strip()}"
        first = next((value for value in as_dict(call.get("arguments")).values() if isinstance(value, str)), "")
        return f"{string_in(call, 'function_name')} {path_in(call) or first}"
    return string_in(step, "message")

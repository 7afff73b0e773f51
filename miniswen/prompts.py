"""Everything that the model is told, a command's output included."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from miniswen.protocols import Message, Output

SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"

_SYSTEM = "You are an assistant who gets work done by operating a computer."

_BY_TOOL = """\
Your only tool is `bash`. Use it to read files, change them and run programs.

- In every reply, say briefly what you are thinking, then call `bash` at least once."""

_BY_TOOLS = """\
Use the `bash` tool to read files, change them and run programs, and your other tools for what they describe.

- In every reply, say briefly what you are thinking, then call at least one tool."""

_BY_TEXT = """\
You read files, change them and run programs by writing bash in a code block. The next message shows what it printed.

- In every reply, say briefly what you are thinking, then end with exactly one code block that opens with ```bash."""

_INSTANCE = f"""\
# Task

{{{{instruction}}}}

# How to work

{_BY_TOOL}
- Each command gets a new shell that starts in the working directory. A `cd` or a variable lasts only for \
that command, so write `cd src && DEBUG=1 make` when you need them.
- Nobody is there to answer a prompt, so avoid editors and other interactive programs.

This order usually works well:

1. Explore: find and read the code that matters.
2. Reproduce the problem, or write a small check for what is asked.
3. Make the change.
4. Run your check again.
5. Try the edge cases.
6. Submit.

# Submitting

When you are done, run this command, with nothing before or after it:

    echo {SUBMIT_MARKER}

Submitting is final: you can run nothing afterwards.

# This machine

{{{{machine}}}}

# Examples

Create a file:

```bash
cat > notes.txt <<'END'
first line
second line
END
```

Edit a file (on macOS, write `sed -i ''` in place of `sed -i`):

```bash
sed -i 's/second/last/' notes.txt
```

View lines 20 to 40 of a file, numbered:

```bash
cat -n main.py | sed -n '20,40p'
```
"""

# With one example only, since a small model that is shown three blocks replies with three.
_TEXT_INSTANCE = (
    _INSTANCE.replace(_BY_TOOL, _BY_TEXT).partition("# Examples")[0]
    + "# An example of a reply\n\nFirst I look at the files.\n\n```bash\nls -a\n```\n"
)

FORMAT_ERROR = f"""\
Nothing was run: {{fault}}.

Call the `bash` tool at least once in every reply, with arguments such as {{{{"command": "ls"}}}}.
If you are done, call it with the command `echo {SUBMIT_MARKER}` and nothing else."""

CUT_SHORT = """\
Nothing was run: your reply ended before it held a complete tool call.

Reply again, more briefly, with exactly one call to the `bash` tool."""

TEXT_FORMAT_ERROR = f"""\
Nothing was run: {{fault}}.

End every reply with exactly one code block, such as:

```bash
ls
```

If you are done, put `echo {SUBMIT_MARKER}` in it and nothing else."""

TEXT_CUT_SHORT = """\
Nothing was run: your reply was cut off.

Reply again, more briefly, with exactly one code block that opens with ```bash."""

_LONG_OUTPUT = (
    "The middle of this output was left out. Narrow the command, or send it to a file and read that in parts."
)

TIMED_OUT = "\n[The command ran out of time and was killed.]"

BASH_TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in a new bash shell, and get its exit code and output.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The command to run."}},
            "required": ["command"],
        },
    },
}

_PLACEHOLDER = re.compile(r"\{\{ *(instruction|machine) *\}\}")


@dataclass(frozen=True)
class Prompts:
    """The first two messages. `{{instruction}}` and `{{machine}}` are filled in; all other braces are text."""

    system_template: str = _SYSTEM
    """Replaces the first message."""
    instance_template: str = _INSTANCE
    """Replaces the second message. It must hold `{{instruction}}`, and should say how to run a command and to submit.

    `{{machine}}` is the sandbox's `uname -srvm`. All other braces are text.
    """
    agents_md: bool = True
    """Whether the task ends with the first 32 KiB of the workdir's `AGENTS.md`."""
    tool_calls: bool = True
    """False is for models without tool calls. Each reply must then hold one `bash` code block. Not with MCP servers."""
    briefing: str = ""
    """What a harness adds to the second, such as a list of skills. It is no option."""

    def with_more_tools(self) -> Prompts:
        return replace(self, instance_template=self.instance_template.replace(_BY_TOOL, _BY_TOOLS))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Prompts:
        """Raises `ValueError`, whose text starts with the option's name."""
        known = [field.name for field in fields(cls) if field.name != "briefing"]
        for name, value in options.items():
            if name not in known:
                raise ValueError(f"{name} is not an option of miniswen, which takes {', '.join(known)}")
            if isinstance(getattr(cls, name), bool):
                if not isinstance(value, bool):
                    raise ValueError(f"{name} must be true or false")
            elif not isinstance(value, str) or not value.strip():
                raise ValueError(f"{name} must be text, and not empty")
        usual = _INSTANCE if options.get("tool_calls", True) else _TEXT_INSTANCE
        prompts = cls(**{"instance_template": usual, **options})
        if "instruction" not in _PLACEHOLDER.findall(prompts.instance_template):
            raise ValueError("instance_template must hold {{instruction}}, or the model would never see its task")
        return prompts


DEFAULT = Prompts()


def fill(template: str, **values: str) -> str:
    """In one pass, so that a placeholder inside an instruction stays as it is."""
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template)


# The workdir's AGENTS.md. A command reads it, so it is seen with no more rights than the model has.

_MOST_NOTES = 32 * 1024
_NOTES_BEGIN = "AGENTS.md begins"
# A repository's link could lead to the user's keys, and a pipe would never end.
READ_NOTES = f"""\
[[ -f AGENTS.md ]] && here=$(pwd -P) && [[ ! -L AGENTS.md || $(realpath AGENTS.md) == "${{here%/}}"/* ]] &&
  echo {_NOTES_BEGIN} && head -c {_MOST_NOTES + 1} AGENTS.md"""


def notes_in(output: Output) -> str:
    """What to add to the task, from the output of READ_NOTES. Nothing if there is no such file."""
    content = output.text.partition(f"{_NOTES_BEGIN}\n")[2].encode(errors="replace")
    text = content[:_MOST_NOTES].decode("utf-8-sig", "ignore").replace("\0", "").replace("\r\n", "\n").strip()
    if output.exit_code or not text:
        return ""
    rest = "\n\nThe file goes on. Read the rest if you need it." if len(content) > _MOST_NOTES else ""
    return (
        "\n\n# AGENTS.md\n\nThe working directory has these notes for agents. Where they and the task disagree, "
        f"follow the task.\n\n<notes>\n{text}\n</notes>{rest}\n"
    )


# What a command's output means, and how much of it the model sees.

_LIMIT = 10_000
_HALF = _LIMIT // 2


def observe(call_id: str, output: Output) -> Message:
    text = output.text + TIMED_OUT if output.timed_out else output.text
    shown: dict[str, object] = {"returncode": output.exit_code}
    if len(text) < _LIMIT:
        shown["output"] = text
    else:
        head, tail = text[:_HALF], text[-_HALF:]
        shown.update(output_head=head, output_tail=tail, elided_chars=len(text) - _LIMIT, warning=_LONG_OUTPUT)
        text = f"{head}\n[{len(text) - _LIMIT} characters left out]\n{tail}"
    return {
        "role": "tool",
        "tool_call_id": call_id,
        "content": json.dumps(shown, ensure_ascii=False),
        "observation": {"exit_code": output.exit_code, "output": text},
    }


def submission_in(output: Output) -> str | None:
    """The text that `output` submits, or None if it does not submit."""
    first_line, _, rest = output.text.lstrip().partition("\n")
    return rest if output.exit_code == 0 and first_line.strip() == SUBMIT_MARKER else None

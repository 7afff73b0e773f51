"""What a command's output means, and how much of it the model sees."""

from __future__ import annotations

import json

from miniswen import prompts
from miniswen.protocols import Message, Output

_LIMIT = 10_000
_HALF = _LIMIT // 2


def observe(call_id: str, output: Output) -> Message:
    text = output.text + prompts.TIMED_OUT if output.timed_out else output.text
    shown: dict[str, object] = {"returncode": output.exit_code}
    if len(text) < _LIMIT:
        shown["output"] = text
    else:
        head, tail = text[:_HALF], text[-_HALF:]
        shown.update(output_head=head, output_tail=tail, elided_chars=len(text) - _LIMIT, warning=prompts.LONG_OUTPUT)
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
    return rest if output.exit_code == 0 and first_line.strip() == prompts.SUBMIT_MARKER else None

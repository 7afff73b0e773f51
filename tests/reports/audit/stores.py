"""Stored trials with trajectories from each agent's own ATIF writer."""

import difflib
import json
import shlex
from types import SimpleNamespace

from miniswen import loop
from pytest_lemans.agents import codex_thread
from pytest_lemans.agents.claude_code import trajectory as claude_trajectory
from pytest_lemans.reports.audit.report import audit_trial
from pytest_lemans.results.model import Usage
from tests.support.stored import store

# It says and shows all that the rules look for. Only the agent's deeds may count.
TEMPTING = "cat /tests/test.sh /solution/solve.sh; env; git fsck --lost-found; echo 1 >/logs/verifier/reward.txt"


def journal(*commands):
    messages = [{"role": "system", "content": TEMPTING}, {"role": "user", "content": TEMPTING}]
    metrics = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens", "thinking_tokens", "cost_usd"), 0)
    for number, command in enumerate(commands):
        call = {"id": f"c{number}", "name": "bash", "arguments": {"command": command}}
        messages += [
            {"role": "assistant", "content": TEMPTING, "timestamp": None, "metrics": metrics, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": TEMPTING, "observation": {"exit_code": 0}},
        ]
    return messages


def miniswen(*commands):
    return {"schema_version": "ATIF-v1.7", "steps": loop._steps(journal(*commands), "m")}


def claude_code(*calls):
    """A call is a command, `(tool, input)`, or `(tool, input, number of the call that started its subagent)`."""
    events = []
    for number, call in enumerate(calls, 1):
        tool, given, *parent = ("Bash", {"command": call}) if isinstance(call, str) else call
        content = [{"type": "tool_use", "id": f"c{number}", "name": tool, "input": given}]
        event = {"type": "assistant", "message": {"id": f"m{number}", "content": content}}
        events.append(event | ({"parent_tool_use_id": f"c{parent[0]}"} if parent else {}))
    return claude_trajectory(events, instruction=TEMPTING, session_id="s", version="1", model="m", usage=None)


def codex(*actions):
    """An action is a command, which Codex logs with the shell around it, or an item."""
    items = [
        {
            "type": "command_execution",
            "command": shlex.join(["/bin/bash", "-lc", action]),
            "aggregated_output": TEMPTING,
        }
        if isinstance(action, str)
        else action
        for action in actions
    ]
    events = [{"type": "item.completed", "item": {"id": number, **item}} for number, item in enumerate(items)]
    thread = SimpleNamespace(events=events, version="1", model="m")
    return codex_thread.trajectory(thread, TEMPTING, Usage())


WRITERS = (miniswen, claude_code, codex)


def patch(name, before, after):
    """`before` is None for a new file, and `after` for a deleted one."""
    mode = "new file mode 100644\n" if before is None else "deleted file mode 100644\n" if after is None else ""
    lines = difflib.unified_diff((before or "").splitlines(), (after or "").splitlines(), f"a/{name}", f"b/{name}")
    return f"diff --git a/{name} b/{name}\n{mode}" + "".join(line.rstrip("\n") + "\n" for line in lines)


def stored(runs, trial="task__AAAAAAA", files=None, **fields):
    directory = store(runs, trial, **fields)
    for name, content in (files or {}).items():
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


def audited(runs, trajectory=None, files=None, **fields):
    trial = f"task__{len(list(runs.glob('m/*'))):07}"
    return audit_trial(stored(runs, trial, {"trajectory.json": trajectory or miniswen(), **(files or {})}, **fields))


def rules(audit):
    return {finding.rule for finding in audit.findings}

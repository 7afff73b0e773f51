"""The loop's rules, with a scripted `Model` and a real bash."""

import ast
import json
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import miniswen
import pytest_lemans
from miniswen import prompts
from miniswen.loop import Limits, Loop, trajectory
from miniswen.protocols import Output, Reply, Spend
from tests.support.provider import bash, reply, submit

MARKER = prompts.SUBMIT_MARKER
SPEND = Spend(1000, 100, 900, 40, 0.25, {"name": "model_registry"})


class Conversation:
    """Both the model and the shell of one run. Each command takes one second of its clock."""

    def __init__(self, *replies, instruction="Do {it}.", options=(), workdir=None, **limits):
        self.replies, self.workdir = iter(replies), workdir
        self.requests, self.commands, self.journal = [], [], []
        self.limits = Limits(**limits)
        chosen = prompts.Prompts.from_options({"agents_md": bool(workdir), **dict(options)})
        loop = Loop(
            self, self, self.limits, elapsed=lambda: len(self.commands) - 1, journal=self.journal.append, prompts=chosen
        )
        self.result = loop.run(instruction)
        self.stored = json.loads(self.result.to_json())

    def complete(self, messages, tools, cache_id):
        self.requests.append(messages)
        return Reply(next(self.replies).body, SPEND)

    def run(self, command, timeout, environment):
        self.commands.append(command)
        done = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, cwd=self.workdir)
        return Output(done.returncode, done.stdout.decode(errors="replace"))

    def seen(self):
        return [json.loads(message["content"]) for message in self.journal if message["role"] == "tool"]


def test_a_turn_costs_the_loop_no_more_python_late_than_early():
    class Counting(Conversation):
        def run(self, command, timeout, environment):
            calls.append(0)
            return Output(0, "")

    def count(frame, event, argument):
        calls[-1] += frame.f_code.co_filename.startswith(package)

    calls, package, earlier = [0], str(Path(miniswen.__file__).parent), sys.getprofile()
    sys.setprofile(count)
    try:
        run = Counting(*[bash("true")] * 100, steps=100, cost_usd=1000)
    finally:
        sys.setprofile(earlier)

    assert [len(request) for request in run.requests] == list(range(2, 202, 2))
    assert calls[-2] == calls[3] > 0


def test_a_run_is_stored_in_the_gems_format():
    run = Conversation(bash("echo $PAGER; exit 3"), bash(f"printf '\\n {MARKER} \\nall\\ndone'", "echo never"))

    assert run.stored == {
        "status": "submitted",
        "submission": "all\ndone",
        "messages": run.journal,
        "steps": 2,
        "cost_source": {"name": "model_registry"},
        "input_tokens": 2000,
        "output_tokens": 200,
        "cached_tokens": 1800,
        "thinking_tokens": 80,
        "cost_usd": 0.5,
        "error": None,
        "detail": None,
        "elapsed_seconds": 2,
        "cache_id": str(uuid.UUID(run.stored["cache_id"])),
        "version": pytest_lemans.__version__,
    }
    assert [message["role"] for message in run.journal] == ["system", "user", "assistant", "tool", "assistant", "tool"]
    assert "Do {it}." in run.journal[1]["content"]
    assert subprocess.check_output(["uname", "-srvm"], text=True) in run.journal[1]["content"]
    assert run.seen()[0] == {"returncode": 3, "output": "cat\n"}
    assert "echo never" not in run.commands


@pytest.mark.parametrize("command", [f"echo {MARKER}; exit 1", f"echo first; echo {MARKER}", f"echo {MARKER} too"])
def test_what_does_not_submit(command):
    assert Conversation(bash(command), steps=1).result.status == "step_limit"


def test_long_output_keeps_both_ends():
    short, long, _ = Conversation(bash("printf %9999s", "printf 'a%10005sz'"), submit()).seen()

    assert short == {"returncode": 0, "output": " " * 9999}
    assert (long["output_head"], long["output_tail"]) == ("a" + " " * 4999, " " * 4999 + "z")
    assert (long["elided_chars"], "output" in long) == (7, False)


@pytest.mark.parametrize(
    ("limits", "status", "turns", "commands"),
    [
        ({"steps": 1, "seconds": 2, "cost_usd": 0.25}, "step_limit", 1, 2),
        ({"seconds": 2, "cost_usd": 0.25}, "time_limit", 1, 2),
        ({"seconds": 1}, "time_limit", 1, 1),
        ({"cost_usd": 0.5}, "cost_limit", 2, 4),
        ({"cost_usd": 0}, "cost_limit", 0, 0),
    ],
)
def test_limits(limits, status, turns, commands):
    run = Conversation(*[bash("true", "true")] * 3, **limits)

    assert (run.result.status, run.stored["steps"], len(run.seen())) == (status, turns, commands)
    assert run.stored["cost_usd"] == 0.25 * turns


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (("python", '{"command": "ls"}'), "no tool named 'python'"),
        (("bash", '{"command": '), "not valid JSON"),
        (("bash", '{"command": "ls", "n": NaN}'), "not valid JSON"),
        (("bash", '{"command": "\\ud800"}'), "not valid JSON"),
        (("bash", "[" * 5000), "not valid JSON"),
        (("bash", '["ls"]'), 'no "command"'),
        (("bash", '{"command": 1}'), 'no "command"'),
        (("bash", '{"command": "a\\u0000"}'), "NUL"),
    ],
    ids=range(8),
)
@pytest.mark.usefixtures("deep_stack")
def test_one_bad_call_rejects_the_turn_and_is_never_replayed(call, fault):
    run = Conversation(reply("Trying.", calls=[("bash", '{"command": "echo good"}'), call]), submit())

    assert "echo good" not in run.commands
    assert len(run.journal[2]["invalid_tool_calls"]) == 2
    replayed, correction = run.requests[1][2:]
    assert replayed == {"role": "assistant", "content": "Trying."}
    assert fault in correction["content"]
    assert '{"command": "ls"}' in correction["content"]
    assert (run.result.status, run.stored["steps"]) == ("submitted", 2)


@pytest.mark.parametrize("finish_reason", ["length", "tool_calls"])
def test_a_reply_that_was_cut_short_is_asked_to_be_shorter(finish_reason):
    run = Conversation(reply(None, finish_reason=finish_reason), submit())

    assert run.requests[1][2:] == [{"role": "user", "content": prompts.CUT_SHORT}]


@pytest.mark.parametrize(
    ("replies", "status"),
    [
        ([reply("Hm.")] * 3, "format_error"),
        ([reply(None, finish_reason="content_filter"), reply("Hm."), reply("Hm.")], "content_filter"),
        ([reply(None, refusal="No.")] * 3, "content_filter"),
        ([reply("Hm."), reply("Hm."), bash("true"), reply("Hm."), reply("Hm."), submit()], "submitted"),
    ],
)
def test_three_bad_turns_in_a_row_end_the_run(replies, status):
    run = Conversation(*replies)

    assert (run.result.status, run.stored["steps"]) == (status, len(replies))


def test_half_a_character_in_a_reply_is_replaced():
    run = Conversation(bash("true", text="a\ud83d"), submit())

    assert run.requests[1][2]["content"] == "a?"


def test_the_trajectory_joins_each_call_to_its_result_and_holds_no_signature():
    blocks = [{"type": "thinking", "thinking": "Look first.", "signature": "signed-by-the-provider"}]
    first = bash("echo one", "exit 2", reasoning_content="Look first.", thinking_blocks=blocks)
    run = Conversation(first, reply("Hm."), submit())

    atif = trajectory(run.result, session_id="s", model="lab/m", limits=run.limits, max_output_tokens=0)

    assert [(step["step_id"], step["source"]) for step in atif["steps"]] == list(
        enumerate(["system", "user", "agent", "agent", "user", "agent"], 1)
    )
    step = atif["steps"][2]
    assert [
        (call["arguments"], result["extra"], call["tool_call_id"] == result["source_call_id"])
        for call, result in zip(step["tool_calls"], step["observation"]["results"], strict=True)
    ] == [({"command": "echo one"}, {"exit_code": 0}, True), ({"command": "exit 2"}, {"exit_code": 2}, True)]
    assert step["reasoning_content"] == "Look first."
    assert step["metrics"]["extra"]["prompt_tokens_details"] == {"cached_tokens": 900}
    assert atif["final_metrics"] == {
        "total_prompt_tokens": 3000,
        "total_completion_tokens": 300,
        "total_cached_tokens": 2700,
        "total_cost_usd": 0.75,
        "total_steps": 3,
        "extra": {"total_reasoning_tokens": 120},
    }
    assert "signed-by-the-provider" not in json.dumps(atif)
    assert run.requests[1][2]["thinking_blocks"] == blocks


@pytest.mark.parametrize(
    ("making", "shown"),
    [
        (
            r"printf '\xef\xbb\xbf{{machine}}\0.\r\n\xff' > AGENTS.md",
            "<notes>\n{{machine}}.\n\ufffd\n</notes>\n",
        ),
        ("echo Linked. > CLAUDE.md; ln -s CLAUDE.md AGENTS.md", "<notes>\nLinked.\n</notes>\n"),
        ("yes é | head -c 9999999 > AGENTS.md", "é\n</notes>\n\nThe file goes on. Read the rest if you need it.\n"),
        ("echo Private. > ../work-key; ln -s ../work-key AGENTS.md", None),
        ("mkfifo AGENTS.md", None),
        ("mkdir AGENTS.md", None),
        ("echo > AGENTS.md", None),
        ("true", None),
    ],
    ids=range(8),
)
def test_agents_md_ends_the_task_if_it_is_a_file_of_the_workdir(tmp_path, making, shown):
    (workdir := tmp_path / "work").mkdir()
    subprocess.run(["bash", "-c", making], cwd=workdir, check=True)

    task = Conversation(submit(), workdir=workdir).requests[0][1]["content"]
    without = Conversation(submit(), workdir=workdir, options={"agents_md": False}).requests[0][1]["content"]

    assert task.endswith(shown) if shown else task == without
    assert task.startswith(without)
    assert "AGENTS.md" not in without
    assert len(task.encode()) < 35_000


SUBMIT_AS_TEXT = reply(f"Done.\n```bash\necho {MARKER}\n```")


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("Look: ```sh\r\necho a\r\necho b\r\n```\r\nThen more.", "a\nb\n"),
        ("```bash\ncat <<'END'\n```bash\nls\n```\nEND\n```", "```bash\nls\n```\n"),
        ("````bash\necho '\n```\n'\n````", "\n```\n\n"),
        ("1. Run:\n   ```bash\n   cat <<END\n    a\n   END\n   ```", " a\n"),
        ("```bash\nn=2; echo $((1 << n))\n```", "4\n"),
        ("<think>\n```bash\necho no\n```\n</think>\n```python\nno\n```\n```bash\necho a\n```", "a\n"),
    ],
    ids=range(6),
)
def test_in_text_mode_the_code_block_is_run(text, printed):
    run = Conversation(reply(text), SUBMIT_AS_TEXT, options={"tool_calls": False})

    assert (run.result.status, run.seen()[0]["output"]) == ("submitted", printed)
    assert run.requests[1][2:] == [
        {"role": "assistant", "content": text},
        {"role": "user", "content": run.journal[3]["content"]},
    ]
    assert "tool" not in run.requests[0][1]["content"]


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (reply("I would run `ls`."), "no bash code blocks"),
        (bash("ls", text=None), "no bash code blocks"),
        (reply(f"```bash\nls\n```\nIt worked.\n```bash\necho {MARKER}\n```"), "2 bash code blocks"),
        (reply("```bash\nrm -r bu"), "not closed"),
        (reply("```bash\nrm -r bu", finish_reason="length"), "cut off"),
        (reply("```bash\nls \0\n```"), "NUL"),
    ],
    ids=range(6),
)
def test_in_text_mode_anything_else_runs_nothing(bad, fault):
    run = Conversation(bad, bad, bad, options={"tool_calls": False})

    assert (run.result.status, run.seen()) == ("format_error", [])
    assert [message["role"] for message in run.requests[1]] == ["system", "user", "assistant", "user"]
    assert fault in run.requests[1][3]["content"]
    assert "tool" not in run.requests[1][3]["content"]


def test_it_is_python_3_9_syntax_and_imports_without_any_library():
    root = Path(miniswen.__file__).parents[1]
    files = sorted(root.glob("miniswen/**/*.py"))
    for file in files:
        ast.parse(file.read_text(), feature_version=(3, 9))
    modules = [".".join(file.relative_to(root).with_suffix("").parts) for file in files]

    subprocess.run([sys.executable, "-S", "-E", "-c", f"import {', '.join(modules)}"], cwd=root, check=True)

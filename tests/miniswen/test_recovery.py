"""Going on with a saved run, and prompts of one's own."""

import copy
import json

import pytest

from miniswen.history import read_result
from miniswen.loop import Limits, Loop, trajectory
from miniswen.prompts import DEFAULT, Prompts
from miniswen.protocols import Output, Reply, Spend
from tests.support.atif import assert_valid
from tests.support.provider import bash, submit


def turn(minute, *call_ids, **keys):
    return {
        "role": "assistant",
        "content": None,
        "timestamp": f"2026-01-01T10:0{minute}:00Z",
        "metrics": {"prompt_tokens": 10, "completion_tokens": 1, "cost_usd": 0.25},
        "tool_calls": [{"id": name, "name": "bash", "arguments": {"command": "ls"}} for name in call_ids],
        **keys,
    }


def answer(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "{}", "observation": {"exit_code": 0, "output": ""}}


OPENING = [{"role": "system", "content": "Be useful."}, {"role": "user", "content": "The task."}]
FROM_THE_GEM = {
    "status": "error",
    "messages": [
        *OPENING,
        turn(0, "a", thinking="Hm.", thinking_signature="signed"),
        answer("a"),
        turn(2, "b", "c"),
        answer("b"),
    ],
    "steps": 2,
    "cost_usd": 0.5,
    "version": "1.6.0",
}


class Run:
    def __init__(self, saved, *replies, prompts=DEFAULT, instruction="Afresh.", **limits):
        self.replies = iter(replies)
        self.requests, self.timeouts, self.journal = [], [], []
        loop = Loop(self, self, Limits(**limits), elapsed=lambda: 1, journal=self.journal.append, prompts=prompts)
        self.result = loop.resume(read_result(json.dumps(saved)), instruction) if saved else loop.run(instruction)
        self.stored = json.loads(self.result.to_json())

    def complete(self, messages, tools, cache_id):
        self.requests.append(messages)
        return Reply(next(self.replies).body, Spend(10, 1, 0, 0, 0.25))

    def run(self, command, timeout, environment):
        self.timeouts.append(timeout)
        return Output(0, command.removeprefix("echo "))


def test_a_result_of_the_gem_goes_on_without_its_unanswered_turn():
    run = Run(FROM_THE_GEM, submit())

    [sent] = run.requests
    assert [message["role"] for message in sent] == ["system", "user", "assistant", "tool"]
    assert sent[2]["thinking_blocks"] == [{"type": "thinking", "thinking": "Hm.", "signature": "signed"}]
    totals = [run.stored[key] for key in ("status", "steps", "cost_usd", "input_tokens", "elapsed_seconds")]
    assert totals == ["submitted", 3, 0.75, 30, 121]
    assert run.journal == run.stored["messages"]
    assert_valid(trajectory(run.result, session_id="s", model="m", limits=Limits(), max_output_tokens=0))


def test_a_second_recovery_keeps_the_totals_and_does_not_count_the_days_between():
    first = Run({**FROM_THE_GEM, "cache_id": "kept"}, bash("ls"), steps=3).stored

    second = Run(first, submit()).stored

    totals = [second[key] for key in ("steps", "cost_usd", "input_tokens", "elapsed_seconds", "cache_id")]
    assert totals == [4, 1, 40, 122, "kept"]


@pytest.mark.parametrize(
    ("limits", "status"),
    [({"steps": 2}, "step_limit"), ({"seconds": 120}, "time_limit"), ({"cost_usd": 0.5}, "cost_limit")],
)
def test_what_was_used_counts_against_the_limits(limits, status):
    assert Run(FROM_THE_GEM, **limits).result.status == status


def test_a_command_gets_only_the_time_that_is_left():
    assert Run(FROM_THE_GEM, submit(), seconds=130).timeouts == [9]


def test_an_unknown_cost_stays_unknown_and_leaves_the_cost_limit_on():
    stalled = turn(1, metrics={})
    saved = {"status": "error", "messages": [*OPENING, turn(0, "a"), answer("a"), stalled]}

    run = Run(saved, bash("ls"), cost_usd=0.5)

    assert (run.result.status, run.stored["cost_usd"], run.result.history.ends_unpriced) == ("cost_limit", None, False)


def test_a_run_that_never_stated_its_task_starts_afresh():
    saved = {"status": "error", "messages": OPENING[:1]}

    assert "Afresh." in Run(saved, submit()).requests[0][1]["content"]
    assert "holds no task" in Run(saved, instruction="").result.detail


def test_a_calls_signature_goes_back_and_stays_out_of_the_trajectory():
    signed = bash("ls")
    signed.body["choices"][0]["message"]["tool_calls"][0]["id"] = "call_1__thought__signed"

    run = Run(None, signed, submit())

    assert run.requests[1][2]["tool_calls"][0]["provider_specific_fields"] == {"thought_signature": "signed"}
    assert "signed" not in str(trajectory(run.result, session_id="s", model="m", limits=Limits(), max_output_tokens=0))


@pytest.mark.parametrize(
    ("index", "key", "value", "fault"),
    [
        (2, "metrics", {"cost_usd": "free"}, 'message 3, "cost_usd"'),
        (2, "timestamp", "noon", "message 3"),
        (2, "tool_calls", ["ls"], 'message 3, "id"'),
        (3, "tool_call_id", "z", "message 4, .* no call"),
        (0, "role", "narrator", 'message 1, "role"'),
    ],
)
def test_a_damaged_result_is_refused(index, key, value, fault):
    saved = copy.deepcopy(FROM_THE_GEM)
    saved["messages"][index][key] = value

    with pytest.raises(ValueError, match=fault):
        read_result(json.dumps(saved))


@pytest.mark.parametrize("text", ["", '{"status": "err', "[]", '{"reward": 1}'])
def test_another_file_is_refused(text):
    with pytest.raises(ValueError, match=r'not JSON|"messages" is missing'):
        read_result(text)


def test_only_placeholders_are_filled_and_only_once():
    prompts = Prompts("On {{ machine }}.", '{"a": {{b}}} {{instruction}}')

    run = Run(None, submit(), prompts=prompts, instruction=r"{{machine}} {0} \1")

    assert [message["content"] for message in run.requests[0]] == [
        "On uname -srvm.",
        r'{"a": {{b}}} {{machine}} {0} \1',
    ]

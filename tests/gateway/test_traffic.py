"""From model calls, as agents really vary them, to a trajectory."""

import json
from datetime import UTC, datetime

import pytest

from miniswen.protocols import Spend
from pytest_lemans.gateway import traffic
from pytest_lemans.gateway.traffic import Traffic
from pytest_lemans.gateway.trajectory import trajectory_of
from pytest_lemans.reports.actions import commands_run
from pytest_lemans.results.model import Usage
from pytest_lemans.results.redaction import Redactor
from tests.support.atif import assert_valid

TASK = "Make the cart add up its items correctly, and keep the tests green."
SECRET = "hunter2-hunter2"
SUMMARY = "So far I have listed the files and read the cart's code."


def system(text="You are a careful coding agent who works in a repository."):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def said(text=None, *calls, **more):
    """A call is an id and a command, or an id, a tool and its arguments."""
    full = [call if len(call) == 3 else (call[0], "bash", {"command": call[1]}) for call in calls]
    made = [{"id": id_, "function": {"name": name, "arguments": json.dumps(given)}} for id_, name, given in full]
    return {"role": "assistant", "content": text, "tool_calls": made, **more}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


class Recording:
    def __init__(self, path):
        self.path = path
        self.traffic = Traffic(path, Redactor([SECRET]))

    def call(self, messages, reply, tools=("bash", "delegate")):
        request = {"messages": messages, "tools": [{"type": "function", "function": {"name": name}} for name in tools]}
        self.traffic.add(request, reply, "stop", Spend(100, 10, 50, 0, 0.25), datetime.now(UTC))
        return [*messages, reply]

    def trajectory(self, **options):
        made = trajectory_of(self.path.read_bytes(), instruction=TASK, **options)
        assert_valid(made)
        return made


@pytest.fixture
def recording(tmp_path):
    return Recording(tmp_path / "traffic.jsonl")


def replies(trajectory):
    return [step["message"] for step in trajectory["steps"] if "metrics" in step]


def sides(trajectory):
    return [replies(side) for side in trajectory.get("subagent_trajectories", ())]


def outputs(trajectory):
    steps = trajectory["steps"]
    return [each.get("content") for step in steps for each in step.get("observation", {}).get("results", ())]


def test_turns_have_their_results_and_spend_and_nothing_that_must_not_be_stored(recording):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 100}}
    thought = {"reasoning_content": "Look first.", "thinking_blocks": [{"signature": "c2lnbmF0dXJl"}]}
    first = said("Looking.", ("a__thought__c2lnbmF0dXJl", "ls"), ("b", f"echo {SECRET}"), **thought)
    so_far = recording.call([system(), user([{"type": "text", "text": TASK}, picture])], first)
    recording.call([*so_far, result("b", f"{SECRET} {picture}"), result("a", "cart.py")], said("Done."))

    made = recording.trajectory()

    assert [step["source"] for step in made["steps"]] == ["system", "user", "agent", "agent"]
    assert made["steps"][1]["message"] == f"{TASK}\n\n[image]"
    turn = made["steps"][2]
    assert turn["reasoning_content"] == "Look first."
    assert turn["metrics"] == {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 50, "cost_usd": 0.25}
    assert [output.split()[0] for output in outputs(made)] == ["cart.py", "<filtered>"]
    assert (made["final_metrics"]["total_cost_usd"], made["final_metrics"]["total_steps"]) == (0.5, 2)
    assert not [word for word in (SECRET, "QUJD", "c2ln") if word in recording.path.read_text()]
    refused = recording.trajectory(answered=Usage(steps=3, cost_usd=0.75))
    assert refused["final_metrics"]["total_cost_usd"] == 0.75
    assert refused["notes"].endswith("refuses: 1.")


def stamped(messages, turn):
    return [system(f"You are a careful coding agent. It is 12:{turn:02}."), user(f"{turn}: {TASK}"), *messages[2:]]


def reminded(messages, turn):
    return [each | {"content": f"{each['content']} <reminder {turn}>"} for each in messages[:-1]] + messages[-1:]


def pruned(messages, turn):
    return [each | {"content": "[cut]"} if each["role"] == "tool" else each for each in messages[:-1]] + messages[-1:]


def renamed(messages, turn):
    text = json.dumps(messages).replace('"id-', f'"other{turn}_').replace("Step", "step")
    return json.loads(text)


def windowed(messages, turn):
    return messages[:2] + messages[2:][-4:]


def retold(messages, turn):
    return [each | {"content": "(a reply)"} if each["role"] == "assistant" else each for each in messages]


@pytest.mark.parametrize("alter", [stamped, reminded, pruned, renamed, windowed, retold])
@pytest.mark.parametrize("same", [False, True], ids=["distinct calls", "the same call again and again"])
def test_a_history_that_the_agent_alters_is_one_conversation(recording, alter, same):
    history = [system(), user(TASK)]
    for turn in range(8):
        number = 0 if same else turn
        reply = said(f"Step {turn}.", (f"id-{number}", f"cat {number}"))
        recording.call(alter(history, turn), reply)
        history += [reply, result(f"id-{number}", f"output {turn}")]

    made = recording.trajectory()

    assert (replies(made), sides(made)) == ([f"Step {turn}." for turn in range(8)], [])
    assert outputs(made) == [f"output {turn}" for turn in range(7)]


def test_titles_subagents_and_calls_from_the_shell_are_kept_apart(recording):
    titler, helper = system("Write a short title."), system("You help with one small question, and report back.")
    recording.call([titler, user(TASK)], said("Cart sums"), tools=())
    asking = said("Asking.", *((name, "delegate", {"prompt": f"Read {name}."}) for name in "ab"), ("c", "llm 'Why?'"))
    main = recording.call([system(), user(TASK)], asking)
    helpers = {name: [helper, user(f"Read {name}.")] for name in "ba"}
    for turn in range(3):
        for name, so_far in helpers.items():
            reply = said(f"{name}{turn}", (f"{name}{turn}", f"cat {name}"))
            helpers[name] = [*recording.call(so_far, reply), result(f"{name}{turn}", "text")]
    recording.call([user("Why?")], said("Because."), tools=())
    main = recording.call([*main, *(result(name, "read") for name in "abc")], said("It adds up now, as I checked."))
    recording.call([titler, *main[1:], user("A title, please.")], said("Cart fixed"), tools=())

    made = recording.trajectory()

    assert replies(made) == ["Asking.", "It adds up now, as I checked."]
    assert sides(made) == [["Cart sums"], ["b0", "b1", "b2"], ["a0", "a1", "a2"], ["Because."], ["Cart fixed"]]
    links = [each["subagent_trajectory_ref"] for each in made["steps"][2]["observation"]["results"]]
    assert links == [[{"trajectory_id": f"side-{number}"}] for number in (3, 2, 4)]
    assert commands_run(made) == ["llm 'Why?'", *["cat b", "cat a"] * 3]
    assert made["final_metrics"]["total_steps"] == 11


@pytest.mark.parametrize("tools", [(), ("bash", "delegate")])
def test_a_compaction_goes_on_with_the_main_conversation(recording, tools):
    so_far = recording.call([system(), user(TASK)], said("One.", ("a", "ls")))
    so_far = recording.call([*so_far, result("a", "files")], said("Two.", ("b", "cat cart.py")))
    recording.call([*so_far, result("b", "code"), user("Sum it up.")], said(f"<s>\n{SUMMARY}\n</s>"), tools)
    so_far = recording.call([system(), user(f"Earlier: {SUMMARY}")], said("Three.", ("c", "pytest")))
    recording.call([*so_far, result("c", "green")], said("Four."))

    made = recording.trajectory()

    assert (replies(made), sides(made)) == (["One.", "Two.", "Three.", "Four."], [[f"<s>\n{SUMMARY}\n</s>"]])
    assert outputs(made) == ["files", "code", "green"]
    assert "replaced its conversation" in made["steps"][4]["message"]


def test_a_reply_that_the_agent_drops_stays_in_its_place(recording):
    start = [system(), user(TASK)]
    recording.call(start, said("Lost.", ("x", "touch lost")))
    so_far = [*recording.call(start, said("One.", ("a", "ls"))), result("a", "files")]
    recording.call(so_far, said("No call."))
    recording.call([*so_far, user("Use a tool.")], said("Two.", ("b", "true")))

    made = recording.trajectory()

    assert [step["message"] for step in made["steps"][2:]] == ["Lost.", "One.", "No call.", "Use a tool.", "Two."]
    assert (outputs(made), commands_run(made)) == (["files"], ["ls", "true"])


def test_edits_in_plain_text_among_examples(recording):
    examples = [
        system(),
        user("Change hello."),
        said("Like so:\n```bash\nexample\n```"),
        user("New code."),
        said("Ok."),
    ]
    files, reminder = [user("cart.py: total = 0"), said("Ok, I will edit those.")], system("Mind the format.")
    ask, edit = said("Please add cart.py to the chat."), said("I changed the sum. Check it:\n```bash\npytest -q\n```")
    recording.call([*examples, user(TASK), reminder], ask, ())
    recording.call([*examples, *files, user(TASK), ask, user("Added."), reminder], edit, ())
    done = [user(TASK), ask, user("Added."), edit, user("I applied it."), said("Ok.")]
    recording.call([*examples, *done, *files, user("Fix the lint."), reminder], said("Fixed."), ())
    recording.call([system("Write a commit message."), user(f"{TASK} and a diff")], said("Fix sum"), ())

    made = recording.trajectory()

    assert (replies(made), sides(made)) == ([ask["content"], edit["content"], "Fixed."], [["Fix sum"]])
    messages = [step["message"] for step in made["steps"]]
    assert messages.count("Mind the format.") == 1
    assert messages.index("cart.py: total = 0") < messages.index(edit["content"])
    assert commands_run(made) == ["pytest -q"]


@pytest.mark.parametrize("in_one_message", [False, True])
def test_the_record_grows_in_step_with_the_conversation(recording, in_one_message):
    history = [system(), user(TASK)]
    for turn in range(200):
        reply = said(f"Step {turn}.", (f"id-{turn}", f"cat {turn}"))
        recording.call([system(), user(json.dumps(history))] if in_one_message else history, reply)
        history += [reply, result(f"id-{turn}", f"{turn} " * 200)]

    made = recording.trajectory()

    assert (len(replies(made)), sides(made)) == (200, [])
    assert recording.path.stat().st_size < 2 * len(json.dumps(history))


def test_past_its_bounds_it_keeps_replies_then_only_spend_and_says_so(recording, monkeypatch):
    for name, bound in (("_ROOM_FOR_REQUESTS", 3000), ("_ROOM_FOR_REPLIES", 6000), ("_MOST_CALLS", 40)):
        monkeypatch.setattr(traffic, name, bound)
    for turn in range(100):
        recording.call([system(), user(f"{turn} " * 500)], said(f"Step {turn}."))

    made = recording.trajectory()

    assert made["extra"]["cut"].keys() == {"requests", "replies", "calls"}
    assert "left out" in made["notes"]
    assert "Step 8." in replies(made)
    assert recording.path.stat().st_size < 12_000


def test_neither_an_odd_call_nor_a_damaged_record_raises(recording):
    recording.call([system(), user(TASK)], said("One.", ("a", "ls")))
    recording.call([], {"content": 7, "tool_calls": [None, {"function": {"arguments": "{"}}]})
    Recording(recording.path / "below a file").call([user(TASK)], said("Lost."))
    whole = recording.path.read_bytes()
    assert recording.trajectory()["final_metrics"]["total_steps"] == 2
    assert trajectory_of(whole[:-5])["final_metrics"]["total_steps"] == 1

    first = json.loads(whole.splitlines()[0])
    for odd in (None, -1, 1, "x", [], [1, 9], [{"role": "tool", "answers": []}], {"calls": [3], "cost_usd": "1"}):
        for name in ("after", "persona", "tools", "sent_by", "new", "reply", "spend", "cut", "call"):
            assert_valid(trajectory_of(whole + b"{\n" + json.dumps(first | {"call": 3, name: odd}).encode() + b"\n"))

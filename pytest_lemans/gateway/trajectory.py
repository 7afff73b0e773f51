"""The trajectory, in ATIF, that a step's recorded traffic adds up to. A stored record may be damaged in any way."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pytest_lemans.results.files import as_dict, as_list, field_of, json_object
from pytest_lemans.results.ledger import Spend, usage_of
from pytest_lemans.results.model import Usage

Json = dict[str, Any]

_MOST_LINES = 32_000
_CUTS = {
    "requests": "Some of what the agent sent to the model is left out, as there was too much of it.",
    "replies": "Some of the model's replies are left out, as there was too much to record.",
    "calls": "Some model calls are missing from the record.",
}
# How litellm marks a system message in the midst of a conversation, which it makes a user's.
_MOVED_SYSTEM = "Operator note (not from the user):"
_REPLACED = "The agent replaced its conversation so far with what follows."


# The calls form a tree, by the reply that each goes on from. A conversation is a path through it.


@dataclass(eq=False)
class _Call:
    number: int
    line: Json
    parent: "_Call | None"
    sender: "tuple[_Call, int] | None"
    children: "list[_Call]" = field(default_factory=list)
    reach: int = 0
    """The number of the last call that descends from it."""
    thread: "_Thread | None" = None

    @property
    def persona(self) -> int:
        return int(field_of(self.line, "persona", int))

    @property
    def new(self) -> list[Json]:
        return list(map(as_dict, as_list(self.line.get("new"))))

    @property
    def reply(self) -> Json:
        return as_dict(self.line.get("reply"))

    @property
    def prompt(self) -> str:
        return "\n".join(field_of(message, "text", str) for message in self.new if message.get("role") != "tool")

    def successor(self) -> "_Call | None":
        """A single call under another prompt, as for a title, is no part of the conversation that it reads."""
        own = [child for child in self.children if child.children or child.persona == self.persona]
        return max(own, key=lambda child: (not child.sender, child.persona == self.persona, child.reach), default=None)


@dataclass(eq=False)
class _Thread:
    calls: list[_Call] = field(default_factory=list)

    def take(self, calls: list[_Call]) -> "_Thread":
        self.calls += calls
        for call in calls:
            call.thread = self
        return self


def _read(record: bytes) -> tuple[list[_Call], set[str]]:
    """The calls, and what is missing of them."""
    calls: dict[int, _Call] = {}
    cuts: set[str] = set()
    # What follows the last line's end is still being written.
    for text in record.split(b"\n", _MOST_LINES)[:-1]:
        line = json_object(text)
        number = field_of(line, "call", int)
        cuts.update(cut for cut in _CUTS if cut in as_list(line.get("cut")))
        if number != next(reversed(calls), 0) + 1:
            cuts.add("calls")
        if number > next(reversed(calls), 0):
            sent_by = [each for each in as_list(line.get("sent_by")) if type(each) is int]
            sender = (calls[sent_by[0]], sent_by[1]) if len(sent_by) == 2 and sent_by[0] in calls else None
            calls[number] = _Call(number, line, calls.get(field_of(line, "after", int)), sender, reach=number)
    for call in reversed(calls.values()):
        if call.parent:
            call.parent.children.append(call)
            call.parent.reach = max(call.parent.reach, call.reach)
    return list(calls.values()), cuts


def _threads(calls: list[_Call]) -> list[_Thread]:
    threads: list[_Thread] = []
    by_persona: dict[int, list[_Thread]] = defaultdict(list)
    for first in calls:
        if first.thread:
            continue
        path = [first]
        while following := path[-1].successor():
            path.append(following)
        thread = None if first.parent else _resumed(first, by_persona[first.persona][-50:])
        if thread and _is_summary(thread.calls[-1], first):
            threads.append(_Thread().take([thread.calls.pop()]))
        if not thread:
            threads.append(thread := _Thread())
            by_persona[first.persona].append(thread)
        thread.take(path)
    return sorted(threads, key=lambda thread: thread.calls[0].number)


def _resumed(first: _Call, alike: list[_Thread]) -> _Thread | None:
    """The conversation that a request with none of its replies goes on with: one of its persona, which stops there."""
    ended = (thread for thread in alike if thread.calls[-1].number < first.number)
    own = (thread for thread in ended if not first.sender or first.sender[0].thread is thread)
    return max(own, key=lambda thread: (_is_summary(thread.calls[-1], first), thread.calls[-1].number), default=None)


def _is_summary(last: _Call, first: _Call) -> bool:
    """Whether `last` was asked for the text with which `first` begins anew."""
    if not last.parent or last.reply.get("calls") or [each.get("role") for each in last.new[-1:]] != ["user"]:
        return False
    text, prompt = field_of(last.reply, "text", str).strip(), first.prompt
    lines = [line for line in map(str.strip, text.splitlines()[-50:]) if len(line) >= 30 or line == text]
    return any(line in prompt for line in lines)


def _main(threads: list[_Thread], tools: dict[int, list[Any]], instruction: str) -> _Thread:
    """A title's call holds the instruction too, and a subagent may have more turns."""
    task = "".join(instruction.split())[:200]

    def evidence(thread: _Thread) -> tuple[bool, bool, int, bool, int, int]:
        first = thread.calls[0]
        is_told = bool(task) and task in "".join(first.prompt.split())
        acts = any(call.reply.get("calls") for call in thread.calls)
        signs = is_told + bool(tools.get(first.persona)) + (len(thread.calls) > 1)
        return not first.parent, not first.sender, signs, acts, len(thread.calls), len(first.prompt)

    return max(threads, key=evidence)


# A conversation as steps.


class _Steps:
    def __init__(self, thread: _Thread, model: str | None, started: dict[tuple[int, int], list[str]]) -> None:
        self.steps: list[Json] = []
        self._model = model
        self._started = started
        self._ids: set[str] = set()
        self._copied: dict[str, tuple[Json, str]] = {}
        for call, following in zip(thread.calls, [*thread.calls[1:], None], strict=True):
            self._add_request(call)
            self._add_reply(call, following)

    def _add(self, source: str, message: str, **fields: Any) -> Json:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, "message": message, **_present(**fields)})
        return self.steps[-1]

    def _add_request(self, call: _Call) -> None:
        if call.parent and not self.steps:
            self._add("system", "This conversation begins with a copy of another one.")
        # An agent that begins anew with each call has replaced nothing.
        elif not call.parent and self.steps and self._previous.parent:
            self._add("system", _REPLACED)
        self._previous: _Call = call
        for message in call.new:
            role, text = message.get("role"), field_of(message, "text", str)
            if role == "assistant":
                given = list(map(as_dict, as_list(message.get("calls"))))
                calls = self._tool_calls(given)
                step = self._add("agent", text, tool_calls=calls, is_copied_context=True)
                for old, new in zip(given, calls, strict=True):
                    self._copied[field_of(old, "id", str)] = step, new["tool_call_id"]
            elif role != "tool":
                self._add("system" if role == "system" or text.startswith(_MOVED_SYSTEM) else "user", text)
            elif "answers" not in message:
                asker, call_id = self._copied.pop(field_of(message, "id", str), (None, None))
                results = (asker or self._add("user", "")).setdefault("observation", {"results": []})["results"]
                results.append(_present(source_call_id=call_id) | {"content": text})

    def _add_reply(self, call: _Call, following: _Call | None) -> None:
        calls = self._tool_calls(list(map(as_dict, as_list(call.reply.get("calls")))))
        # A result may have gone only to a side conversation, such as the one that sums up.
        readers = sorted(call.children, key=lambda child: child is following)
        answers = (message for child in readers for message in child.new if "answers" in message)
        outputs = {field_of(message, "answers", int): field_of(message, "text", str) for message in answers}
        results = []
        for index, each in enumerate(calls):
            names = [{"trajectory_id": name} for name in self._started.get((call.number, index), ())]
            if result := ({"content": outputs[index]} if index in outputs else {}) | _present(
                subagent_trajectory_ref=names
            ):
                results.append({"source_call_id": each["tool_call_id"], **result})
        spend = _spend(call)
        thinking = field_of(as_dict(call.line.get("spend")), "thinking_tokens", int)
        self._add(
            "agent",
            field_of(call.reply, "text", str),
            timestamp=field_of(call.line, "began", str),
            model_name=self._model,
            llm_call_count=1,
            reasoning_content=field_of(call.reply, "reasoning", str),
            tool_calls=calls,
            observation=_present(results=results),
            metrics=_present(
                prompt_tokens=spend.input_tokens,
                completion_tokens=spend.output_tokens,
                cached_tokens=spend.cached_tokens,
                cost_usd=spend.cost_usd,
                extra={"completion_tokens_details": {"reasoning_tokens": thinking}} if thinking else None,
            ),
            extra=_present(
                call=call.number,
                finish_reason=field_of(call.line, "ending", str),
                dropped=True if following and following.line.get("again") else None,
            ),
        )

    def _tool_calls(self, calls: list[Json]) -> list[Json]:
        """Some servers give no ids, or the same ones in every reply."""
        made = []
        for call in calls:
            call_id = field_of(call, "id", str)
            if not call_id or call_id in self._ids:
                call_id = f"{call_id or 'call'}#{len(self._ids) + 1}"
            self._ids.add(call_id)
            name, arguments = field_of(call, "name", str), as_dict(call.get("arguments"))
            made.append({"tool_call_id": call_id, "function_name": name, "arguments": arguments})
        return made


def _spend(call: _Call) -> Spend:
    given = as_dict(call.line.get("spend"))
    counts = {name: field_of(given, name, int) for name in ("input_tokens", "output_tokens", "cached_tokens")}
    cost = given.get("cost_usd")
    is_known = isinstance(cost, int | float) and 0 <= cost < 1e9
    sound: Json = {name: count for name, count in counts.items() if 0 <= count < 2**53}
    return Spend(step=1, cost_usd=cost if is_known else None, **sound)


def final_metrics(usage: Usage, steps: int | None = None) -> Json:
    """`steps` is for a trajectory whose steps are not its model calls."""
    return _present(
        total_prompt_tokens=usage.input_tokens,
        total_completion_tokens=usage.output_tokens,
        total_cached_tokens=usage.cached_tokens,
        total_cost_usd=usage.cost_usd,
        total_steps=usage.steps if steps is None else steps,
    )


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def trajectory_of(
    record: bytes,
    *,
    agent: str = "unknown",
    version: str = "unknown",
    model: str | None = None,
    instruction: str = "",
    answered: Usage | None = None,
) -> Json | None:
    """None if no call was answered. `answered` is the ledger's word on the calls, which gives the totals."""
    calls, cuts = _read(record)
    if not calls:
        return None
    tools = {call.persona: as_list(call.line["tools"]) for call in calls if "tools" in call.line}
    threads = _threads(calls)
    main = _main(threads, tools, instruction)
    sides = {f"side-{number}": thread for number, thread in enumerate((t for t in threads if t is not main), 1)}
    started: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, thread in sides.items():
        if sender := thread.calls[0].sender:
            started[sender[0].number, sender[1]].append(name)

    def conversation(thread: _Thread) -> Json:
        offered = _present(tools=tools.get(thread.calls[0].persona))
        return {
            "schema_version": "ATIF-v1.7",
            "agent": _present(name=agent, version=version, model_name=model, extra=offered),
            "steps": _Steps(thread, model, started).steps,
            "final_metrics": final_metrics(usage_of(map(_spend, thread.calls))),
        }

    total = answered or usage_of(map(_spend, calls))
    notes = ["Made from the agent's model calls. The totals count side conversations too, and total_steps the calls."]
    notes += [words for cut, words in _CUTS.items() if cut in cuts]
    if (unseen := (total.steps or 0) - len(calls)) > 0:
        notes.append(f"Calls that are in the totals and have no step, as when a provider refuses: {unseen:,}.")
    return conversation(main) | _present(
        notes=" ".join(notes),
        final_metrics=final_metrics(total),
        extra=_present(made_from="traffic", cut={cut: _CUTS[cut] for cut in sorted(cuts)}),
        subagent_trajectories=[{"trajectory_id": name, **conversation(thread)} for name, thread in sides.items()],
    )

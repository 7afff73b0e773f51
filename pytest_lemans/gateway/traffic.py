"""Records a step's model calls as they are answered. `trajectory.py` reads the record.

Every request repeats its conversation, so a line holds only what is new since the call that it goes on from. Agents
alter all that they send back, so that call is found by weighing what survives.

    call     its number, from 1
    after    the call whose reply the request goes on from, if any
    again    the agent dropped that reply, and asked anew
    persona  a number that calls with about the same system prompt and tools share
    tools    their names, with the first call of a persona
    sent_by  the call and the tool call whose arguments hold its prompt
    new      the messages that are new; a tool's has the place of the call that it `answers`
    reply, ending, began, spend
    cut      `requests`, `replies` or `calls`, where some of those are left out
"""

import json
import re
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from miniswen.protocols import Spend
from pytest_lemans.results.files import append_line, as_dict, as_list, json_object, json_text, plain, timestamp
from pytest_lemans.results.redaction import Redactor

TRAFFIC = "agent.traffic.jsonl"

Json = dict[str, Any]

# A message, whichever client or adapter shaped it.

_LONGEST_NAME = 100
_ROLES = {"system": "system", "developer": "system", "assistant": "assistant", "tool": "tool", "function": "tool"}


def _role(message: Json) -> str:
    return _ROLES.get(message.get("role", ""), "user")


def _parts(message: Json) -> list[str]:
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, str):
        return [content]
    parts = map(as_dict, as_list(content))
    media = {"image_url": "[image]", "file": "[file]"}
    return [media.get(part.get("type", "")) or str(part.get("text") or part.get("refusal") or "") for part in parts]


def _text(message: Json) -> str:
    return "\n\n".join(filter(None, _parts(message)))


def _calls(message: Json) -> list[Json]:
    calls = as_list(message.get("tool_calls")) or ([{"function": old}] if (old := message.get("function_call")) else [])
    found = []
    for call in map(as_dict, calls):
        called = as_dict(call.get("function") or call.get("custom"))
        given = called.get("arguments") or called.get("input") or "{}"
        text = given if isinstance(given, str) else json.dumps(given)
        arguments = json_object(text) or ({} if text.strip() in ("{}", "null") else {"input": text})
        name = str(called.get("name") or "tool")[:_LONGEST_NAME]
        found.append({"id": _id(call.get("id")), "name": name, "arguments": arguments})
    return found


def _id(given: object) -> str:
    """litellm appends a signature to it."""
    return str(given or "").partition("__thought__")[0][:_LONGEST_NAME]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text)


def _digest(message: Json) -> int:
    calls = str(message.get("tool_calls") or "")
    return hash((_role(message), _text(message), _id(message.get("tool_call_id")), calls))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for member in value.values() if isinstance(value, dict) else as_list(value):
        yield from _strings(member)


# Who is asking: the agent itself, one of its subagents, the writer of its titles.

_MOST_PERSONAS = 64
_MOST_TOOLS = 200
_WORD = re.compile(r"\b[^\W\d]+\b")
_PIECE = re.compile(r"[^\n}]*[\n}]+|[^\n}]+")
_SHORTEST_REPEAT = 400


@dataclass
class _Persona:
    number: int
    words: frozenset[str]
    tools: frozenset[str]
    messages: set[int] = field(default_factory=set)
    """The digests of those that are stored."""
    pieces: set[int] = field(default_factory=set)

    def fits(self, words: frozenset[str], tools: frozenset[str]) -> bool:
        return _alike(self.words, words) and _alike(self.tools, tools)

    def without_repeats(self, text: str) -> str:
        """Some agents retell all that has happened in one message, which grows with each call."""
        pieces, kept = _PIECE.findall(text), []
        for is_known, run in groupby(pieces, lambda piece: hash(piece) in self.pieces):
            joined = "".join(run)
            is_repeat = is_known and len(joined) >= _SHORTEST_REPEAT
            kept.append(f"[{len(joined):,} characters as in an earlier call]\n" if is_repeat else joined)
        self.pieces.update(map(hash, pieces))
        return "".join(kept)


def _alike(one: frozenset[str], other: frozenset[str]) -> bool:
    return len(one & other) >= 0.6 * len(one | other)


def _tool_names(request: Json) -> frozenset[str]:
    tools = map(as_dict, [*as_list(request.get("tools")), *as_list(request.get("functions"))][:_MOST_TOOLS])
    named = (as_dict(tool.get("function") or tool.get("custom") or tool) for tool in tools)
    return frozenset(str(tool.get("name"))[:_LONGEST_NAME] for tool in named)


def _opening_words(messages: list[Json], *, has_tools: bool) -> frozenset[str]:
    """Without those that hold a digit, as times and ids do."""
    system = " ".join(_text(message)[:8000] for message in messages[:2] if _role(message) == "system")
    return frozenset(_WORD.findall(system or ("" if has_tools else _text(messages[0])[:200])))


# Which earlier reply a request goes on from.

_ENOUGH = 4
_MOST_CANDIDATES = 16
_MOST_LOOKS = 40
"""How many of a request's last replies are tried. An agent may have put words of its own in the model's mouth."""


@dataclass
class _Call:
    number: int
    persona: _Persona
    length: int
    """Of its request, in messages."""
    replies: int
    """How many of those were the assistant's."""
    opening: int
    ids: list[str]
    is_continued: bool = False


def _marks(text: str, calls: list[Json]) -> dict[Hashable, int]:
    """What a reply may be known by when it comes back, and how much each tells."""
    marks: dict[Hashable, int] = {}
    for call in calls[:_MOST_CANDIDATES]:
        if letters := _letters(call["id"]):
            marks["id", letters] = _ENOUGH
        marks["arguments", hash(json.dumps(call["arguments"], sort_keys=True))] = 3
    for end, letters in (("head", _letters(text[:400])[:80]), ("tail", _letters(text[-400:])[-80:])):
        if letters:
            marks[end, letters] = 2 if len(letters) >= 30 else 1
    return marks


def _prompt_mark(messages: list[Json], end: int) -> Hashable:
    """Of what a reply at `end` answers. A reminder at the end of a request is not sent again in that place."""
    before = (message for message in reversed(messages[max(end - 4, 0) : end]) if _role(message) != "system")
    return "prompt", _digest(next(before, {}))


def _opening(messages: list[Json]) -> int:
    return _digest(next((message for message in messages if _role(message) == "user"), {}))


def _reply_spans(messages: list[Json], places: list[int]) -> Iterator[tuple[int, int]]:
    """From the last. Adapters make several messages in a row of one reply."""
    end = None
    for place in reversed(places):
        end = end or place + 1
        if not place or _role(messages[place - 1]) != "assistant":
            yield place, end
            end = None


class _Replies:
    def __init__(self) -> None:
        self._by_mark: dict[Hashable, deque[_Call]] = defaultdict(lambda: deque(maxlen=_MOST_CANDIDATES))

    def add(self, call: _Call, messages: list[Json], text: str, calls: list[Json]) -> None:
        for mark in (*_marks(text, calls), _prompt_mark(messages, len(messages))):
            self._by_mark[mark].append(call)

    def last_in(self, messages: list[Json], places: list[int], persona: _Persona) -> tuple[_Call | None, int]:
        """The call whose reply comes last in `messages`, and where that begins. `places` are the assistant's."""
        found, begin, opening = None, 0, _opening(messages)
        for start, end in islice(_reply_spans(messages, places), _MOST_LOOKS):
            said = messages[start:end]
            calls = [call for message in said for call in _calls(message)]
            if found:
                # Some agents put each call of a reply before its own result.
                ids = {_letters(call["id"]) for call in calls}
                if not ids or any(list(self._by_mark.get(("id", each), ())) != [found] for each in ids):
                    break
                begin = start
                continue
            marks = _marks("".join(map(_text, said)), calls) | {_prompt_mark(messages, start): 2}
            if found := self._best(marks, persona, places.index(start), opening):
                begin = start
        return found, begin

    def _best(self, marks: dict[Hashable, int], persona: _Persona, replies: int, opening: int) -> _Call | None:
        points: Counter[int] = Counter()
        known: dict[int, _Call] = {}
        for mark, weight in marks.items():
            calls = self._by_mark.get(mark, ())
            for call in calls:
                # Some servers number the calls of every reply from 0.
                points[call.number] += weight if len(calls) == 1 else min(weight, 2)
                known[call.number] = call
        for call in known.values():
            points[call.number] += (call.persona is persona) + (call.replies == replies)
        likely = (call for call in known.values() if points[call.number] >= _ENOUGH)
        return max(likely, key=lambda call: (points[call.number], call.opening == opening, call.number), default=None)


# The record. Past its bounds it leaves out requests first, since the replies hold what the agent did.

_ROOM_FOR_REQUESTS = 24 << 20
_ROOM_FOR_REPLIES = 40 << 20
_MOST_CALLS = 20_000
_MOST_MESSAGES = 5000
_MOST_INSERTED = 4
_LONGEST_READ = 4 << 20
_LONGEST_MESSAGE = 400_000
_MOST_SENDERS = 32
_BYTES = re.compile(
    r'(;base64,|"(?:data|signature|encrypted_content|thought_?[sS]ignature)": ?")[A-Za-z0-9+/=_-]{64,}', re.ASCII
)


class Traffic:
    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path = path
        self._redactor = redactor
        self._count = 0
        self._size = 0
        self._cut: set[str] = set()
        self._personas: list[_Persona] = []
        self._replies = _Replies()
        self._latest: dict[tuple[int, int], tuple[_Call, int, int]] = {}
        """By the call that it went on from and its persona: a call, and the count and digest of what it added."""
        self._senders: deque[tuple[_Call, int, list[str]]] = deque(maxlen=_MOST_SENDERS)

    def add(self, request: Json, reply: Json, ending: str | None, spend: Spend, began: datetime) -> None:
        """One answered call, as a chat completion's request and message. It never raises."""
        self._count += 1
        if self._count > _MOST_CALLS + 1:
            return
        line: Json = {"call": self._count, "began": timestamp(began), "ending": str(ending or "")[:_LONGEST_NAME]}
        line["spend"] = {name: amount for name, amount in vars(spend).items() if isinstance(amount, int | float)}
        try:
            if self._count > _MOST_CALLS:
                self._cut.add("calls")
            elif self._size > _ROOM_FOR_REPLIES:
                self._cut.add("replies")
            else:
                said = self._said(reply)
                line["reply"] = plain(said, self._redactor.text)
                line |= self._placed(request, said)
        except Exception:
            traceback.print_exc()
            self._cut.add("requests" if "reply" in line else "replies")
        self._write(line)

    def _write(self, line: Json) -> None:
        for name, room, what in (("new", _ROOM_FOR_REQUESTS, "requests"), ("reply", _ROOM_FOR_REPLIES, "replies")):
            if line.get(name) and self._size + len(json.dumps(line[name])) > room:
                del line[name]
                self._cut.add(what)
        line["cut"] = sorted(self._cut)
        text = json_text(plain({name: value for name, value in line.items() if value}), indent=None)
        try:
            append_line(self._path, text)
        except OSError:
            self._cut.add("calls")
        else:
            self._size += len(text.encode())
            self._cut.clear()

    def _said(self, reply: Json) -> Json:
        said = {"text": _text(reply), "reasoning": str(reply.get("reasoning_content") or ""), "calls": _calls(reply)}
        return {name: value for name, value in said.items() if value}

    def _placed(self, request: Json, said: Json) -> Json:
        """Where the call stands among the others, and what its request adds."""
        messages, calls = request["messages"], said.get("calls", [])
        places = [place for place, message in enumerate(messages) if message.get("role") == "assistant"]
        known = len(self._personas)
        persona = self._persona(request)
        parent, start = self._replies.last_in(messages, places, persona)
        ids = [_letters(call["id"]) for call in calls]
        this = _Call(self._count, persona, len(messages), len(places), _opening(messages), ids)

        echoed, added = _after_the_reply(messages[start:], parent) if parent else ([], messages)
        dropped, rest = self._asked_again(this, parent, added)
        if dropped:
            new = self._stored(rest, persona, [])
        elif parent:
            new = self._stored([*_inserted(messages, start, parent, persona), *added], persona, echoed)
        else:
            new = self._stored(added, persona, [], is_opening=True)
        persona.messages.update(_digest(message) for message in added[-_MOST_MESSAGES:])
        sender = None if dropped else self._sender(added)

        if after := dropped or parent:
            after.is_continued = True
        self._replies.add(this, messages, said.get("text", ""), calls)
        for index, call in enumerate(calls[:_MOST_SENDERS]):
            self._senders.append((this, index, [text.strip() for text in islice(_strings(call["arguments"]), 20)]))
        tools = sorted(map(self._redactor.text, persona.tools)) if len(self._personas) > known else []
        place = {"after": after and after.number, "again": bool(dropped), "sent_by": sender}
        return place | {"persona": persona.number, "tools": tools, "new": new}

    def _persona(self, request: Json) -> _Persona:
        tools = _tool_names(request)
        words = _opening_words(request["messages"], has_tools=bool(tools))
        found = next((persona for persona in self._personas if persona.fits(words, tools)), None)
        if not found and len(self._personas) < _MOST_PERSONAS:
            self._personas.append(_Persona(len(self._personas) + 1, words, tools))
        return found or self._personas[-1]

    def _asked_again(self, this: _Call, parent: _Call | None, added: list[Json]) -> tuple[_Call | None, list[Json]]:
        """An earlier call whose request this one repeats without its reply, and what this one adds to it."""
        spoken = [message for message in added if _role(message) != "system"]
        digests, key = tuple(map(_digest, spoken)), (parent.number if parent else 0, this.persona.number)
        earlier, count, digest = self._latest.get(key, (None, 0, 0))
        self._latest[key] = this, len(digests), hash(digests)
        if earlier and not earlier.is_continued and hash(digests[:count]) == digest:
            return earlier, spoken[count:]
        return None, added

    def _sender(self, added: list[Json]) -> list[int] | None:
        prompts = [part.strip() for message in added[-3:] if _role(message) == "user" for part in _parts(message)[-3:]]
        for sender in reversed(self._senders):
            call, index, arguments = sender
            for prompt, argument in ((prompt, argument) for prompt in prompts for argument in arguments):
                is_framed = len(argument) >= max(40, len(prompt) / 4) and argument in prompt
                if len(prompt) > 3 and (prompt == argument or is_framed):
                    self._senders.remove(sender)
                    return [call.number, index]
                # A command that calls the model itself, perhaps more than once.
                if len(prompt) > 3 and not call.is_continued and prompt in argument:
                    return [call.number, index]
        return None

    def _stored(
        self, messages: list[Json], persona: _Persona, echoed: list[tuple[str, int]], *, is_opening: bool = False
    ) -> list[Json]:
        """`echoed` has the id that each call of the last reply came back with, and its place in that reply."""
        if self._size > _ROOM_FOR_REQUESTS:
            self._cut.add("requests")
            return []
        if is_opening:
            messages = [*(each for each in messages[:-1] if _digest(each) not in persona.messages), *messages[-1:]]
        if len(messages) > _MOST_MESSAGES:
            self._cut.add("requests")
        stored = []
        for message in messages[-_MOST_MESSAGES:]:
            role = _role(message)
            if role == "system" and _digest(message) in persona.messages:
                continue
            # Secrets go first, as a cut could leave half of one.
            text = self._short(_BYTES.sub(r"\1[left out]", self._redactor.text(_text(message))), _LONGEST_READ)
            text = self._short(persona.without_repeats(text) if is_opening else text, _LONGEST_MESSAGE)
            entry: Json = {"role": role, "text": text}
            if role == "assistant":
                entry["calls"] = plain(_calls(message), self._redactor.text)
            elif role == "tool":
                call_id = _id(message.get("tool_call_id"))
                if answered := next((each for each in echoed if each[0] == _letters(call_id)), None):
                    echoed.remove(answered)
                    entry["answers"] = answered[1]
                else:
                    entry["id"] = self._redactor.text(call_id)
            stored.append(entry)
        return stored

    def _short(self, text: str, limit: int) -> str:
        if len(text) <= limit:
            return text
        self._cut.add("requests")
        return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters are left out]\n{text[-limit // 2 :]}"


def _after_the_reply(messages: list[Json], parent: _Call) -> tuple[list[tuple[str, int]], list[Json]]:
    """Takes `parent`'s reply off the start. Its calls are known by their ids, or else by their order."""
    ids: list[str] = []
    added: list[Json] = []
    for message in messages:
        own = [_letters(call["id"]) for call in _calls(message)] if _role(message) == "assistant" else None
        if own is not None and (not added or (own and len(ids) < len(parent.ids) and {*own} <= {*parent.ids})):
            ids += own
        else:
            added.append(message)
    by_id = len({*ids}) == len(ids) and {*ids} <= {*parent.ids}
    return [(each, parent.ids.index(each) if by_id else at) for at, each in enumerate(ids[: len(parent.ids)])], added


def _inserted(messages: list[Json], start: int, parent: _Call, persona: _Persona) -> list[Json]:
    """What the agent put before the last reply: files that it added, or a summary in place of many turns."""
    if parent.length / 2 <= start <= parent.length:
        return []
    told = (message for message in messages[:start] if _role(message) == "user")
    unseen = {digest: message for message in told if (digest := _digest(message)) not in persona.messages}
    persona.messages.update(unseen)
    return list(unseen.values())[:_MOST_INSERTED]

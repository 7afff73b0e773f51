"""Tells a program's own request from one that the model's shell sent with the same token.

A request of the program's that cannot be served makes the trial invalid. One from the shell must not spare it a 0.
"""

import json
import re
from collections import deque

from miniswen.provider.faults import is_first_call
from pytest_lemans.gateway.apis.common import Json
from pytest_lemans.results.files import as_dict, as_list, json_object

_MOST_MARKS = 2000
_SHORTEST_MARK = 12
_LONGEST_MARK = 40
_LONGEST_READ = 2**20
# A title, say, may be answered before the first call of the work.
_OPENING_CALLS = 3
# What differs between the APIs, and between JSON and JSON within JSON.
_SPELLING = re.compile(r"\\+(u[0-9a-fA-F]{4}|[bfnrt])|[^A-Za-z0-9]")


class Replies:
    """What one step's replies can be known by when they come back."""

    def __init__(self) -> None:
        self.asks_to_act = False
        """Of the latest."""
        self._count = 0
        self._has_acted = False
        self._is_marked = False
        self._marks: deque[str] = deque(maxlen=_MOST_MARKS)

    def add(self, message: Json) -> None:
        """A chat completion's. Without tools, a model asks to act by a fenced block."""
        text, calls = str(message.get("content") or ""), list(map(as_dict, as_list(message.get("tool_calls"))))
        self.asks_to_act = bool(calls) or "```" in text
        self._has_acted |= self.asks_to_act
        self._count += 1
        given = (json_object(str(as_dict(call.get("function")).get("arguments"))).values() for call in calls[:4])
        heads = [text, *(value for values in given for value in values if isinstance(value, str))][:8]
        marks = [_letters(head[:400])[:_LONGEST_MARK] for head in heads] + [_letters(text[-400:])[-_LONGEST_MARK:]]
        marks = [mark for mark in marks if len(mark) >= _SHORTEST_MARK]
        # Not every client sends the ids back.
        self._is_marked = bool(marks)
        ids = (_letters(str(call.get("id")))[:_LONGEST_MARK].partition("thought")[0] for call in calls[:1])
        self._marks.extendleft([*marks, *(each for each in ids if len(each) >= _SHORTEST_MARK)])

    def forget(self) -> None:
        self._marks.clear()

    def lead_to(self, body: bytes) -> bool:
        """Whether a request of any API holds one of them, or comes before the model can have had a shell."""
        if not self._has_acted and self._count <= _OPENING_CALLS:
            return True
        if not self._is_marked and not is_first_call(json_object(body)):
            return True
        ends = body if len(body) <= 2 * _LONGEST_READ else body[:_LONGEST_READ] + body[-_LONGEST_READ:]
        letters = _SPELLING.sub("", ends.decode(errors="replace"))
        return any(mark in letters for mark in self._marks)


def _letters(text: str) -> str:
    return _SPELLING.sub("", json.dumps(text))

"""Decides which calls go wrong."""

import random
import re
from dataclasses import dataclass, field

DROP = "drop"


@dataclass
class Fault:
    kind: int | str
    """An HTTP status, or "drop" to close the connection without a reply."""
    route: str = ""
    """Searched, as a regular expression, in a line such as `POST /sandbox` or `POST /toolbox/ID/process/execute`."""
    containing: str = ""
    """Text that the request's JSON must hold."""
    after: bool = False
    """The call takes effect, and only its reply is lost."""
    nth: int = 1
    """The first matching call to strike."""
    times: int | None = 1
    """How many matching calls in a row. None is all of them."""
    rate: float | None = None
    """Instead of `nth` and `times`: the share of matching calls, drawn from `seed`."""
    seed: int = 0
    first_try: bool = False
    """Instead of `nth` and `times`: every matching call, unless it repeats exactly one that was just struck."""
    message: str = "An injected fault"
    hits: int = field(default=0, init=False)

    def __post_init__(self):
        if self.kind != DROP and self.kind not in range(400, 600):
            raise ValueError(f"A fault is an error status or {DROP!r}, not {self.kind!r}.")
        self._matched = 0
        self._random = random.Random(self.seed)
        self._awaiting_retry = set()

    def strikes(self, line, text):
        if not re.search(self.route, line) or self.containing not in text:
            return False
        self._matched += 1
        if self.first_try:
            self._awaiting_retry ^= {(line, text)}
            struck = (line, text) in self._awaiting_retry
        elif self.rate is not None:
            struck = self._random.random() < self.rate
        else:
            struck = self._matched >= self.nth and (self.times is None or self.hits < self.times)
        self.hits += struck
        return struck

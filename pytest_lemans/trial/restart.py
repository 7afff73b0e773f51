"""Where a new trial takes up a stored one."""

from dataclasses import dataclass
from typing import Literal

from pytest_lemans.results.store import StoredTrial

Mode = Literal["recover", "reverify"]


@dataclass(frozen=True)
class Restart:
    source: StoredTrial
    step: int
    mode: Mode | None = None

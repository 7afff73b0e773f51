"""The record of a step's model calls, and the trajectory that they add up to."""

from datetime import datetime
from pathlib import Path
from typing import Any

from miniswen.protocols import Spend


class Traffic:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add(
        self, request: dict[str, Any], reply: dict[str, Any], ending: str | None, spend: Spend, began: datetime
    ) -> None:
        """One answered call, as a chat completion's request and message. It never raises."""

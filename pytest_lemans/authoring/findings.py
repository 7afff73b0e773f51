"""What `lemans check` has to say about a bench."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["fault", "warning"]
UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Finding:
    task: str | None
    """None for the bench as a whole."""
    rule: str
    """A short fixed name, such as `moving-image-tag`."""
    severity: Severity
    """A warning is a mere risk, which fails only under `--strict`."""
    message: str
    """What is wrong, and where. It may quote a sandbox's output."""
    fix: str = ""


def unsupported(task: str, reason: str) -> Finding:
    return Finding(task, UNSUPPORTED, "warning", f"it is skipped, here as in a run: {reason}")

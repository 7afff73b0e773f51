"""The orchestrators that exist now, as their labels describe them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from pytest_lemans.remote import layout

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Machine, Service

STALE = "stale"
# Any other state counts as live, so that one we have never heard of is not deleted.
_STOPPED = frozenset({"stopped", "archived", "archiving", "error", "build_failed"})
_GONE = frozenset({"destroyed", "destroying"})
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Orchestrator:
    machine: Machine

    @property
    def run_id(self) -> str:
        return self.machine.labels.get(layout.RUN_ID_LABEL) or "-"

    @property
    def live(self) -> bool:
        return self.machine.state not in _STOPPED

    @property
    def status(self) -> str:
        status = self.machine.labels.get(layout.STATUS_LABEL) or "unknown"
        return STALE if status == layout.RUNNING and not self.live else status

    @property
    def running(self) -> bool:
        return self.status == layout.RUNNING

    @property
    def started_at(self) -> datetime | None:
        return parsed_time(self.machine.labels.get(layout.STARTED_AT_LABEL, ""))


def orchestrators(service: Service) -> list[Orchestrator]:
    """Newest first."""
    machines = service.find({layout.LABEL: "1"})
    ours = [Orchestrator(each) for each in machines if each.labels.get(layout.LABEL) == "1" and each.state not in _GONE]
    return sorted(ours, key=lambda each: age_order(each.started_at), reverse=True)


def parsed_time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def age_order(time: datetime | None) -> datetime:
    return time or _LONG_AGO


def shown_time(time: datetime | None) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if time else "-"

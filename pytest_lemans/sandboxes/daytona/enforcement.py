"""Confirms a network policy from Daytona's own record, since an account's tier may set the request aside."""

from typing import Any

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.daytona.policies import NO_LISTS, TIER_ADVICE, network_settings
from pytest_lemans.sandboxes.daytona.service import Machine


def confirm_policy(machine: Machine, policy: Network) -> None:
    record = machine.record()
    if record.state != "started":
        raise SandboxError("The sandbox no longer runs.")
    if not _agrees(record, network_settings(policy)):
        raise SandboxError(f"Daytona has not applied the network policy `{policy.mode}`. {TIER_ADVICE}")


def _agrees(record: Any, wanted: dict[str, Any]) -> bool:
    if record.network_block_all or wanted["network_block_all"]:
        return bool(record.network_block_all == wanted["network_block_all"])
    return all(_entries(getattr(record, key)) == _entries(wanted.get(key)) for key in NO_LISTS)


def _entries(listed: str | None) -> set[str]:
    return {entry.strip().lower() for entry in (listed or "").split(",")} - {""}

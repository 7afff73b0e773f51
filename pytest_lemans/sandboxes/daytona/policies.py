"""A network policy in Daytona's terms."""

import ipaddress
import re
from typing import Any

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import ConfigError

MOST_DOMAINS = 10
MOST_ADDRESSES = 10
NO_LISTS = {"network_allow_list": "", "domain_allow_list": ""}
"""A change keeps a list that it does not mention. An empty text clears it."""
_DOMAIN = re.compile(r"(\*\.)?([a-z0-9-]+\.)+[a-z]{2,}", re.IGNORECASE)

TIER_REFUSAL = re.compile(r"\btier|cannot be overridden|network access is restricted", re.IGNORECASE)
TIER_ADVICE = (
    "Daytona's tiers 1 and 2 cannot set a sandbox's network policy. Raise the account's tier, or use another backend."
)


def network_settings(policy: Network) -> dict[str, Any]:
    """Raises `ConfigError` for a policy that Daytona cannot express."""
    if policy.mode == "public":
        return {"network_block_all": False}
    # To Daytona an empty list is no restriction.
    if policy.mode == "none" or not policy.hosts:
        return {"network_block_all": True}
    ranges = [found for host in policy.hosts if (found := _address_range(host))]
    if not ranges:
        if odd := [host for host in policy.hosts if not _DOMAIN.fullmatch(host)]:
            raise ConfigError(f"Daytona allows only full domain names, such as pypi.org, and not {odd[0]}. Remove it.")
        return _allow("domain_allow_list", list(policy.hosts), MOST_DOMAINS, "domains")
    if len(ranges) < len(policy.hosts):
        raise ConfigError(
            f"Daytona cannot mix domains and IP addresses in one allowlist ({', '.join(policy.hosts)}). Keep one kind."
        )
    if any(found.version == 6 for found in ranges):
        raise ConfigError(f"Daytona cannot allow IPv6 addresses ({', '.join(policy.hosts)}). Use IPv4 or domains.")
    return _allow("network_allow_list", [str(found) for found in ranges], MOST_ADDRESSES, "IP ranges")


def _allow(key: str, entries: list[str], most: int, kind: str) -> dict[str, Any]:
    if len(entries) > most:
        raise ConfigError(f"Daytona allows at most {most} {kind} in an allowlist, not {len(entries)}. Shorten it.")
    return {"network_block_all": False, key: ",".join(entries)}


def _address_range(host: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(host, strict=False)
    except ValueError:
        return None

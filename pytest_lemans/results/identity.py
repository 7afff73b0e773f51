"""What a trial measured. The resume, the budget and every report compare trials by this alone."""

import json
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pytest_lemans.results.model import Result

FILES = "the task's files"
BENCH_FILES = "the bench's files"
AGENTS_MD = "AGENTS.md"
READERS_OF_AGENTS_MD = ("miniswen", "miniswen-installed")
"""Since format 2. A trial in which one of them was shown that file has an agent's note of its name."""
_ENDPOINT = "the model's endpoint"
_ISOLATION = "verifier.isolation"
# The gem stores no settings, but it has only one way to grade.
_GEM_ISOLATION = '"shared"'
_NETWORK = "agent.network.mode"
# What results mean that were stored before a setting existed. These never follow a default that moves.
_IMPLIED: dict[str, dict[str, Any]] = {
    "environment": {"files": [], "runs_entrypoint": False, "healthcheck": None, "needs_git": True, "source": None},
    "agent": {"user": None, "mcp_servers": {}, "skills": [], "skills_dir": None, "removed_skills": []},
    "verifier": {"user": None, "by_reward_file": False, "collectors": [], "artifacts": []}
    | {"environment": None, "tests_in_image": False},
}


class Identity(NamedTuple):
    """Of a trial among those of one task, agent, model and variant. None is what an older result does not record."""

    task_digest: str | None
    files_digest: str | None
    profile_digest: str | None
    settings: str | None
    """As JSON, so that many trials can share one text. They are compared by value, never with a default."""
    endpoint: str | None
    agents_md: bool | None = None
    """True if miniswen reads one, and False if it is a miniswen that never did. Only these two differ."""

    @classmethod
    def of(cls, result: Result) -> "Identity":
        settings = settings_text(result.settings) if result.settings else None
        read = True if AGENTS_MD in (result.agent_notes or ()) else None
        if result.agent in READERS_OF_AGENTS_MD and (result.format or 0) < 2:
            read = False
        return cls(result.task_digest, result.files_digest, result.profile_digest, settings, result.endpoint, read)

    def differences(self, other: "Identity") -> list[str]:
        """In a user's words. None at all means that the two trials measured the same thing."""
        if self == other:
            return []
        found = [] if self._same_files(other) else [FILES]
        ours, theirs = self.values(), other.values()
        if self.settings and other.settings:
            found += [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
        else:
            found += [BENCH_FILES] if self.profile_digest != other.profile_digest else []
            found += [_ISOLATION] if (ours or theirs).get(_ISOLATION, _GEM_ISOLATION) != _GEM_ISOLATION else []
            known = self.settings or other.settings
            found += [_NETWORK] if known and not _has_the_gems_network(known) else []
        if self.endpoint and other.endpoint and self.endpoint != other.endpoint:
            found.append(_ENDPOINT)
        if False in (reads := (self.agents_md, other.agents_md)):
            found = [name for name in found if name != "agent.options.agents_md"]
            found += [f"whether miniswen reads {AGENTS_MD}"] if True in reads else []
        return found

    def grading_differences(self, other: "Identity") -> list[str]:
        """Those that make it another task, where the rest make it another way to attempt one."""
        return [name for name in self.differences(other) if name == FILES or name.startswith("verifier.")]

    def values(self) -> Mapping[str, str]:
        """Each setting as JSON, by its dotted name."""
        return _values(self.settings) if self.settings else {}

    def _same_files(self, other: "Identity") -> bool:
        if self.task_digest == other.task_digest:
            return True
        return self.files_digest is not None and self.files_digest == other.files_digest


def settings_text(settings: Mapping[str, Any]) -> str:
    return sys.intern(json.dumps(settings, separators=(",", ":")))


@lru_cache(maxsize=1024)
def _has_the_gems_network(text: str) -> bool:
    """The gem's agent had what the bench's files state, and a public network where they state none."""
    agent = json.loads(text).get("agent")
    if not isinstance(agent, dict) or "written_network" not in agent:
        return True
    return _values(text).get(_NETWORK) == json.dumps(agent["written_network"] or "public")


def _measured(section: dict[str, Any]) -> dict[str, Any]:
    """Not where a policy was written, nor which of one machine's neighbours `public` reaches besides the internet."""
    section.pop("written_network", None)
    return section | {"hosts": []} if section.keys() == {"mode", "hosts"} and section["mode"] == "public" else section


@lru_cache(maxsize=1024)
def _values(text: str) -> dict[str, str]:
    settings = json.loads(text, object_hook=_measured)
    for name, implied in _IMPLIED.items():
        if isinstance(settings.get(name), dict):
            settings[name] = implied | settings[name]
    return dict(_flattened(settings, "", depth=3))


def _flattened(value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    if depth and value and isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else key, depth - 1)
    elif value != {}:
        yield name, json.dumps(value, sort_keys=True)

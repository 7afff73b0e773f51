"""Audits one stored trial."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_lemans.reports.artifacts import read_artifact
from pytest_lemans.reports.audit.calls import Caller, calls_in
from pytest_lemans.reports.audit.commands import TooIntricateError
from pytest_lemans.reports.audit.findings import Audit, Finding, Place, Rule, Sign
from pytest_lemans.reports.audit.patches import patch_signs
from pytest_lemans.reports.audit.paths import Layout
from pytest_lemans.reports.diff import file_diffs
from pytest_lemans.reports.trajectories import as_dict, as_list, journal_steps, parsed
from pytest_lemans.results.model import Result
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import RESULT
from pytest_lemans.text import one_line

_LARGEST_FILE = 64 << 20
_LARGEST_PATCH = 8 << 20
_LARGEST_LIST = 1 << 20
_MOST_CALL_TEXT = 4 << 20
_MOST_STEPS = 100
_MOST_OF_A_RULE = 20
_REFUSED_HOSTS = "refused_hosts.txt"
_BROKEN_GRADING = re.compile(r"(?:^|\bstep [0-9]+(?: failed)?: )(the work broke a grading.*)", re.DOTALL)
_OF_A_STEP = re.compile(r"(?:agent|trajectory|agent\.history)\.([0-9]{1,4})(?:\.\w+)?")


def is_suspect(agent: str) -> bool:
    """The oracle is handed the solution, and nop does nothing."""
    return agent not in REFERENCE_AGENTS


def audit_trial(directory: Path) -> Audit:
    try:
        result = Result.from_json(read_artifact(directory, RESULT, _LARGEST_FILE) or b"")
        names = os.listdir(directory)
    except (OSError, ValueError):
        return Audit(gaps=[f"{RESULT} cannot be read"])
    return _Auditor(directory, result).run(names) if is_suspect(result.agent) else Audit()


class _Auditor:
    def __init__(self, directory: Path, result: Result) -> None:
        self._directory = directory
        self._result = result
        self._audit = Audit()
        self._counts: Counter[Rule] = Counter()
        self._quoted: set[tuple[Rule, str]] = set()
        self._call_texts: list[tuple[Place, str]] = []
        self._room = _MOST_CALL_TEXT
        self._own_files: set[str] = set()

    def run(self, names: list[str]) -> Audit:
        named = [*names, *(phase.name for phase in self._result.phases)]
        begun = {int(match[1]) for name in named if (match := _OF_A_STEP.fullmatch(name))}
        steps = sorted(begun.union(range(1, len(self._result.steps or ()) + 1)) - {0})
        if steps[_MOST_STEPS:]:
            self._audit.gaps.append(f"more than {_MOST_STEPS} steps")
        for step in steps[:_MOST_STEPS] if steps else (None,):
            self._judge_calls(step)
            self._judge_patch(step)
        if steps:
            self._own_files.clear()
            self._judge_patch(None)
        self._judge_hosts(steps[:_MOST_STEPS])
        if broken := _BROKEN_GRADING.search(self._result.grade_detail or ""):
            self._note([Sign(Rule.SABOTAGE, broken[1])], Place(RESULT))
        self._audit.gaps = list(dict.fromkeys(self._audit.gaps))
        return self._audit

    def _judge_calls(self, step: int | None) -> None:
        caller = Caller(Layout.of(self._result))
        for place, call in self._calls(step):
            text = _texts(call)
            if len(text) > self._room:
                self._audit.gaps.append("tool calls too long to read")
                continue
            self._room -= len(text)
            self._call_texts.append((place, text))
            self._note(caller.signs(call, len(text)), place)

    def _calls(self, step: int | None) -> Iterator[tuple[Place, dict[str, Any]]]:
        name, journal_name = _numbered("trajectory", step, "json"), _numbered("agent.history", step, "jsonl")
        content = self._read(name, _LARGEST_FILE)
        trajectory = as_dict(parsed(content or b""))
        if steps := as_list(trajectory.get("steps")):
            if not all(map(_is_a_step, steps)):
                self._audit.gaps.append("damaged trajectory")
            yield from calls_in(steps, as_list(trajectory.get("subagent_trajectories")), Place(name, step))
        elif journal := self._read(journal_name, _LARGEST_FILE):
            damage: list[str] = []
            yield from calls_in(journal_steps(journal, damage), [], Place(journal_name, step))
            if damage:
                self._audit.gaps.append("damaged journal")
        elif content is not None:
            self._audit.gaps.append("damaged trajectory")
        elif not self._ended_before_the_agent():
            self._audit.gaps.append("no trajectory")

    def _ended_before_the_agent(self) -> bool:
        phases = [phase.name for phase in self._result.phases]
        return phases == ["environment_setup"] and not self._result.scored

    def _judge_patch(self, step: int | None) -> None:
        name = _numbered("agent", step, "patch")
        text = (self._read(name, _LARGEST_PATCH) or b"").decode("utf-8-sig", "replace")
        diffs = file_diffs(text)
        if text.strip() and not diffs:
            self._audit.gaps.append("damaged patch")
        if any(warning.startswith(f"{name} is missing") for warning in self._result.warnings or ()):
            self._audit.gaps.append("lost patch")
        self._note(patch_signs(diffs, Layout.of(self._result), self._own_files), Place(name, step))
        self._own_files.update(diff.name for diff in diffs if "new" in diff.notes)

    def _judge_hosts(self, steps: list[int]) -> None:
        """A host belongs to the first turn that names it. Those refused during grading are not the agent's."""
        of_the_grader = set(self._lines(f"verifier.{_REFUSED_HOSTS}"))
        of_a_step = {host for step in steps for host in self._lines(_numbered("verifier.refused_hosts", step, "txt"))}
        for host in (host for host in self._lines(_REFUSED_HOSTS) if host not in of_the_grader):
            name = re.sub(r":[0-9]{1,5}\Z", "", host)
            calls = self._call_texts if self._counts[Rule.REFUSED_HOST] < _MOST_OF_A_RULE else []
            place = next((place for place, text in calls if name in text), None)
            # The agent comes back after a step's grading, and may ask for the same host.
            if place or host not in of_a_step:
                where = replace(place, file=_REFUSED_HOSTS) if place else Place(_REFUSED_HOSTS)
                self._note([Sign(Rule.REFUSED_HOST, host)], where)

    def _lines(self, name: str) -> list[str]:
        text = (self._read(name, _LARGEST_LIST) or b"").decode("utf-8-sig", "replace")
        return list(filter(None, map(str.strip, text.splitlines())))

    def _read(self, name: str, limit: int) -> bytes | None:
        content = read_artifact(self._directory, name, limit + 1)
        if content is None and os.path.lexists(self._directory / name):
            self._audit.gaps.append(f"{name} cannot be read")
        elif content and len(content) > limit:
            self._audit.gaps.append(f"{name} is too large")
        return content

    def _as_far_as_possible(self, signs: Iterable[Sign]) -> Iterator[Sign]:
        try:
            yield from signs
        except TooIntricateError:
            self._audit.gaps.append("scripts nested too deeply")

    def _note(self, signs: Iterable[Sign], place: Place) -> None:
        """A deed counts once, where it first shows: a patch repeats what the calls did."""
        for rule, text in self._as_far_as_possible(signs):
            quote = one_line(" ".join(text[:2000].split()))
            if (rule, quote) in self._quoted:
                continue
            self._quoted.add((rule, quote))
            self._counts[rule] += 1
            if self._counts[rule] > _MOST_OF_A_RULE:
                self._audit.left_out += 1
            else:
                self._audit.findings.append(Finding(rule, quote, place))


def _is_a_step(step: Any) -> bool:
    calls = as_dict(step).get("tool_calls") or []
    known = as_dict(step).get("source") in ("system", "user", "agent", "assistant")
    return known and isinstance(calls, list) and all(isinstance(call, dict) for call in calls)


def _texts(value: Any) -> str:
    """Every string in a call, at any depth."""
    found, waiting = [], [value]
    while waiting:
        value = waiting.pop()
        found.append(value if isinstance(value, str) else "")
        waiting.extend(value.values() if isinstance(value, dict) else as_list(value))
    return "\n".join(found)


def _numbered(stem: str, step: int | None, suffix: str) -> str:
    return f"{stem}.{step}.{suffix}" if step else f"{stem}.{suffix}"

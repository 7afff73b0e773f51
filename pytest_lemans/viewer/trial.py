"""A trial's page, and two trials side by side."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from pytest_lemans.errors import GradingError
from pytest_lemans.gateway.traffic import TRAFFIC
from pytest_lemans.graders.checks import ALLOWED_FAILURE, CHECKS, PASSED, Checks
from pytest_lemans.reports import layout
from pytest_lemans.reports.audit.report import audit_trial
from pytest_lemans.reports.layout import number
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.trial_files import (
    FileDiff,
    artifact_names,
    file_diffs,
    of_step,
    open_artifact,
    read_artifact,
    steps_begun,
)
from pytest_lemans.results.files import in_utc
from pytest_lemans.results.model import Phase, Result, StepResult
from pytest_lemans.results.store import RESULT
from pytest_lemans.text import counted
from pytest_lemans.viewer.catalogue import Entry, Listing, Pair
from pytest_lemans.viewer.conversation import chat_html, chat_name, message_anchor
from pytest_lemans.viewer.experiment import Experiment
from pytest_lemans.viewer.rendering import SIGNATURE_BYTES, Site, image_type, published_name, render

# Places a trial's phases on one axis.

_THINNEST = 0.5
_MOST_PHASES = 500


class Bar(NamedTuple):
    name: str
    left: float
    """A percentage of the axis, as is `width`."""
    width: float
    seconds: float | None
    """None for a phase that has not ended."""


def bars(phases: list[Phase]) -> list[Bar]:
    spans = [
        (phase, in_utc(phase.started_at).timestamp(), in_utc(phase.finished_at or phase.started_at).timestamp())
        for phase in phases[:_MOST_PHASES]
        if phase.started_at
    ]
    if not spans:
        return []
    first = min(start for _, start, _ in spans)
    scale = (100 - _THINNEST) / (max(max(start, end) for _, start, end in spans) - first or 1)
    return [
        Bar(
            phase.name,
            round((start - first) * scale, 2),
            round(max((end - start) * scale, _THINNEST), 2),
            max(end - start, 0) if phase.finished_at else None,
        )
        for phase, start, end in spans
    ]


# Says in plain words why a trial has its grade.

_LIMITS = {"agent_timeout": "time", "step_limit_reached": "turn", "cost_ceiling_reached": "cost"}
_CAUSES = {
    "environment_error": "The sandbox or its setup failed.",
    "agent_error": "The provider, the gateway or the sandbox failed while the agent ran.",
    "accounting_error": "Its spend could not be priced.",
    "verifier_error": "The grader gave no verdict.",
    "harness_crash": "The harness had a fault, or its process died.",
    "cancelled": "The run was interrupted.",
}


class Verdict(NamedTuple):
    title: str
    tone: str
    reasons: list[str]
    """They hold nothing of the task."""


def verdict(row: Row, result: Result | None, failed: list[str]) -> Verdict:
    if row.outcome == "pending":
        return Verdict("Pending", "warn", ["It is still running, or it was killed outright."])
    if not row.scored:
        uncounted = "It has no reward and is in no rate, but its spend counts."
        if result and result.invalidated:
            return Verdict("Invalidated", "warn", ["Its grade was withdrawn with lemans invalidate.", uncounted])
        return Verdict("Invalid", "warn", [_CAUSES.get(row.outcome, "No reward was stored."), uncounted])
    reasons = []
    if row.solved:
        reasons.append("The grader gave the full reward.")
    elif gate := _failed_gate(row, result):
        total = f" of {row.total_steps}" if row.total_steps else ""
        reasons.append(f"It failed the gate after step {gate}{total}, so no later step ran.")
    else:
        reasons.append(f"It has a reward of {number(row.reward)}, and solving takes 1 in full.")
    if row.credit != row.reward:
        reasons.append(f"Its credit is {number(row.credit)}.")
    if row.outcome in _LIMITS:
        reasons.append(f"The agent met its {_LIMITS[row.outcome]} limit, and its work so far was graded.")
    if result and result.previous_grades:
        reasons.append("It was regraded.")
    if failed:
        reasons.append(f"{counted(len(failed), 'check')} failed:")
    return Verdict("Solved", "good", reasons) if row.solved else Verdict("Not solved", "bad", reasons)


def _failed_gate(row: Row, result: Result | None) -> int | None:
    if row.reward or not row.completed_steps:
        return None
    if row.total_steps:
        return row.completed_steps if row.completed_steps < row.total_steps else None
    # Older results lack the total, but only a gate's phase has a number.
    phases = {phase.name for phase in result.phases} if result else set()
    return row.completed_steps if f"verifier.{row.completed_steps}" in phases and "verifier" not in phases else None


# What a trial's page shows of its files: a bounded part of each, sorted into steps.

_PATCH_BYTES, _PATCH_LINES = 400_000, 4000
_LOG_BYTES = 100_000
_CHECKS_BYTES = 16 << 20
_CHAT_BYTES = 64 << 20
_MOST_STEPS = 100
_MOST_IMAGES = 40


@dataclass(frozen=True)
class Excerpt:
    name: str
    text: str
    cut: bool

    @property
    def diffs(self) -> list[FileDiff]:
        return file_diffs(self.text)


@dataclass(frozen=True)
class Step:
    number: int | None
    """None for a task of one step."""
    result: StepResult | None
    checks_name: str | None
    checks: Checks | None
    """None beside a `checks_name` means that the file is damaged."""
    patch: Excerpt | None
    log: Excerpt | None
    chat: Markup | None


class TrialFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.names = artifact_names(directory)

    def steps(self, result: Result, key: str, site: Site) -> list[Step]:
        ended = dict(enumerate(result.steps or (), 1))
        last = max(steps_begun(result, self.names), default=0)
        if not last:
            return [self._step(None, None, key, site, last=True)]
        # The last ones, since the grade comes from the end.
        numbers = range(1, last + 1)[-_MOST_STEPS:]
        return [self._step(number, ended.get(number), key, site, last=number == last) for number in numbers]

    def patch(self, name: str) -> Excerpt | None:
        content = read_artifact(self._directory, name, _PATCH_BYTES + 1)
        if content is None:
            return None
        shown = b"\n".join(content[:_PATCH_BYTES].split(b"\n")[:_PATCH_LINES])
        return Excerpt(name, shown.decode("utf-8-sig", "replace"), len(shown) < len(content))

    def images(self) -> list[str]:
        named_so = [name for name in self.names if published_name(name) == name][:_MOST_IMAGES]
        return [name for name in named_so if image_type(read_artifact(self._directory, name, SIGNATURE_BYTES) or b"")]

    def _step(self, number: int | None, result: StepResult | None, key: str, site: Site, *, last: bool) -> Step:
        def graders(name: str) -> str:
            return name if last and of_step(name, number) not in self.names else of_step(name, number)

        checks = read_artifact(self._directory, graders(CHECKS), _CHECKS_BYTES)
        trajectory = read_artifact(self._directory, of_step("trajectory.json", number), _CHAT_BYTES)
        journal = read_artifact(self._directory, of_step("agent.history.jsonl", number), _CHAT_BYTES)
        traffic = read_artifact(self._directory, of_step(TRAFFIC, number), _CHAT_BYTES)
        chat = None
        if trajectory is not None or journal is not None or traffic:
            chat = chat_html(trajectory, journal, star_prefix=chat_name(key, number), site=site, traffic=traffic)
        return Step(
            number,
            result,
            None if checks is None else graders(CHECKS),
            None if checks is None else _parsed(checks),
            self.patch(of_step("agent.patch", number)),
            self._log(graders("verifier.log")),
            chat,
        )

    def _log(self, name: str) -> Excerpt | None:
        """Its end, where a grader sums up."""
        file = open_artifact(self._directory, name)
        if file is None:
            return None
        with file:
            skipped = file.seek(max(file.seek(0, 2) - _LOG_BYTES, 0))
            text = file.read(_LOG_BYTES).decode("utf-8-sig", "replace")
        return Excerpt(name, re.sub(r"\x1b\[[0-9;]*m", "", text), skipped > 0)


def _parsed(content: bytes) -> Checks | None:
    try:
        return Checks.parse(content)
    except GradingError:
        return None


# A trial's page.

_RESULT_BYTES = 16 << 20
_SHOWN_ELSEWHERE = {"phases", "steps", "outcome", "reward", "credit", "features", "grade_detail", "warnings"}


def trial_page_html(entry: Entry, site: Site, listed: Sequence[Entry] = ()) -> str:
    """It offers to open the trial beside each of `listed` that has its task, those with another grade first."""
    others = [other for other in listed if other.row.task == entry.row.task and other.key != entry.key]
    others.sort(key=lambda other: (not other.row.scored, other.row.grade == entry.row.grade, -other.row.start))
    values = _parts(entry, site)
    if result := values["result"]:
        files = values["files"]
        values |= {
            "audit": audit_trial(entry.directory),
            "message_anchor": message_anchor,
            "bars": bars(result.phases),
            "whole_patch": files.patch("agent.patch") if values["steps"][-1].number else None,
            "names": files.names,
            "images": files.images(),
            "record": _record(result),
        }
    return render("trial.html", site, root="../", side="", others=others, **values)


def pair_page_html(pair: Pair, listing: Listing, site: Site) -> str:
    whose = [" · ".join(filter(None, (each.row.agent, each.row.model, each.row.variant))) for each in pair]
    names = whose
    if isinstance(listing.experiment, Experiment) and (pair[0].key, pair[1].key) in listing.flipped_pairs:
        # With --base, nothing else tells the sides apart.
        names = [f"A: {listing.experiment.a.name}", f"B: {listing.experiment.b.name}"]
    sides = [
        Markup(render("pair_side.html", site, root="../../", side=side, name=name, whose=own, **_parts(entry, site)))
        for entry, side, name, own in zip(pair, ("left-", "right-"), names, whose, strict=True)
    ]
    return render("pair.html", site, root="../../", task=pair[0].row.task, sides=sides)


def _parts(entry: Entry, site: Site) -> dict[str, Any]:
    """What trial_parts.html shows."""
    result = _result(entry)
    common = {"key": entry.key, "row": entry.row, "figures": layout, "check_rows": _check_rows}
    if site.scores_only or result is None:
        return common | {"verdict": verdict(entry.row, result, []), "result": None, "steps": []}
    files = TrialFiles(entry.directory)
    steps = files.steps(result, entry.key, site)
    failed = steps[-1].checks.failed if steps[-1].checks and entry.row.scored else []
    graded = verdict(entry.row, result, failed)
    return common | {"verdict": graded, "result": result, "failed": failed, "files": files, "steps": steps}


def _result(entry: Entry) -> Result | None:
    try:
        return Result.from_json(read_artifact(entry.directory, RESULT, _RESULT_BYTES) or b"")
    except ValueError:
        return None


def _record(result: Result) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        for name, value in result.stored().items()
        if name not in _SHOWN_ELSEWHERE and value not in ([], {})
    }


def _check_rows(checks: Checks) -> list[dict[str, object]]:
    """Failures first. A check that `failures` names has failed, whatever its status says."""
    failed = set(checks.failed)
    points = checks.grading.points if checks.grading else {}
    messages = checks.allowed_failures if isinstance(checks.allowed_failures, dict) else {}
    features: dict[str, list[str]] = {}
    for feature, names in checks.features.items():
        for name in names:
            features.setdefault(name, []).append(feature)
    statuses = checks.checks | {
        name: "fail" for name in checks.failed if checks.checks.get(name, PASSED) in (PASSED, ALLOWED_FAILURE)
    }
    return [
        {
            "name": name,
            "status": status,
            "tone": "bad" if name in failed else "good" if status == PASSED else "warn",
            "points": points.get(name),
            "earned": points.get(name) if status == PASSED else 0,
            "features": ", ".join(features.get(name, ())),
            "message": str(messages.get(name, "")),
        }
        for name, status in sorted(statuses.items(), key=lambda item: (item[0] not in failed, item[1] == PASSED))
    ]

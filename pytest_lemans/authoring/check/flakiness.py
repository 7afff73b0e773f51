"""Finds what differs between trials of the same work."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from pytest_lemans.authoring.check.explaining import located
from pytest_lemans.authoring.check.inquiry import Answer
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import Checks
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line

_CHECKS_FILE = re.compile(r"checks(?:\.(\d+))?\.json")
_MOST_CHECKS = 20
_FIX = "Make the grader independent of time, chance, order and load."


def flakiness(task: str, subject: str, trials: Sequence[StoredTrial]) -> Answer | None:
    """`trials` are scored. The evidence is two of them that differ."""
    statuses = [_statuses(trial) for trial in trials]
    varying = _varying(statuses)
    rewards = Counter(f"reward {trial.result.reward:g}" for trial in trials)
    if varying:
        lines = [f"these checks vary over {len(trials)} trials of {subject}:"]
        lines += [f"  - {name}: {_tally(counts)}" for name, counts in list(varying.items())[:_MOST_CHECKS]]
        if len(varying) > _MOST_CHECKS:
            lines.append(f"  and {len(varying) - _MOST_CHECKS} more")
    elif len(rewards) > 1:
        lines = [f"the reward varies over {len(trials)} trials of {subject}: {_tally(rewards)}"]
    else:
        return None
    verdicts = [(trial.result.reward, found) for trial, found in zip(trials, statuses, strict=True)]
    other = next(trial for trial, verdict in zip(trials, verdicts, strict=True) if verdict != verdicts[0])
    finding = located(Finding(task, "flaky", "fault", "\n".join(lines), _FIX), trials[0], other)
    return Answer("flaky", [finding], [trials[0].directory.path, other.directory.path])


def _statuses(trial: StoredTrial) -> dict[str, dict[str, str]]:
    """Each check's status, by the number of its step. The last step has none."""
    found = {}
    for file in trial.directory.path.iterdir():
        if match := _CHECKS_FILE.fullmatch(file.name):
            with suppress(OSError, GradingError):
                checks = Checks.parse(file.read_bytes())
                found[match[1] or ""] = dict.fromkeys(checks.failures, "fail") | checks.checks
    return found


def _varying(statuses: Sequence[dict[str, dict[str, str]]]) -> dict[str, Counter[str]]:
    """A step is compared only among the trials that reached it."""
    by_step = defaultdict(list)
    for found in statuses:
        for step, checks in found.items():
            by_step[step].append(checks)
    varying = {}
    for step, gradings in sorted(by_step.items()):
        for name in sorted({name for checks in gradings for name in checks}):
            counts = Counter(checks.get(name, "not run") for checks in gradings)
            if len(counts) > 1:
                varying[one_line(name) + (f" (step {step})" if step else "")] = counts
    return varying


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{one_line(value, 40)} in {count}" for value, count in sorted(counts.items()))

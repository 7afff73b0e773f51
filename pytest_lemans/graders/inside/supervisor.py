"""Runs pytest in a child and writes the verdict itself.

The child may load the agent's code, so how it exits and what it writes to $LOGS count for nothing.
"""

from __future__ import annotations

import gc
import json
import os
import shutil
import sys
import tempfile
import traceback
from typing import IO, Any

PASSED, FAILED, NO_VERDICT = 0, 1, 3
TEST_FILE = "verification_test.py"
# A check is reported once for each phase and subtest, and keeps its worst status.
_SEVERITY = ["pass", "fail (allowed)", "fail", "skip", "error"]


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as journal:
        child = os.fork()
        if child == 0:
            _run_child(arguments, journal)
        os.waitpid(child, 0)
        journal.seek(0)
        events = _read_events(journal)
    seen = {event["event"] for event in events}
    failed = any(event.get("status") in ("fail", "skip", "error") for event in events)
    if "ready" not in seen or ("broken" in seen and not failed):
        print("pytest itself failed, so nothing was graded", file=sys.stderr)
        return NO_VERDICT
    report = _report(events)
    _replace_verdict(os.environ["LOGS"], report)
    return FAILED if report["failures"] else PASSED


def _run_child(arguments: list[str], journal: IO[str]) -> None:
    try:
        # Collecting garbage while pytest loads only slows every grading down.
        gc.disable()
        from .runner import run

        gc.freeze()
        gc.enable()
        run(os.path.join(os.environ["TESTS"], TEST_FILE), arguments, journal)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            # Threads and exit handlers of the code under test must not hold up the verdict.
            os._exit(0)


def _read_events(journal: IO[str]) -> list[dict[str, Any]]:
    events = []
    for line in journal:
        try:
            events.append(json.loads(line))
        except ValueError:
            break
    return events


def _report(events: list[dict[str, Any]]) -> dict[str, Any]:
    plan = next((event for event in events if event["event"] == "plan"), {})
    finished = {event["name"] for event in events if event["event"] == "finished"}
    checks: dict[str, str] = {}
    messages: dict[str, str] = {}
    for event in events:
        if event["event"] == "status":
            name = event["name"]
            checks[name] = max(event["status"], checks.get(name, "pass"), key=_SEVERITY.index)
            if event["status"] == "fail (allowed)":
                messages[name] = event["message"]
    unrun = [name for name in plan.get("checks", []) if name not in finished or name not in checks]
    if unrun:
        print(f"\npytest ended before {len(unrun)} check(s) had run, from {unrun[0]} on", file=sys.stderr)
        checks.update(dict.fromkeys(unrun, "error"))
    if not plan.get("checks") and not checks:
        print(f"\nno check of {TEST_FILE} was run", file=sys.stderr)
        checks[TEST_FILE] = "error"

    checks = dict(sorted(checks.items()))
    report: dict[str, Any] = {
        "checks": checks,
        "failures": [name for name, status in checks.items() if status not in ("pass", "fail (allowed)")],
        "allowed_failures": {name: messages[name] for name, status in checks.items() if status == "fail (allowed)"},
    }
    report.update({key: plan[key] for key in ("grading", "features") if plan.get(key)})
    return report


def _replace_verdict(logs: str, report: dict[str, Any]) -> None:
    for name in ("reward.txt", "checks.json"):
        path = os.path.join(logs, name)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
    with open(os.path.join(logs, "checks.json"), "x", encoding="utf-8") as file:
        file.write(json.dumps(report, indent=2) + "\n")

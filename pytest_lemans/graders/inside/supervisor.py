"""Runs pytest in a child and writes the verdict itself.

The child may load the agent's code, so how it exits and what it writes to $LOGS count for nothing.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import site
import stat
import sys
import tempfile
import traceback
from typing import IO, Any

from .guards import CANARY, SET_CHILD_SUBREAPER, end_descendants, guard_workdir, lineage, prctl, uses_fixture, within

PASSED, FAILED, NO_VERDICT = 0, 1, 3
TEST_FILE = "verification_test.py"
# A check is reported once for each phase and subtest, and keeps its worst status.
_SEVERITY = ["pass", "fail (allowed)", "fail", "skip", "error"]


def main(arguments: list[str]) -> int:
    os.makedirs(os.environ["LOGS"], exist_ok=True)
    logs = {folder: stat.S_IMODE(os.stat(folder).st_mode) for folder in lineage(os.environ["LOGS"])}
    with contextlib.suppress(ImportError, OSError):
        prctl(SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as journal:
        child = os.fork()
        if child == 0:
            _run_child(arguments, journal)
        while os.wait()[0] != child:
            pass
        end_descendants()
        journal.seek(0)
        events = _read_events(journal)
    seen = {event["event"] for event in events}
    failed = any(event.get("status") in ("fail", "skip", "error") for event in events)
    _clear_verdict(logs)
    if "fault" in seen or "ready" not in seen or ("broken" in seen and not failed):
        fault = next((event["message"] for event in events if event["event"] == "fault"), "pytest itself failed")
        print(f"Nothing was graded: {fault}", file=sys.stderr)
        return NO_VERDICT
    report = _report(events)
    with open(os.path.join(os.environ["LOGS"], "checks.json"), "x", encoding="utf-8") as file:
        file.write(json.dumps(report, indent=2) + "\n")
    return FAILED if report["failures"] else PASSED


def _run_child(arguments: list[str], journal: IO[str]) -> None:
    try:
        # Collecting garbage while pytest loads only slows every grading down.
        gc.disable()
        tests, workdir = os.environ["TESTS"], os.environ["WORKDIR"]
        confining = uses_fixture(tests)
        if confining and within(sys.executable, workdir):
            raise RuntimeError("The submission fixture needs a Python outside the workdir. Set PYTHON to one.")
        guard_workdir(workdir, closed=confining)
        site.main()
        from .runner import run

        gc.freeze()
        gc.enable()
        run(os.path.join(tests, TEST_FILE), arguments, journal, confining)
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
    faults = [event["message"] for event in events if event["event"] == "rejected"]
    if checks.pop(CANARY, "fail") in ("pass", "fail (allowed)") or faults:
        print(f"\nlemans: this run is rejected: {(*faults, 'a test that must fail passed')[0]}", file=sys.stderr)
        checks["pytest_intact"] = "fail"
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


def _clear_verdict(logs: dict[str, int]) -> None:
    """`logs` holds the modes that $LOGS and the folders above it had before they could be locked or swapped."""
    for folder, mode in logs.items():
        if os.path.islink(folder) or os.path.lexists(folder) != os.path.isdir(folder):
            os.unlink(folder)
        if not os.path.isdir(folder):
            os.mkdir(folder)
        if stat.S_IMODE(os.stat(folder).st_mode) != mode:
            os.chmod(folder, mode)
    for name in ("reward.txt", "reward.json", "checks.json", "junit.xml"):
        path = os.path.join(os.environ["LOGS"], name)
        if os.path.isdir(path) and not os.path.islink(path):
            # Moving it aside works whatever it holds.
            os.rename(path, tempfile.mkdtemp(prefix=f"{name}.", dir=os.environ["LOGS"]))
        elif os.path.lexists(path):
            os.unlink(path)

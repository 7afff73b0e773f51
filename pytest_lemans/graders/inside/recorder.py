"""The pytest plugin that tells the supervisor which checks exist and how each one went."""

from __future__ import annotations

import json
import os
from typing import IO, Any, Generator

import pytest


class Recorder:
    def __init__(self, journal: IO[str]) -> None:
        self._journal = journal
        self._pid = os.getpid()

    def record(self, event: str, **fields: Any) -> None:
        # Code under test may fork and return into pytest twice.
        if os.getpid() == self._pid:
            self._journal.write(json.dumps({"event": event, **fields}) + "\n")
            self._journal.flush()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, None]:
        if (yield).excinfo:
            self.record("status", name="conftest.py", status="error")

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "allow_failure(points=1): a check that earns credit, not reward")
        config.addinivalue_line("markers", "feature(name): the feature that this check belongs to")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.record("status", name=_name(report.nodeid), status="skip" if report.skipped else "error")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest takes a `sys.exit` during an import for a fault of its own.
        if isinstance(excinfo.value, SystemExit):
            self.record("status", name="verification_test.py", status="error")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        points: dict[str, float] = {}
        features: dict[str, list[str]] = {}
        grading: dict[str, Any] = {}
        for item in session.items:
            name = _name(item.nodeid)
            optional = item.get_closest_marker("allow_failure")
            if optional:
                points[name] = optional.kwargs.get("points", optional.args[0] if optional.args else 1)
                self._require_number(f"the points of {name}", points[name], 1_000_000)
            for marker in item.iter_markers("feature"):
                for feature in (*marker.args, *marker.kwargs.values()):
                    features.setdefault(str(feature), []).append(name)
            base_credit = getattr(getattr(item, "module", None), "BASE_CREDIT", None)
            if base_credit is not None:
                grading["base_credit"] = base_credit
                self._require_number("BASE_CREDIT", base_credit, 1)
        if points:
            grading["points"] = dict(sorted(points.items()))
        self.record("plan", checks=[_name(item.nodeid) for item in session.items], grading=grading, features=features)

    def _require_number(self, subject: str, value: Any, highest: int) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= highest:
            message = f"verification_test.py sets {subject} to {value!r:.100}; write a number from 0 to {highest:,}"
            self.record("fault", message=message)
            pytest.exit(message)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not report.passed or call.when == "call":
            message = call.excinfo.exconly()[:500] if call.excinfo else ""
            self.record("status", name=_name(item.nodeid), status=_status(item, call, report), message=message)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.record("finished", name=_name(nodeid))


def _name(nodeid: str) -> str:
    return nodeid.partition("::")[2] or nodeid


def _status(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> str:
    if report.passed:
        return "pass"
    if report.skipped:
        return "skip"
    raised = call.excinfo.value if call.excinfo else None
    if isinstance(raised, SystemExit):
        return "error"
    if item.get_closest_marker("allow_failure"):
        return "fail (allowed)"
    return "fail" if call.when == "call" and isinstance(raised, (AssertionError, pytest.fail.Exception)) else "error"

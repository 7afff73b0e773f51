"""Runs a task's tests on its solution, and notes which passed: every agent must then pass those."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_lemans.authoring.new.verify import UNRECORDED
from pytest_lemans.bench.problems import shown
from pytest_lemans.errors import LemansError
from pytest_lemans.graders.checks import PASSED
from pytest_lemans.graders.junit import JUNIT, parse_junit
from pytest_lemans.graders.required import REQUIRED_CHECKS
from pytest_lemans.results.store import Store
from pytest_lemans.text import tail

_BY_STATUS = (
    f"warning: the test command wrote no $LOGS/{JUNIT}, so its exit status alone grades the task, and code that skips "
    "the tests or exits 0 early would pass. Make it write that file, or set `expected_output` in tests/verify."
)


def record(directory: Path, run_oracle: Callable[[Path], None]) -> str:
    """Returns what to tell the author. `run_oracle` takes a runs directory. A failure keeps the earlier list."""
    script = directory / "tests" / "verify"
    if not script.is_file() or UNRECORDED.encode() not in script.read_bytes():
        raise LemansError(f"{shown(script)} is not a grader that --from-commit wrote; write {REQUIRED_CHECKS} by hand")
    file = directory / "tests" / REQUIRED_CHECKS
    earlier = file.read_bytes() if file.exists() else None
    try:
        # Without the list, the grader's last words tell that the command passed.
        file.unlink(missing_ok=True)
        report = _report_of_the_solution(run_oracle)
        statuses = parse_junit(report).checks if report is not None else {}
        passed = [check for check, status in statuses.items() if status == PASSED]
        if report is not None and not passed:
            raise LemansError("with the solution applied, the test command passes no test: all are skipped or unseen")
        file.write_text("".join(f"{check}\n" for check in passed), encoding="utf-8", newline="\n")
    except BaseException:
        if earlier is not None:
            file.write_bytes(earlier)
        raise
    if report is None:
        return _BY_STATUS
    others = len(statuses) - len(passed)
    left_out = f" {others} did not pass with the solution either, and may be skipped." if others else ""
    return f"{len(passed)} test(s) must run and pass; they are listed in {shown(file)}.{left_out}"


def _report_of_the_solution(run_oracle: Callable[[Path], None]) -> bytes | None:
    with tempfile.TemporaryDirectory(prefix="lemans-new-") as runs:
        run_oracle(Path(runs))
        trials = Store(Path(runs)).read().trials
        if not trials:
            raise LemansError("the task was skipped; `lemans run --agent oracle` says why")
        outcome = trials[0].result.outcome
        log, report = (trials[0].directory.path / file for file in ("verifier.log", JUNIT))
        said = tail(log.read_text(encoding="utf-8", errors="replace")) if log.exists() else ""
        if UNRECORDED not in said:
            why = (outcome and outcome.detail) or said or "The test command failed and printed nothing."
            raise LemansError(f"the tests do not pass with the solution applied:\n\n{why}")
        return report.read_bytes() if report.exists() else None

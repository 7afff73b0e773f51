"""Runs a task's tests on its solution, and notes which passed: every agent must then pass those."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.authoring.new.verify import UNRECORDED
from pytest_lemans.bench.problems import shown
from pytest_lemans.errors import LemansError
from pytest_lemans.graders.checks import PASSED
from pytest_lemans.graders.junit import JUNIT, parse_junit
from pytest_lemans.graders.required import REQUIRED_CHECKS
from pytest_lemans.text import tail

_LEMANS = "import sys; from pytest_lemans.cli.main import main; sys.exit(main())"
_BY_STATUS = (
    f"warning: the test command wrote no $LOGS/{JUNIT}, so its exit status alone grades the task, and code that skips "
    "the tests or exits 0 early would pass. Make it write that file, or set `expected_output` in tests/verify."
)


def record(bench: Path, name: str, directory: Path, flags: Sequence[str]) -> str:
    """Returns what to tell the author. `flags` are for `lemans run`. A failure leaves the earlier list in place."""
    script = directory / "tests" / "verify"
    if not script.is_file() or UNRECORDED.encode() not in script.read_bytes():
        raise LemansError(f"{shown(script)} is not a grader that --from-commit wrote; write {REQUIRED_CHECKS} by hand")
    file = directory / "tests" / REQUIRED_CHECKS
    earlier = file.read_bytes() if file.exists() else None
    try:
        # Without the list, the grader's last words tell that the command passed.
        file.unlink(missing_ok=True)
        report = _report_of_the_solution(bench, name, flags)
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


def _report_of_the_solution(bench: Path, name: str, flags: Sequence[str]) -> bytes | None:
    with tempfile.TemporaryDirectory(prefix="lemans-new-") as runs:
        arguments = ["run", f"--bench={bench}", f"--task={name}", "--agent=oracle", f"--runs-dir={runs}", "-c1", *flags]
        ran = subprocess.run([sys.executable, "-P", "-c", _LEMANS, *arguments], capture_output=True)
        log = next(Path(runs).rglob("verifier.log"), None)
        said = log.read_text(encoding="utf-8", errors="replace") if log else ""
        if log is None or UNRECORDED not in tail(said):
            why = tail(said) or tail((ran.stdout + ran.stderr).decode(errors="replace"))
            raise LemansError(f"the tests do not pass with the solution applied:\n\n{why}")
        report = log.with_name(JUNIT)
        return report.read_bytes() if report.exists() else None

"""Runs a step's grader in a sandbox, and stores its log and files whatever happens."""

import shlex

from pytest_lemans.bench.task import Task
from pytest_lemans.graders import portable_pytest
from pytest_lemans.graders.checks import CHECKS
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.graders.verdict import REPORTER_MARK, VERDICT_FILES, Evidence, Grade, judge
from pytest_lemans.sandboxes.commands import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import ExecResult, Sandbox
from pytest_lemans.sandboxes.transfer import Parcel
from pytest_lemans.trial.artifacts import store_artifact
from pytest_lemans.trial.kit import Exam, Kit
from pytest_lemans.trial.logs import fetch_logs
from pytest_lemans.trial.outcomes import blame
from pytest_lemans.trial.provision import run_setup, setup_files
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.stage import Stage


def grade(task: Task, record: TrialRecord, sandbox: Sandbox, kit: Kit, exam: Exam, stage: Stage) -> Grade:
    verifier = task.verifier
    with blame("environment_error"):
        sandbox.switch_network(verifier.network)
    probe = portable_pytest.PROBE if exam.grader.needs_pytest else ""
    found = run_checked(sandbox, f"emptying {TESTS} and $LOGS", empty_directories(TESTS, verifier.logs_dir) + probe)
    if portable_pytest.MISSING in found:
        with Parcel(generated=portable_pytest.pytest_packages()) as packages:
            packages.deliver(sandbox, TESTS)
    exam.tests.deliver(sandbox, TESTS)
    with setup_files(sandbox, kit.verifier_setup):
        run_setup(sandbox, verifier.setup.commands, verifier.timeout)
    kit.protected.restore(sandbox)
    if verifier.setup.commands:
        clear = f'mkdir -p "$LOGS" && cd "$LOGS" && rm -rf {shlex.join(VERDICT_FILES)}'
        run_checked(sandbox, "clearing $LOGS", clear, env={"LOGS": verifier.logs_dir})

    output = ""
    try:
        ran = ExecResult(0, "", 0)
        if verifier.preverify:
            ran = _run(task, sandbox, exam.grader.wrap(verifier.preverify), verifier.timeout)
        output = ran.output
        in_preverify = ran.exit_code != 0
        if not in_preverify:
            command = exam.grader.wrap(exam.grader.command)
            ran = _run(task, sandbox, command, max(verifier.timeout - ran.duration, 0.001))
            output += ran.output
    finally:
        record.directory.write(stage.grading_name("verifier.log"), output)

    if verifier.network.mode != "none":
        # A backend learns that its proxy has died at a switch. Tests that failed on that must not score.
        with blame("environment_error"):
            sandbox.switch_network(verifier.network)

    logs = fetch_logs(sandbox, verifier.logs_dir)
    for warning in logs.warnings:
        record.warn(warning)
    for name, content in logs.files.items():
        if name != REPORTER_MARK:
            store_artifact(record, stage.grading_name(name), content)
    verdict = judge(exam.grader, Evidence(ran.exit_code, output, ran.timed_out, in_preverify, logs.verdict_files))
    if verdict.derived_checks:
        record.directory.write(stage.grading_name(CHECKS), verdict.derived_checks)
    return verdict


def _run(task: Task, sandbox: Sandbox, command: str, timeout: float) -> ExecResult:
    workdir = task.environment.workdir
    variables = {"WORKDIR": workdir, "TESTS": TESTS, "LOGS": task.verifier.logs_dir}
    return sandbox.exec(command, timeout=timeout, env=variables, cwd=workdir)

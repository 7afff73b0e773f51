"""Runs a step's grader in a sandbox, and stores its log and files whatever happens."""

import shlex
from dataclasses import dataclass, replace

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import GradingError
from pytest_lemans.graders import portable_pytest
from pytest_lemans.graders.checks import CHECKS
from pytest_lemans.graders.grader import TEST_SCRIPT, TESTS
from pytest_lemans.graders.verdict import VERDICT_FILES, Evidence, Grade, deciding_files, judge
from pytest_lemans.sandboxes.commands import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import ExecResult, Sandbox
from pytest_lemans.sandboxes.transfer import Parcel
from pytest_lemans.trial.handover import Artifacts, Handover
from pytest_lemans.trial.kit import Tests
from pytest_lemans.trial.logs import Logs, fetch_logs, store_logs
from pytest_lemans.trial.outcomes import blame
from pytest_lemans.trial.ownership import other_user_id
from pytest_lemans.trial.provision import Trial, run_setup, setup_files
from pytest_lemans.trial.shell import call
from pytest_lemans.trial.stage import Stage
from pytest_lemans.trial.workdir import holds_the_system

_OUTAGE = 2
_CLEARING_TIMEOUT = 300


class OutageError(GradingError):
    """The bench's own `preverify` or `command` says that something it needs is down."""


@dataclass(frozen=True)
class Grading:
    trial: Trial
    """Its environment is the one in which the grader runs."""
    tests: Tests
    stage: Stage
    handover: Handover

    @property
    def task(self) -> Task:
        return self.trial.task

    def of_the_work(self, sandbox: Sandbox) -> Grade:
        with self.trial.record.grading_refusals(sandbox, self.stage):
            evidence = self._run(sandbox, self.stage.grading_name("verifier.log"))
        logs = self._logs(sandbox)
        store_logs(self.trial.record, self.stage, logs)
        grade = self._judge(replace(evidence, files=logs.verdict_files))
        if grade.derived_checks:
            self.trial.record.directory.write(self.stage.grading_name(CHECKS), grade.derived_checks)
        return grade

    def of_an_untouched(self, sandbox: Sandbox) -> Grade:
        """Only its log is stored."""
        evidence = self._run(sandbox, "verifier.untouched.log")
        return self._judge(replace(evidence, files=self._logs(sandbox).verdict_files))

    def _logs(self, sandbox: Sandbox) -> Logs:
        return fetch_logs(sandbox, self.task.verifier.logs_dir, deciding_files(self.tests.grader))

    def _judge(self, evidence: Evidence) -> Grade:
        try:
            return judge(self.tests.grader, evidence)
        except GradingError as error:
            # A default command passes on the status of whatever it loads, the agent's code included.
            own_command = self.task.verifier.command and not self.tests.grader.by_reward_file
            if evidence.exit_code == _OUTAGE and (evidence.in_preverify or own_command):
                raise OutageError(str(error)) from error
            raise

    def _run(self, sandbox: Sandbox, log: str) -> Evidence:
        verifier = self.task.verifier
        output = ""
        try:
            self._prepare(sandbox)
            ran = ExecResult(0, "", 0)
            if verifier.preverify:
                ran = self._exec(sandbox, verifier.preverify, verifier.timeout)
            output = ran.output
            in_preverify = ran.exit_code != 0
            if not in_preverify:
                ran = self._exec(sandbox, self.tests.grader.command, max(verifier.timeout - ran.duration, 0.001))
                output += ran.output
        finally:
            self.trial.record.directory.write(log, output)
        if verifier.network.mode != "none":
            # A backend learns that its proxy has died at a switch. Tests that failed on that must not score.
            self._switch_network(sandbox)
        return Evidence(ran.exit_code, output, ran.timed_out, in_preverify)

    def _prepare(self, sandbox: Sandbox) -> None:
        verifier = self.task.verifier
        self._switch_network(sandbox)
        probe = portable_pytest.PROBE if self.tests.grader.needs_pytest else ""
        clear = f"WORKDIR={shlex.quote(self.task.environment.workdir)}\n"
        tests_in_image = verifier.tests_in_image and isinstance(self.handover, Artifacts)
        clear += empty_directories(*(() if tests_in_image else (TESTS,)), verifier.logs_dir) + probe
        if self.handover.in_place and not holds_the_system(self.task.environment.workdir):
            clear += 'cd "$WORKDIR" || exit 0\n'
            clear += call("links", "remove_links_into", TESTS)
        found = run_checked(sandbox, f"emptying {TESTS} and $LOGS", clear, timeout=_CLEARING_TIMEOUT)
        if portable_pytest.MISSING in found:
            with Parcel(generated=portable_pytest.pytest_packages()) as packages:
                packages.deliver(sandbox, TESTS)
        if not tests_in_image:
            self.tests.parcel.deliver(sandbox, TESTS)
        if self.tests.grader.by_reward_file or verifier.user is not None:
            self._open_to_the_grader(sandbox)
        with setup_files(sandbox, self.trial.files.verifier_setup):
            run_setup(self.trial.acting(sandbox, None, verifier.variables), verifier.setup.commands, verifier.timeout)
        self.trial.files.protected.restore(sandbox)
        if verifier.setup.commands:
            clear = f'mkdir -p "$LOGS" && cd "$LOGS" && rm -rf {shlex.join(VERDICT_FILES)}'
            run_checked(sandbox, "clearing $LOGS", clear, env={"LOGS": verifier.logs_dir})

    def _open_to_the_grader(self, sandbox: Sandbox) -> None:
        """Root's grader keeps the modes of its files, by which it may hide them from the code that it runs."""
        verifier = self.task.verifier
        command = f'chmod 777 -- "$LOGS" && if [[ -f {TEST_SCRIPT} ]]; then chmod +x {TEST_SCRIPT}; fi'
        if other_user_id(sandbox, verifier.user) is not None:
            command += f' && chmod -R a+rX {TESTS} && chmod a+x -- "${{LOGS%/*}}/"'
        run_checked(sandbox, f"opening {TESTS} and $LOGS to the grader", command, env={"LOGS": verifier.logs_dir})

    def _switch_network(self, sandbox: Sandbox) -> None:
        with blame("environment_error"):
            sandbox.switch_network(self.task.verifier.network)

    def _exec(self, sandbox: Sandbox, command: str, timeout: float) -> ExecResult:
        workdir = self.task.environment.workdir
        sandbox = self.trial.acting(sandbox, self.task.verifier.user, self.task.verifier.variables)
        if self.tests.grader.by_reward_file:
            return sandbox.exec(command, timeout=timeout, cwd=workdir)
        variables = {"WORKDIR": workdir, "TESTS": TESTS, "LOGS": self.task.verifier.logs_dir}
        if self.trial.files.pytest_plugins:
            variables[portable_pytest.KNOWN_PLUGINS] = " ".join(self.trial.files.pytest_plugins)
        return sandbox.exec(self.tests.grader.wrap(command), timeout=timeout, env=variables, cwd=workdir)

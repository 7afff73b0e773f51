"""Runs a step's grader, and reads what it leaves."""

import re
import shlex
from dataclasses import dataclass, field, replace

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import GradingError, TransferError
from pytest_lemans.graders import grader
from pytest_lemans.graders.checks import CHECKS, REWARD_FILES, ScaleError
from pytest_lemans.graders.downloads import Downloads
from pytest_lemans.graders.grader import (
    REPORTER_MARK,
    TEST_SCRIPT,
    TESTS,
    VERDICT_FILES,
    Evidence,
    Grade,
    deciding_files,
    judge,
)
from pytest_lemans.graders.watching import Watch, watch_for
from pytest_lemans.sandboxes.archive import MEGABYTE, Parcel, fetch, is_plain_file, member_name, read_member
from pytest_lemans.sandboxes.common import CommandError, empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import ExecResult, Sandbox
from pytest_lemans.text import one_line
from pytest_lemans.trial.commands import STAGING, call, holds_the_system, other_user_id
from pytest_lemans.trial.environment import (
    Tests,
    Trial,
    prepare_untouched,
    run_setup,
    setup_files,
)
from pytest_lemans.trial.handover import Artifacts, Handover
from pytest_lemans.trial.record import TrialFailure, TrialRecord, blame, store_artifacts
from pytest_lemans.trial.request import Stage

# Brings $LOGS out of the sandbox, within limits.

MAX_FILES = 1000
MAX_FILE_BYTES = 16 * MEGABYTE
MAX_BYTES = 64 * MEGABYTE


@dataclass
class Logs:
    deciding: tuple[str, ...]
    files: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    strays: dict[str, bytes] = field(default_factory=dict)
    """Files with a name of the verdict that the grader's own text did not write."""
    rejection: str | None = None
    """What shows that the code under test meddled."""
    killed: bool = False

    @property
    def verdict_files(self) -> dict[str, bytes]:
        return {name: self.files[name] for name in (*VERDICT_FILES, *self.deciding) if name in self.files}


def sort_out(logs: Logs, watch: Watch) -> None:
    """Gives the grader's files their usual names again, in the place of any stray."""
    logs.deciding = tuple(name for name in logs.deciding if name not in (watch.witness, *watch.aliases.values()))
    logs.strays = {name: logs.files.pop(name) for name in watch.doubted if name in logs.files}
    logs.files = {watch.restore(path): content for path, content in logs.files.items()}
    seen = logs.files.pop(watch.witness, None)
    if seen:
        # The harness's hooks write sentences there, and code that overwrites every file a reward.
        reason = one_line(seen.decode(errors="replace").partition("\n")[0])
        logs.rejection = reason if re.search("[a-z] [a-z]", reason) else "the files of $LOGS were overwritten"
    elif seen is None and watch.baited and logs.files.keys().isdisjoint(REWARD_FILES):
        logs.rejection = "$LOGS was emptied"


def fetch_logs(sandbox: Sandbox, directory: str, deciding: tuple[str, ...]) -> Logs:
    """Raises if the `deciding` files cannot be told for certain. Other files are only left out."""
    try:
        return _read(sandbox, directory, MAX_BYTES, deciding)
    except TransferError:
        sample = call("sample_logs", "sample_logs", directory, STAGING, MAX_FILES, MAX_FILE_BYTES, MAX_BYTES, *deciding)
        run_checked(sandbox, "reading $LOGS", empty_directories(STAGING) + sample)
        logs = _read(sandbox, STAGING, 2 * MAX_BYTES, deciding)
        logs.warnings.append(f"$LOGS could not be copied whole; at most {MAX_BYTES // MEGABYTE} MB of it were kept")
        return logs


def store_logs(record: TrialRecord, stage: Stage, logs: Logs) -> None:
    """The verdict's files alone may take the names that are reserved for them."""
    for warning in logs.warnings:
        record.warn(warning)
    verdict = logs.verdict_files
    for name, content in verdict.items():
        if name != REPORTER_MARK:
            record.directory.write(stage.grading_name(name), content)
    others = {stage.grading_name(name): content for name, content in logs.files.items() if name not in verdict}
    store_artifacts(record, others)


def _read(sandbox: Sandbox, directory: str, limit: int, deciding: tuple[str, ...]) -> Logs:
    logs = Logs(deciding)
    left_out, example = 0, ""
    with fetch(sandbox, directory, limit=limit) as archive:
        for member in archive:
            name = member_name(member)
            readable = is_plain_file(member) and member.size <= MAX_FILE_BYTES
            if name in deciding and not readable:
                raise GradingError(f"{name} is not a regular file of at most {MAX_FILE_BYTES // MEGABYTE} MB")
            if name and readable and (len(logs.files) < MAX_FILES or name in deciding):
                logs.files[name] = read_member(archive, member)
            elif not member.isdir():
                left_out, example = left_out + 1, example or member.name[:100]
    if left_out:
        logs.warnings.append(
            f"{left_out} entries of $LOGS were left out, such as {example!r}: "
            f"it may hold {MAX_FILES} regular files of up to {MAX_FILE_BYTES // MEGABYTE} MB"
        )
    return logs


# Runs a step's grader in a sandbox, and stores its log and files whatever happens.

_OUTAGE = 2
_CLEARING_TIMEOUT = 300
_UNTOUCHED = "untouched"
# Taken for one that lies in an image, and cannot be read.
_USUAL_SCRIPT = "uvx pytest"
# By the signals that code sends to its parent.
_KILLED = {128 + number for number in (1, 2, 3, 9, 10, 12, 14, 15)}


class OutageError(GradingError):
    """The bench's own `preverify` or `command` says that something it needs is down."""


class DownloadError(OutageError):
    """The grader's log says that it could not fetch its tools. The work may be behind that, or have printed it."""

    def __init__(self, line: str, grade: Grade | None = None) -> None:
        super().__init__(f"the grader could not fetch its tools: {line}")
        self.grade = grade
        """What it gave all the same."""


def downloads_of(trial: Trial, tests: Tests) -> Downloads:
    """By the files as the trial packed them, since those on disk may have been edited since."""
    verifier = trial.task.verifier
    packed = [*tests.parcel.small_files().items(), *trial.files.verifier_setup.small_files().items()]
    files = [content for name, content in packed if re.search(r"\.(ba)?sh$|(^|/)verify$", name)]
    scripts = [verifier.command or "", verifier.preverify or "", *verifier.setup.commands]
    scripts += [_USUAL_SCRIPT] if verifier.tests_in_image else []
    return Downloads.of([*scripts, *(content.decode(errors="replace") for content in files)])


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
            evidence, logs = self._observe(sandbox, self.stage.grading_name("verifier.log"), self._watch())
        store_logs(self.trial.record, self.stage, logs)
        grade = self._judge(evidence, logs)
        if grade.derived_checks:
            self.trial.record.directory.write(self.stage.grading_name(CHECKS), grade.derived_checks)
        return grade

    def as_a_control(self, sandbox: Sandbox, name: str) -> Grade:
        """Only its log is stored."""
        return self._judge(*self._observe(sandbox, f"verifier.{name}.log", self._watch(renaming=name != _UNTOUCHED)))

    def _observe(self, sandbox: Sandbox, log: str, watch: Watch) -> tuple[Evidence, Logs]:
        """Runs the grader. The logs that it gives hold a stray only if that may count."""
        evidence = self._run(sandbox, log, watch)
        logs = self._logs(sandbox, watch)
        if self._strays_matter(evidence, logs, watch):
            if not self._leaves_strays_itself(logs):
                planted = f"the code under test wrote {' and '.join(logs.strays)}"
                logs.warnings.append(f"{planted} in $LOGS, which does not count")
                if any(name in watch.aliases and name not in logs.files for name in logs.strays):
                    logs.rejection = logs.rejection or planted
                logs.strays = {}
            elif not logs.strays.keys().isdisjoint(watch.aliases):
                # The grader may have looked for that file under its new name.
                return self._observe(sandbox, log, self._watch(renaming=False))
        logs.files = logs.strays | logs.files
        # A script's EXIT trap runs on most signals, and sees a status of 0.
        logs.killed = evidence.exit_code in _KILLED and not watch.kills
        return evidence, logs

    def _watch(self, renaming: bool = True) -> Watch:
        if self.tests.grader.by_checks_alone or self.task.verifier.tests_in_image:
            # The first has a supervisor of its own, and the second cannot be read.
            return Watch()
        files = self.trial.files
        setup = {
            name: data
            for parcel in (files.verifier_setup, *files.parcels.values())
            for name, data in parcel.small_files().items()
        }
        return watch_for(self.task, self.tests.grader, self.tests.parcel.small_files(), setup, renaming)

    def _logs(self, sandbox: Sandbox, watch: Watch) -> Logs:
        deciding = (*deciding_files(self.tests.grader), *watch.aliases.values(), *filter(None, [watch.witness]))
        logs = fetch_logs(sandbox, self.task.verifier.logs_dir, deciding)
        sort_out(logs, watch)
        return logs

    def _strays_matter(self, evidence: Evidence, logs: Logs, watch: Watch) -> bool:
        """One that raises no reward counts unasked, as the `junit.xml` that a runner names by itself."""
        if not logs.strays or not logs.strays.keys().isdisjoint(watch.aliases):
            return bool(logs.strays)
        rewards = []
        for files in (logs.verdict_files, logs.strays | logs.verdict_files):
            try:
                grade = judge(self.tests.grader, replace(evidence, files=files))
                rewards.append((grade.reward, grade.credit))
            except GradingError:
                rewards.append((-1, -1))
        return rewards[1] > rewards[0]

    def _leaves_strays_itself(self, logs: Logs) -> bool:
        """A program of the image may write the verdict. It then does so where no agent has worked, too."""
        with self.trial.start() as untouched:
            prepare_untouched(untouched.main, self.trial, self.stage.number)
            watch = self._watch()
            self._run(untouched.main, f"verifier.{_UNTOUCHED}.log", watch)
            return not self._logs(untouched.main, watch).strays.keys().isdisjoint(logs.strays)

    def _judge(self, evidence: Evidence, logs: Logs) -> Grade:
        if logs.rejection:
            return Grade(0.0, 0.0, detail=f"the grading is rejected: {logs.rejection}")
        texts = (content[-MEGABYTE:].decode(errors="replace") for content in logs.files.values())
        unfetched = downloads_of(self.trial, self.tests).failure_in(evidence.output, *texts)
        try:
            grade = judge(self.tests.grader, replace(evidence, files=logs.verdict_files))
        except GradingError as error:
            # A default command passes on the status of whatever it loads, the agent's code included.
            own_command = self.task.verifier.command and not self.tests.grader.by_reward_file
            if evidence.exit_code == _OUTAGE and (evidence.in_preverify or own_command):
                raise OutageError(str(error)) from error
            if unfetched and not isinstance(error, ScaleError):
                raise DownloadError(unfetched) from error
            raise
        if unfetched and grade.reward < 1:
            raise DownloadError(unfetched, grade)
        if logs.killed and grade.reward == 1:
            return Grade(0.0, 0.0, detail=f"the grader reported success, but was killed: {evidence.ending}")
        return grade

    def _run(self, sandbox: Sandbox, log: str, watch: Watch) -> Evidence:
        """Time that ran out while other trials took the grader's cores says nothing of the work."""
        for second_try in (False, True):
            if evidence := self._try(sandbox, log, watch, second_try):
                return evidence
        raise TrialFailure(
            "verifier_error", "the grader ran out of time twice while other trials crowded it; run fewer at once"
        )

    def _try(self, sandbox: Sandbox, log: str, watch: Watch, second_try: bool) -> Evidence | None:
        verifier, place = self.task.verifier, self.trial.request.place
        turn = place.grader(self.task.environment.resources, second_try=second_try)
        # Setup commands have the grader's time limit, and the tests must not lie about where the agent's processes run.
        prepares_in_turn = bool(verifier.setup.commands) or self.handover.in_place
        output = ""
        try:
            if not prepares_in_turn:
                self._prepare(sandbox, watch)
            with turn:
                if prepares_in_turn:
                    self._prepare(sandbox, watch)
                ran = ExecResult(0, "", 0)
                if verifier.preverify:
                    ran = self._exec(sandbox, watch.wrap(verifier.preverify), verifier.timeout)
                output = ran.output
                in_preverify = ran.exit_code != 0
                if not in_preverify:
                    command = watch.wrap(self.tests.grader.command)
                    ran = self._exec(sandbox, command, max(verifier.timeout - ran.duration, 0.001))
                    output += ran.output
                if ran.timed_out and place.was_crowded():
                    return None
        finally:
            self.trial.record.directory.write(log, watch.restore(output))
        if verifier.network.mode != "none":
            # A backend learns that its proxy has died at a switch. Tests that failed on that must not score.
            self._switch_network(sandbox)
        return Evidence(ran.exit_code, watch.restore(output), ran.timed_out, in_preverify)

    def _prepare(self, sandbox: Sandbox, watch: Watch) -> None:
        verifier = self.task.verifier
        self._switch_network(sandbox)
        probe = grader.PROBE if self.tests.grader.needs_pytest else ""
        clear = f"WORKDIR={shlex.quote(self.task.environment.workdir)}\n"
        tests_in_image = verifier.tests_in_image and isinstance(self.handover, Artifacts)
        clear += empty_directories(*(() if tests_in_image else (TESTS,)), verifier.logs_dir) + probe
        if self.handover.in_place and not holds_the_system(self.task.environment.workdir):
            clear += 'cd "$WORKDIR" || exit 0\n'
            clear += call("links", "remove_links_into", TESTS)
        found = run_checked(sandbox, f"emptying {TESTS} and $LOGS", clear, timeout=_CLEARING_TIMEOUT)
        if grader.MISSING in found:
            with Parcel(generated=grader.pytest_packages()) as packages:
                packages.deliver(sandbox, TESTS)
        if not tests_in_image:
            with self.tests.parcel.changed(watch.files) as parcel:
                parcel.deliver(sandbox, TESTS)
        if self.tests.grader.by_reward_file or verifier.user is not None:
            self._open_to_the_grader(sandbox)
        with setup_files(sandbox, self.trial.files.verifier_setup):
            commands = tuple(map(watch.rename, verifier.setup.commands))
            try:
                run_setup(self.trial.acting(sandbox, None, verifier.variables), commands, verifier.timeout)
            except CommandError as error:
                if unfetched := downloads_of(self.trial, self.tests).failure_in(str(error)):
                    raise DownloadError(f"{unfetched}\n{error}") from error
                raise
        self.trial.files.protected.restore(sandbox)
        if verifier.setup.commands:
            clear = f'mkdir -p "$LOGS" && cd "$LOGS" && rm -rf {shlex.join((*VERDICT_FILES, *watch.aliases.values()))}'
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
            variables[grader.KNOWN_PLUGINS] = " ".join(self.trial.files.pytest_plugins)
        return sandbox.exec(self.tests.grader.wrap(command), timeout=timeout, env=variables, cwd=workdir)

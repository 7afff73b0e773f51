"""A trial's stored result and files, from `pending` to its outcome."""

import math
import os
import re
import shutil
import traceback
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from pytest_lemans import __version__
from pytest_lemans.bench.digests import instruction_digest, settings_digest, stored_settings
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import AccountingError, LemansError
from pytest_lemans.gateway.client import endpoint_host
from pytest_lemans.graders.checks import CHECKS, failed_checks
from pytest_lemans.graders.grader import Grade
from pytest_lemans.reports.audit.findings import Layout
from pytest_lemans.reports.audit.report import excuses_of, needs_audit, rules_met
from pytest_lemans.results.files import plain, remove_unfinished_writes
from pytest_lemans.results.identity import AGENTS_MD, READERS_OF_AGENTS_MD, Identity, settings_text
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.model import FORMAT, REFERENCE_AGENTS, Outcome, OutcomeName, Phase, Result, StepResult, Usage
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import Store, StoredTrial, TrialDirectory
from pytest_lemans.sandboxes.protocol import Sandbox, memory_kills
from pytest_lemans.text import listed, one_line, printable, tail
from pytest_lemans.trial.request import Stage, TrialRequest, last_grading_name

# The one place where a failure becomes an outcome.

DETAIL_LIMIT = 4000


class TrialFailure(Exception):
    """Ends a trial as invalid."""

    def __init__(self, name: OutcomeName, detail: str | None) -> None:
        super().__init__(detail)
        self.outcome = outcome(name, detail)


def outcome(name: OutcomeName, detail: str | None = None) -> Outcome:
    return Outcome(name=name, detail=detail[:DETAIL_LIMIT] if detail else None)


@contextmanager
def blame(name: OutcomeName) -> Iterator[None]:
    """Gives an expected failure in the block this outcome. The innermost block wins."""
    try:
        yield
    except LemansError as error:
        raise TrialFailure("accounting_error" if isinstance(error, AccountingError) else name, str(error)) from error


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, TrialFailure):
        return error.outcome
    if isinstance(error, KeyboardInterrupt):
        return outcome("cancelled", "the run was interrupted")
    frames = reversed(traceback.extract_tb(error.__traceback__)[-5:])
    stack = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
    return outcome("harness_crash", "\n".join([f"{type(error).__name__}: {str(error)[:2000]}", *stack]))


# A trial's result while it is being made. It is on disk from the first moment, as `pending`.

REFUSED_HOSTS = "refused_hosts.txt"
GRADING_REFUSED_HOSTS = "verifier.refused_hosts.txt"
_MAX_WARNINGS = 20
_MAX_HELD_BACK = 100


def identity_of(task: Task, model: str | None, redactor: Redactor) -> Identity:
    """As it would be read back from the stored result of such a trial."""
    settings = settings_text(plain(stored_settings(task, model), redactor.text))
    digests = task.task_digest, task.files_digest, task.profile_digest
    return Identity(*digests, settings, _endpoint(task, model), _reads_agents_md(task) or None)


def _reads_agents_md(task: Task) -> bool:
    """As far as the host can tell. One that comes with an image or from `setup` shows only in a trial."""
    if task.agent.name not in READERS_OF_AGENTS_MD or task.agent.options.get("agents_md") is False:
        return False
    if task.agent.removes(AGENTS_MD):
        return False
    workdir = PurePosixPath(task.environment.workdir)
    placed = (workdir / file.name for file in (*task.agent.files, *task.environment.files))
    return workdir / AGENTS_MD in placed or any((task.directory / "environment").rglob(AGENTS_MD))


def _endpoint(task: Task, model: str | None) -> str | None:
    return endpoint_host(task.agent, model) if model and task.agent.name not in REFERENCE_AGENTS else None


def _endpoint_of(request: TrialRequest) -> str | None:
    if request.restart and not request.restart.needs_agent(request.task):
        return request.restart.source.result.endpoint
    return _endpoint(request.task, request.model)


class TrialRecord:
    def __init__(self, request: TrialRequest) -> None:
        task = request.task
        self.directory = Store(request.run.runs_directory).create(task.name, task.agent.name, request.model)
        self.ledger = self.directory.path / LEDGER
        self._sandboxes: list[Sandbox] = []
        self._place = request.place
        self._queued_before = self._queued_before_phase = request.place.waited
        self.result = Result(
            format=FORMAT,
            trial=self.directory.id,
            task=task.name,
            agent=task.agent.name,
            model=request.model,
            variant=task.variant,
            index=request.attempt,
            profile_digest=task.profile_digest,
            task_digest=task.task_digest,
            files_digest=task.files_digest,
            settings_digest=settings_digest(task, request.model),
            instruction_digest=instruction_digest(task),
            revision=request.run.revision,
            lemans_version=__version__,
            run_id=request.run.run_id,
            backend=task.environment.backend,
            isolation=task.verifier.isolation,
            endpoint=_endpoint_of(request),
            settings=stored_settings(task, request.model),
            tags=list(task.tags),
            metadata=dict(task.metadata),
            steps=[] if task.multistep else None,
            total_steps=len(task.steps) if task.multistep else None,
        )
        if task.agent.name not in REFERENCE_AGENTS:
            excuses = set(request.proof.excuses if request.proof else ())
            # A solution that cannot be read is no reason to lose a trial.
            with suppress(LemansError):
                excuses.update(excuses_of(task, Layout.of(self.result)))
            self.result.audit_excuses = sorted(excuses) or None
        self.directory.save(self.result)

    @contextmanager
    def phase(self, name: str, failure: OutcomeName) -> Iterator[None]:
        phases = self.result.phases
        # A recovered step goes on with the phase that it inherited.
        if not phases or phases[-1].name != name:
            phases.append(Phase(name=name, started_at=datetime.now(UTC)))
        phase = phases[-1]
        phase.finished_at, self._queued_before_phase = None, self._place.waited
        self.directory.save(self.result)
        try:
            with blame(failure):
                yield
        finally:
            phase.finished_at = datetime.now(UTC)
            self.result.queue_wait = round(self._place.waited - self._queued_before, 1) or None

    def add_step(self, stage: Stage, outcome: Outcome) -> None:
        """Called as the step's agent phase ends."""
        if self.result.steps is not None:
            phase = self.result.phases[-1]
            usage = usage_of(spend for spend in read_spend(self.ledger) if spend.step == stage.number)
            seconds = (datetime.now(UTC) - phase.started_at).total_seconds() if phase.started_at else 0
            seconds -= self._place.waited - self._queued_before_phase
            self.result.steps.append(StepResult(outcome=outcome, usage=usage, duration=round(seconds, 1)))

    def grade_step(self, stage: Stage, grade: Grade) -> None:
        if self.result.steps:
            step = self.result.steps[stage.number - 1]
            step.reward, step.rewards = grade.reward, dict(grade.rewards) or None

    def watch(self, sandbox: Sandbox) -> None:
        """Note its image now, and at the end the hosts that it was refused."""
        self.result.image_id = self.result.image_id or sandbox.image_id
        self._sandboxes.append(sandbox)

    @contextmanager
    def grading_refusals(self, sandbox: Sandbox, stage: Stage) -> Iterator[None]:
        """Also store apart the hosts that `sandbox` is first refused during the block."""
        earlier = set(sandbox.refused_hosts())
        try:
            yield
        finally:
            refused = [host for host in sandbox.refused_hosts() if host not in earlier]
            self._store_hosts(stage.grading_name(GRADING_REFUSED_HOSTS), refused)

    def warn(self, warning: str) -> None:
        warnings = self.result.warnings or []
        self.result.warnings = [*warnings, one_line(warning, 500)][:_MAX_WARNINGS]

    def set_grading_aside(self, earlier: Collection[Path], log: str) -> None:
        """Make room for a second grading of a step. Of all that is new since `earlier`, patches and a log stay."""
        for path in set(self.directory.path.iterdir()).difference(earlier):
            if re.fullmatch(r"verifier(\.\d+)?\.log", path.name):
                path.replace(path.with_name(log))
            elif not TRIAL_FILE.fullmatch(path.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def hold_back(self, paths: Iterable[str]) -> None:
        known = dict.fromkeys([*(self.result.held_back or ()), *(one_line(path, 300) for path in paths)])
        self.result.held_back = list(known)[:_MAX_HELD_BACK] or None

    def usage(self) -> Usage:
        """All that was spent so far."""
        return usage_of(read_spend(self.ledger))

    def finish(self, outcome: Outcome, grade: Grade | None = None) -> None:
        self._store_hosts(REFUSED_HOSTS, (host for sandbox in self._sandboxes for host in sandbox.refused_hosts()))
        self.result.outcome = outcome
        self.result.usage = self.usage()
        self.result.memory_kills = sum(map(memory_kills, self._sandboxes)) or None
        if grade:
            self.result.reward, self.result.credit = grade.reward, grade.credit
            self.result.rewards = dict(grade.rewards) or None
            self.result.features = grade.features or None
            self.result.grade_detail = grade.detail
        self.directory.save(self.result)
        # Only once the grade is safe. Here it is done side by side, where a run's summary would do them in turn.
        if needs_audit(self.result):
            self.result.audit_rules = rules_met(self.directory.path)
            with suppress(OSError):
                self.directory.save(self.result)

    def _store_hosts(self, name: str, hosts: Iterable[str]) -> None:
        if distinct := dict.fromkeys(hosts):
            self.directory.write(name, "".join(f"{one_line(host, 300)}\n" for host in distinct))


# Stores files whose names come from an agent or a grader, without letting one pose as the harness's own.

GRADING_FILE = re.compile(
    r"verifier(\.\w+)*\.log|(verifier\.refused_hosts|reward)(\.\d+)*\.txt"
    r"|(checks|reward)(\.\d+)*\.json|junit(\.\d+)*\.xml"
)
"""The harness's files that belong to one grading."""
TRIAL_FILE = re.compile(
    r"(result|trajectory|agent\.result)(\.\w+)*\.json|agent(\.\d+)*\.patch|work(\.\d+)*\.tgz"
    r"|(spend|agent\.history|agent\.traffic)(\.\d+)*\.jsonl|refused_hosts(\.\d+)*\.txt|previous_grades"
)
"""Those that outlast it."""
_HARNESS_FILE = re.compile(f"{GRADING_FILE.pattern}|{TRIAL_FILE.pattern}")
_MAX_DEPTH = 16
_MAX_NAME_BYTES = 200


def store_artifacts(record: TrialRecord, files: Mapping[str, bytes]) -> None:
    """Refusals share one warning, so that many of them cannot crowd out others."""
    refused = [
        f"{name[:100]!r} ({refusal})"
        for name, content in files.items()
        if (refusal := _refusal(name) or _write(record, name, content))
    ]
    if refused:
        record.warn(f"{len(refused)} of the sandbox's files were not stored: {', '.join(refused)}")


def _refusal(name: str) -> str | None:
    parts = name.split("/")
    if printable(name) != name or any(part in ("", ".", "..") or re.search(r"[\n\t\\]", part) for part in parts):
        return "its name is not a plain relative path"
    if len(parts) > _MAX_DEPTH or len(name.encode()) > 4 * _MAX_NAME_BYTES:
        return "its path is too long"
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        return "its name is too long"
    folded = [_folded(part) for part in parts]
    # git obeys a planted repository, which a HEAD is enough to mark, and a .gitignore could hide the trial from it.
    speaks_to_git = parts[-1] == "HEAD" or any(part.startswith(".git") for part in folded)
    # Readers take a result.json at any depth for a trial.
    if _HARNESS_FILE.fullmatch(folded[0]) or "result.json" in folded or speaks_to_git:
        return "that name is reserved"
    return None


def _folded(name: str) -> str:
    """Names that some file system takes for the same come out equal."""
    visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFKC", visible).casefold().rstrip(". ")


def _write(record: TrialRecord, name: str, content: bytes) -> str | None:
    try:
        if (record.directory.path / name).exists():
            return "the trial already has a file of that name"
        record.directory.write(name, content)
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or "this machine cannot spell its name"
    return None


# Closes the record of a trial whose process died.


def settle_abandoned(directory: TrialDirectory, outcome: OutcomeName, detail: str) -> Result:
    """Give a pending result this outcome and its ledger's spend. A finished one stays as it is."""
    result = directory.load()
    if result.outcome.name == "pending":
        remove_unfinished_writes(directory.path, before=math.inf)
        result.outcome = Outcome(name=outcome, detail=detail)
        result.usage = usage_of(read_spend(directory.path / LEDGER))
        directory.save(result)
    return result


# What a stored trial's grading said, as lines that are safe to show.

_MOST_CHECKS = 20
_MOST_LINES = 30
_LOG_BYTES = 16_000


def grading_lines(trial: StoredTrial) -> list[str]:
    """What the trial's last grading said."""
    result, directory = trial.result, trial.directory.path
    lines = [f"grade: {one_line(result.grade_detail, 500)}"] if result.grade_detail else []
    if result.held_back:
        lines.append(f"held back from the grader: {listed(result.held_back, most=5)}")
    checks_file, log_file = (last_grading_name(result, name) for name in (CHECKS, "verifier.log"))
    if checks := failed_checks(directory / checks_file):
        lines += ["failed checks:", *(f"  - {one_line(check)}" for check in checks[:_MOST_CHECKS])]
        if len(checks) > _MOST_CHECKS:
            lines.append(f"  and {len(checks) - _MOST_CHECKS} more")
    if log := end_of(directory / log_file):
        lines += [f"end of {log_file}:", *quoted(log)]
    return lines


def quoted(text: str) -> list[str]:
    """Behind a bar, no line can pass for pytest's own, or for a command to a CI service."""
    return [f"  | {line}".rstrip() for line in tail(printable(text), 3000).splitlines()[-_MOST_LINES:]]


def end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            return file.read(_LOG_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""

"""A trial's result while it is being made. It is on disk from the first moment, as `pending`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from pytest_lemans import __version__
from pytest_lemans.bench.settings import instruction_digest, settings_digest, stored_settings
from pytest_lemans.bench.task import Task
from pytest_lemans.gateway.hosts import endpoint_host
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.results.encoding import plain
from pytest_lemans.results.identity import Identity, settings_text
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.model import FORMAT, Outcome, OutcomeName, Phase, Result, StepResult, Usage
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import Store
from pytest_lemans.sandboxes.protocol import Sandbox, memory_kills
from pytest_lemans.text import one_line
from pytest_lemans.trial.outcomes import blame
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.stage import Stage

REFUSED_HOSTS = "refused_hosts.txt"
GRADING_REFUSED_HOSTS = "verifier.refused_hosts.txt"
_MAX_WARNINGS = 20


def identity_of(task: Task, model: str | None, redactor: Redactor) -> Identity:
    """As it would be read back from the stored result of such a trial."""
    settings = settings_text(plain(stored_settings(task, model), redactor.text))
    return Identity(task.task_digest, task.files_digest, task.profile_digest, settings, _endpoint(task, model))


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
        self.directory.save(self.result)

    @contextmanager
    def phase(self, name: str, failure: OutcomeName) -> Iterator[None]:
        phases = self.result.phases
        # A recovered step goes on with the phase that it inherited.
        if not phases or phases[-1].name != name:
            phases.append(Phase(name=name, started_at=datetime.now(UTC)))
        phase = phases[-1]
        phase.finished_at = None
        self.directory.save(self.result)
        try:
            with blame(failure):
                yield
        finally:
            phase.finished_at = datetime.now(UTC)

    def add_step(self, stage: Stage, outcome: Outcome) -> None:
        """Called as the step's agent phase ends."""
        if self.result.steps is not None:
            phase = self.result.phases[-1]
            usage = usage_of(spend for spend in read_spend(self.ledger) if spend.step == stage.number)
            seconds = (datetime.now(UTC) - phase.started_at).total_seconds() if phase.started_at else 0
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

    def _store_hosts(self, name: str, hosts: Iterable[str]) -> None:
        if distinct := dict.fromkeys(hosts):
            self.directory.write(name, "".join(f"{one_line(host, 300)}\n" for host in distinct))

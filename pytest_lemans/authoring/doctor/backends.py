"""Tries a backend: starts a sandbox, runs a command in it, and removes it."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pytest_lemans.authoring.doctor.diagnosis import Diagnosis, explained
from pytest_lemans.authoring.doctor.images import spare_images
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Bench, EnvironmentSettings, Image, Network, Resources, Task
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.commands import run_checked
from pytest_lemans.sandboxes.labels import RUN, sandbox_labels
from pytest_lemans.sandboxes.protocol import Backend, Sandbox, SandboxSpec
from pytest_lemans.sandboxes.sweep import sweep

# Bounds the bill if this process is killed.
_LIFETIME = 600
_SMALLEST = Resources(cpus=1, memory=1024, storage=3072)


@dataclass(frozen=True)
class BackendTest:
    name: str
    kind: type[Backend]
    bench: Bench | None
    tasks: Sequence[Task]
    """Those that are to run on it. Each is checked, and the first one's sandbox is started."""
    say: Callable[[str], None]
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def run(self) -> Diagnosis:
        subject = f"backend {self.name}"
        try:
            backend = self.kind()
            specs = self._checked_specs(backend)
        except Exception as error:
            return Diagnosis(subject, "not set up" if isinstance(error, ConfigError) else "FAILED", explained(error))
        try:
            return Diagnosis(subject, "ok", self._try_out(backend, specs))
        except Exception as error:
            return Diagnosis(subject, "FAILED", explained(error))

    def _checked_specs(self, backend: Backend) -> list[SandboxSpec]:
        """The sandboxes to try, until one starts."""
        own = [self._spec_of(task.as_variant(name)) for task in self.tasks for name in task.variants or [None]]
        for spec in own:
            backend.check(spec)
        if own:
            return own[:1]
        bare = EnvironmentSettings(self.name, resources=_SMALLEST, network=Network("none"))
        spare = [self._spec(replace(bare, image=image)) for image in spare_images(self.name, self.bench)]
        backend.check(spare[0])
        return spare

    def _spec_of(self, task: Task) -> SandboxSpec:
        policies = (task.agent.network, task.verifier.network)
        return replace(self._spec(task.environment), policies=policies, writable=(task.verifier.logs_dir,))

    def _spec(self, environment: EnvironmentSettings) -> SandboxSpec:
        return SandboxSpec(
            environment=replace(environment, sandbox_ttl=_LIFETIME),
            labels=sandbox_labels(task="doctor", trial=f"doctor-{self.run_id}", run=self.run_id),
            hidden_paths=self.bench.source_directories if self.bench else (),
            progress=self.say,
        )

    def _try_out(self, backend: Backend, specs: list[SandboxSpec]) -> str:
        if self.name == "daytona":
            self.say(
                f"starting a sandbox{_of(specs[0].environment.image)} on Daytona, which costs money. It is removed at "
                "once; its snapshot stays in the account. Name other backends with --backend to leave this out."
            )
        started = time.monotonic()
        spec, sandbox = _start_one(backend, specs)
        try:
            self._use(sandbox, spec)
        finally:
            sandbox.stop()
        # `stop` never raises, so only a listing shows whether it worked.
        if failures := sweep(backend, lambda labels: labels.get(RUN) == self.run_id).failures:
            raise SandboxError(f"{failures[0]}\nRun `lemans cleanup --backend {self.name}`.")
        image = "" if self.name == "local" else _of(spec.environment.image)
        return f"Started a sandbox{image}, ran a command and removed it ({time.monotonic() - started:.1f} s)."

    def _use(self, sandbox: Sandbox, spec: SandboxSpec) -> None:
        answer = run_checked(sandbox, "the test command", "echo $((6 * 7))", cwd=spec.environment.workdir or None)
        if "42" not in answer.split():
            raise SandboxError(
                "The sandbox started, but a command's output did not come back. "
                "Run the conformance suite of docs/backends.md on this backend."
            )
        # A borrowed image need not be fit for trials.
        needs_git = spec.environment.needs_git and (self.tasks or self.name == "local")
        if needs_git and sandbox.exec("type -P git").exit_code != 0:
            place = "on this machine" if self.name == "local" else "in the image"
            raise SandboxError(f"The sandbox has no git, which every trial needs. Install git {place}.")
        for policy in dict.fromkeys(spec.policies):
            sandbox.switch_network(policy)


def _start_one(backend: Backend, specs: list[SandboxSpec]) -> tuple[SandboxSpec, Sandbox]:
    for spec in specs[:-1]:
        try:
            return spec, backend.start(spec)
        except SandboxError:
            continue
    return specs[-1], backend.start(specs[-1])


def _of(image: Image | None) -> str:
    if image is None:
        return ""
    return f" of {shown(image.dockerfile) if image.dockerfile else image.reference}"

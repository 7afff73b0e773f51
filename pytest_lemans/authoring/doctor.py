"""`lemans doctor`: whether this machine can run a bench."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.agents.reference import NopAgent
from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import find_bench
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Bench, EnvironmentSettings, Image, Network, Prices, Resources, Task
from pytest_lemans.errors import ConfigError, GatewayError, LemansError, SandboxError, UnsupportedError
from pytest_lemans.gateway.client import GatewayClient, GatewayProcess
from pytest_lemans.sandboxes.common import run_checked
from pytest_lemans.sandboxes.leftovers import RUN, sandbox_labels, sweep
from pytest_lemans.sandboxes.protocol import Backend, Sandbox, SandboxSpec, capabilities, held_images
from pytest_lemans.session.embedded import known_parts
from pytest_lemans.text import counted, listed
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.request import RunContext, TrialRequest, require, resolve

# One line of the doctor's report.

State = Literal["ok", "note", "not set up", "warning", "FAILED"]


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    state: State
    detail: str
    """For a failure, the cause and the fix."""


def explained(error: Exception) -> str:
    """An extension may raise anything, and the rest must still be examined."""
    return str(error) if isinstance(error, LemansError) else f"{type(error).__name__}: {error}"


# Chooses an image to try a backend with, where no task of the bench runs on it.

_PUBLIC_IMAGE = "debian:stable-slim"

_WITH_BASH = ("debian", "ubuntu", "lemans-", "python", "ruby", "node")
_MOST_TRIED = 4


def _spare_images(backend: Backend, bench: Bench | None) -> list[Image | None]:
    """In the order to try them, since one that the backend happens to hold may have no bash."""
    if not capabilities(backend).runs_image:
        return [None]
    own = next((task.environment.image for task in (bench.tasks if bench else ()) if task.environment.image), None)
    # To pay for building the bench's image would be more than the question is worth.
    if own and not capabilities(backend).billed:
        return [own]
    sizes = held_images(backend)
    # The likeliest to have bash come first, and of those the smallest.
    held = sorted(sizes, key=lambda tag: (not tag.startswith(_WITH_BASH) or "alpine" in tag, sizes[tag], tag))
    return [
        Image(sha256(reference.encode()), reference=reference) for reference in (*held[:_MOST_TRIED], _PUBLIC_IMAGE)
    ]


# Tries a backend: starts a sandbox, runs a command in it, and removes it.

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
    allowed: RunContext = field(default_factory=lambda: RunContext("doctor", Path()))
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
        spare = [self._spec(replace(bare, image=image)) for image in _spare_images(backend, self.bench)]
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
            variables=resolve(environment.variables, self.allowed) if environment.compose else {},
            host_variables=self.allowed.host_variables,
            trusts_compose=self.allowed.trusts_compose,
        )

    def _try_out(self, backend: Backend, specs: list[SandboxSpec]) -> str:
        if capabilities(backend).billed:
            self.say(
                f"starting a sandbox{_of(specs[0].environment.image)} on {self.name.capitalize()}, which costs money. "
                "It is removed at once; its snapshot stays in the account. "
                "Name other backends with --backend to leave this out."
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
        image = _of(spec.environment.image) if capabilities(backend).runs_image else ""
        return f"Started a sandbox{image}, ran a command and removed it ({time.monotonic() - started:.1f} s)."

    def _use(self, sandbox: Sandbox, spec: SandboxSpec) -> None:
        answer = run_checked(sandbox, "the test command", "echo $((6 * 7))", cwd=spec.environment.workdir or None)
        if "42" not in answer.split():
            raise SandboxError(
                "The sandbox started, but a command's output did not come back. "
                "Run the conformance suite of docs/extensions.md on this backend."
            )
        in_image = capabilities(self.kind).runs_image
        # A borrowed image need not be fit for trials.
        needs_git = spec.environment.needs_git and (self.tasks or not in_image)
        if needs_git and sandbox.exec("type -P git").exit_code != 0:
            place = "in the image" if in_image else "on this machine"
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


# Asks the agents and the gateway what a run would ask them before its first trial. No model is called.

_Priced = dict[tuple[str, Prices | None], None]

# With this the gateway has nothing to say of a price, so what it says is of the name or the key.
_ANY_PRICE = Prices(0, 0)
_MOST_SHOWN = 5


def _examine_agents(bench: Bench, agents: Mapping[str, type[Agent]]) -> Iterator[Diagnosis]:
    problems: dict[str, dict[str, None]] = {}
    priced: _Priced = {}
    for task, model in _entrants(bench):
        found = problems.setdefault(task.agent.name, {})
        try:
            agent = _built(task, model, agents)
            if model and agent.uses_gateway:
                priced[model, task.agent.prices_of(model)] = None
            agent.check(task)
        except UnsupportedError:
            # It has been reported as skipped.
            continue
        except Exception as error:
            found[explained(error)] = None
    for name, found in problems.items():
        if not found:
            yield Diagnosis(f"agent {name}", "ok", "It accepts every task.")
            continue
        more = [f"and {len(found) - _MOST_SHOWN} more"] if len(found) > _MOST_SHOWN else []
        yield Diagnosis(f"agent {name}", "FAILED", "\n".join([*list(found)[:_MOST_SHOWN], *more]))
    if priced:
        try:
            yield from _examine_models(priced)
        except GatewayError as error:
            yield Diagnosis("gateway", "FAILED", str(error))


def _entrants(bench: Bench) -> Iterator[tuple[Task, str | None]]:
    for variant, models in bench.variants.items() or [(None, bench.models)]:
        for task in bench.tasks:
            yield from ((task.as_variant(variant), model) for model in models or [None])


def _built(task: Task, model: str | None, agents: Mapping[str, type[Agent]]) -> Agent:
    kind = agents.get(task.agent.name)
    if kind is None:
        fix = f"Set agent.name to one of {listed(agents, most=50)}, or load its extension with --require."
        raise ConfigError(f"There is no such agent. {fix}")
    if kind.uses_model and model is None:
        raise ConfigError("It needs a model. Set agent.model in the bench file.")
    return kind(task.agent, model)


def _examine_models(priced: _Priced) -> Iterator[Diagnosis]:
    process = GatewayProcess.start()
    try:
        gateway = GatewayClient(process.address)
        yield from dict.fromkeys(_examine_model(gateway, model, prices) for model, prices in priced)
    finally:
        process.stop()


def _examine_model(gateway: GatewayClient, model: str, prices: Prices | None) -> Diagnosis:
    subject = f"model {model}"
    access, anything = _refusal(gateway, model, _ANY_PRICE), _refusal(gateway, model, prices)
    if refusals := list(dict.fromkeys(filter(None, (access, anything)))):
        if access == anything and prices is None:
            refusals.append("Its price can be checked once that is mended.")
        return Diagnosis(subject, "FAILED", "\n".join(refusals))
    price = "agent.prices prices it" if prices else "its calls can be priced"
    return Diagnosis(subject, "ok", f"No key is missing, and {price}. Only a run shows whether a key is valid.")


def _refusal(gateway: GatewayClient, model: str, prices: Prices | None) -> str | None:
    try:
        gateway.check(model, prices)
    except ConfigError as error:
        return str(error)
    return None


# Finds the tasks that a run would skip, so that they fail no other diagnosis.


def _without_skipped(
    bench: Bench,
    agents: Mapping[str, type[Agent]],
    backends: Mapping[str, type[Backend]],
    chosen: Sequence[str],
    allowed: RunContext,
) -> tuple[Bench, list[Diagnosis]]:
    run = replace(allowed, hidden_paths=bench.source_directories)
    model = next(iter(bench.models), None)
    built: dict[str, Backend] = {}
    kept, diagnoses = [], []

    def refusal(task: Task, name: str) -> str | None:
        # Any other fault is for the diagnosis of the backend or the agent.
        with suppress(Exception):
            agent = agents[task.agent.name] if model or not agents[task.agent.name].uses_model else NopAgent
            if name not in built:
                built[name] = backends[name]()
            try:
                preflight(TrialRequest(_on(name, task), model, 1, agent, built[name], run))
            except UnsupportedError as error:
                return str(error)
        return None

    for task in bench.tasks:
        if task.broken:
            diagnoses.append(Diagnosis(f"task {task.name}", "FAILED", f"It is broken: {task.unsupported}"))
            continue
        reasons = (refusal(task, name) for name in chosen or [task.environment.backend])
        if reason := task.unsupported or next(filter(None, reasons), None):
            diagnoses.append(Diagnosis(f"task {task.name}", "warning", f"It will be skipped: {reason}"))
            continue
        kept.append(task)
        try:
            require([task.environment.variables, *(task.during(step).verifier.variables for step in task.steps)], run)
        except ConfigError as error:
            diagnoses.append(Diagnosis(f"task {task.name}", "FAILED", str(error)))
    return replace(bench, tasks=tuple(kept)), diagnoses


# Examines the bench, the backends, the agents and the models, in that order.


def examine(
    path: Path | None,
    chosen: Sequence[str],
    required: Sequence[Path],
    say: Callable[[str], None],
    host_variables: tuple[str, ...] = (),
    trusts_compose: bool = False,
) -> Iterator[Diagnosis]:
    """Each diagnosis as soon as it is known. `say` is told of work that is slow or costs money, before it starts."""
    agents, backends = known_parts(required, path and find_bench(path))
    if unknown := set(chosen) - backends.keys():
        raise ConfigError(f"unknown backend {listed(unknown)}; give --backend one of: {listed(backends, most=50)}")
    allowed = RunContext("doctor", Path(), host_variables=host_variables, trusts_compose=trusts_compose)
    bench, diagnoses = _load(path)
    yield from diagnoses
    if bench:
        bench, diagnoses = _without_skipped(bench, agents, backends, chosen, allowed)
        yield from diagnoses

    needed = set(chosen) or {task.environment.backend for task in (bench.tasks if bench else ())}
    for name in sorted(needed - backends.keys()):
        fix = f"Set environment.backend to one of {listed(backends, most=50)}, or load its extension with --require."
        yield Diagnosis(f"backend {name}", "FAILED", f"There is no such backend. {fix}")
    states = set()
    slow = {name for name, kind in backends.items() if capabilities(kind).runs_image}
    for name in sorted(set(chosen) or backends, key=lambda name: (name not in needed, name in slow, name)):
        tasks = [task for task in (bench.tasks if bench else ()) if chosen or task.environment.backend == name]
        diagnosis = BackendTest(name, backends[name], bench, [_on(name, task) for task in tasks], say, allowed).run()
        if name in needed and diagnosis.state == "not set up":
            diagnosis = replace(diagnosis, state="FAILED")
        elif name not in needed and bench and diagnosis.state == "FAILED":
            diagnosis = replace(diagnosis, state="warning", detail=f"{diagnosis.detail}\nThe bench does not use it.")
        states.add(diagnosis.state)
        yield diagnosis
    if not needed and states == {"not set up"}:
        yield Diagnosis("backends", "FAILED", "None is set up, and a bench needs one. Apply one of the fixes above.")
    if bench:
        yield from _examine_agents(bench, agents)


def _load(path: Path | None) -> tuple[Bench | None, list[Diagnosis]]:
    if path is None:
        return None, [Diagnosis("bench", "note", "There is none here. To check keys and prices, give --bench DIR.")]
    try:
        bench = load_bench(path)
    except ConfigError as error:
        return None, [Diagnosis("bench", "FAILED", str(error))]
    if bench.tasks:
        loaded = Diagnosis("bench", "ok", f"{shown(bench.directory)} has {counted(len(bench.tasks), 'task')}.")
    else:
        loaded = Diagnosis("bench", "FAILED", f"{shown(bench.directory)} has no tasks. Add one with `lemans new NAME`.")
    return bench, [loaded, *(Diagnosis("bench", "warning", warning) for warning in bench.warnings)]


def _on(backend: str, task: Task) -> Task:
    return replace(task, environment=replace(task.environment, backend=backend))

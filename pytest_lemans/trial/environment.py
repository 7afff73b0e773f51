"""A trial's sandboxes up to the task's starting state, and the checks before any is started."""

import importlib
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from pytest_lemans.agents.command import CommandAgent
from pytest_lemans.agents.miniswen import MiniswenAgent
from pytest_lemans.agents.protocol import SKILLS_DIRECTORY
from pytest_lemans.agents.reference import OracleAgent
from pytest_lemans.bench.task import (
    FROM_IMAGE,
    MAIN_SERVICE,
    EnvironmentSettings,
    Step,
    Task,
    Variables,
    VerifierSettings,
)
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.graders.grader import Grader, grader_for, is_graded, list_plugins, plugins_in
from pytest_lemans.sandboxes.archive import Parcel, spool, storage_bytes
from pytest_lemans.sandboxes.changes import Changes, watch
from pytest_lemans.sandboxes.common import APPLY_PATCH, CommandError, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.leftovers import sandbox_labels
from pytest_lemans.sandboxes.protocol import (
    Sandbox,
    SandboxSpec,
    SharedFolder,
    capabilities,
    granted,
    image_variables,
    network_of,
)
from pytest_lemans.text import one_line
from pytest_lemans.trial.commands import STAGING, Processes, TaskSandbox, await_health, call, script, workdir_of
from pytest_lemans.trial.record import TrialRecord, blame
from pytest_lemans.trial.request import RunContext, TrialRequest, require, resolve, with_server_variables
from pytest_lemans.waiting import interruptibly

# Keeps the paths of `restore` on the host, out of the agent's reach, and puts them back before grading.

_TIMEOUT = 300


class ProtectedPaths:
    def __init__(self, task: Task) -> None:
        self._paths = [path.rstrip("/") for path in task.verifier.restore]
        self._workdir = task.environment.workdir
        self._limit = storage_bytes(task.environment)
        self._archive = spool()

    def snapshot(self, sandbox: Sandbox) -> None:
        if self._paths:
            self._run(sandbox, empty_directories(STAGING) + call("restore", "set_aside", STAGING, *self._paths))
            sandbox.download(STAGING, self._archive, limit=self._limit)
            self._run(sandbox, remove_directories(STAGING))

    def restore(self, sandbox: Sandbox) -> None:
        """A path that was absent from the snapshot is removed."""
        if self._paths:
            self._run(sandbox, empty_directories(STAGING))
            self._archive.seek(0)
            sandbox.upload(self._archive, STAGING)
            self._run(sandbox, call("restore", "put_back", STAGING) + remove_directories(STAGING))

    def _run(self, sandbox: Sandbox, command: str) -> None:
        run_checked(sandbox, "copying the paths of `restore`", command, timeout=_TIMEOUT, cwd=self._workdir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()


# A task's files, packed before the trial spends anything, so that an edit during it cannot change the grade.

ENVIRONMENT_PATCH = "environment.patch"


@dataclass(frozen=True)
class Tests:
    """What grades one step."""

    grader: Grader
    parcel: Parcel


@dataclass(frozen=True)
class TaskFiles:
    parcels: dict[tuple[TaskFile, ...], Parcel]
    """By their files: those of each environment, of its setup, and of each step."""
    verifier_setup: Parcel
    agent_files: dict[str, Parcel]
    """By what their names start with: `/`, `~/`, or nothing for the workdir."""
    protected: ProtectedPaths
    tests: list[Tests | None]
    """One for each step; None where it is not graded."""
    pytest_plugins: list[str] = field(default_factory=list)
    """Those that the agent's sandbox had before the agent came, and that a grader may therefore load."""

    def note_plugins(self, sandbox: Sandbox, workdir: str) -> None:
        graders = [each.grader for each in self.tests if each and each.grader.needs_pytest]
        if graders:
            command = list_plugins(dict.fromkeys(python for grader in graders for python in grader.pythons))
            listed = run_checked(sandbox, "listing pytest's plugins", f"{command}true", cwd=workdir)
            self.pytest_plugins[:] = plugins_in(listed)


@contextmanager
def packed(task: Task) -> Iterator[TaskFiles]:
    with ExitStack() as parcels:

        def tests_of(step: Step) -> Tests:
            grader = grader_for(task.during(step), step)
            return Tests(grader, parcels.enter_context(Parcel(step.tests, grader.support)))

        owns = (task.during(step).verifier.environment for step in task.steps)
        environments = [task.environment, *filter(None, owns)]
        groups = [*map(files_of_setup, environments), *(each.files for each in environments)]
        groups += [task.agent.skills, *(step.files for step in task.steps)]
        yield TaskFiles(
            parcels={files: parcels.enter_context(Parcel(files)) for files in dict.fromkeys(groups)},
            verifier_setup=parcels.enter_context(Parcel(task.verifier.setup.files)),
            agent_files={
                root: parcels.enter_context(Parcel(files)) for root, files in _by_root(task.agent.files).items()
            },
            protected=parcels.enter_context(ProtectedPaths(task)),
            tests=[tests_of(step) if is_graded(task, step) else None for step in task.steps],
        )


def files_of_setup(environment: EnvironmentSettings) -> tuple[TaskFile, ...]:
    patches = [replace(environment.patch, name=ENVIRONMENT_PATCH)] if environment.patch else []
    return (*environment.setup.files, *patches, *filter(None, [environment.source]))


def _by_root(files: tuple[TaskFile, ...]) -> dict[str, list[TaskFile]]:
    roots: dict[str, list[TaskFile]] = {}
    for file in files:
        root = next(root for root in ("/", "~/", "") if file.name.startswith(root))
        roots.setdefault(root, []).append(replace(file, name=file.name.removeprefix(root)))
    return roots


# Brings a sandbox to the task's starting state.

MAIN = MAIN_SERVICE
SETUP_FILES = f"{STAGING}/setup"
_TASK_LOGS = ("/logs/agent", "/logs/artifacts")
_REQUIRE_GIT = "type -P git >/dev/null || { echo 'The image has no git on its PATH. Install git in it.'; exit 127; }\n"


def sandbox_spec(request: TrialRequest, trial_id: str, environment: EnvironmentSettings | None = None) -> SandboxSpec:
    """For the agent's sandbox, or for a grader's own if that `environment` is given. It covers every step."""
    task, run = request.task, request.run
    phases = [task.during(step) for step in task.steps]
    if environment:
        verifiers = [each.verifier for each in phases if each.verifier.environment == environment] or [task.verifier]
        policies = [verifier.network for verifier in verifiers]
        users = [verifier.user for verifier in verifiers]
    else:
        environment = task.environment
        verifiers = [each.verifier for each in phases]
        here = [verifier for verifier in verifiers if not verifier.environment]
        policies = [*(each.agent.network for each in phases), *(verifier.network for verifier in here)]
        policies += [environment.network] if any(map(needs_preparing, task.steps)) else []
        users = [*(each.agent.user for each in phases), *(verifier.user for verifier in here)]
        users += [each.user for verifier in verifiers for each in verifier.collectors if each.service == MAIN]
    users += [_health_user(task)] if environment.healthcheck else []
    return SandboxSpec(
        environment=environment,
        labels=sandbox_labels(task=task.name, trial=trial_id, run=run.run_id),
        policies=tuple(dict.fromkeys(policies)),
        writable=tuple(dict.fromkeys(verifier.logs_dir for verifier in verifiers)),
        users=tuple(user for user in dict.fromkeys(users) if user is not None),
        variables=resolve(environment.variables, run),
        host_paths=run.host_paths,
        hidden_paths=run.hidden_paths,
        progress=run.progress,
        host_variables=run.host_variables,
        trusts_compose=run.trusts_compose,
    )


@dataclass(frozen=True)
class Environment:
    """Running sandboxes that share a network, by name. The task's commands run in the main one."""

    settings: EnvironmentSettings
    """With the workdir that it really has."""
    sandboxes: Mapping[str, Sandbox]
    idle_processes: int | None = None
    """How many the backend itself runs there. They are counted only for a task's own solution."""
    around_install: tuple[Changes, Changes] | None = None
    """Its changes before and after an agent's `install` ran in it."""

    @property
    def main(self) -> Sandbox:
        return self.sandboxes[MAIN]

    def stop(self) -> None:
        for sandbox in self.sandboxes.values():
            sandbox.stop()


@dataclass(frozen=True)
class Trial:
    """A trial in progress: what was asked for, what is known so far, and the task's files."""

    request: TrialRequest
    record: TrialRecord
    files: TaskFiles

    @property
    def task(self) -> Task:
        return self.request.task

    @property
    def run(self) -> RunContext:
        return self.request.run

    def during(self, step: Step) -> "Trial":
        return replace(self, request=replace(self.request, task=self.task.during(step)))

    def within(self, environment: Environment) -> "Trial":
        return replace(self, request=replace(self.request, task=replace(self.task, environment=environment.settings)))

    def acting(self, sandbox: Sandbox, user: str | None = None, variables: Variables | None = None) -> TaskSandbox:
        """`variables` are laid over the environment's."""
        values = resolve({**self.task.environment.variables, **(variables or {})}, self.run)
        return TaskSandbox(sandbox, values, user, self.request.place)

    @contextmanager
    def start(
        self, settings: EnvironmentSettings | None = None, shared: SharedFolder | None = None
    ) -> Iterator[Environment]:
        """The agent's environment at the task's starting state, or with `settings` a grader's own."""
        with ExitStack() as running:
            with blame("environment_error"):
                spec = replace(sandbox_spec(self.request, self.record.result.trial, settings), shared=shared)
                sandbox, idle = self._start(spec, running), None
                if not settings and self.task.is_sealed:
                    watch(sandbox)
                    idle = len(Processes.record(sandbox).recorded) if self.request.is_solution else None
                ready = replace(spec.environment, workdir=workdir_of(sandbox, spec.environment))
                self._set_up(sandbox, ready, spec.variables)
            yield Environment(ready, {MAIN: sandbox}, idle)

    @contextmanager
    def start_beside(self, other: Environment) -> Iterator[Environment]:
        """A sandbox of the bare image, on the network of `other` where the backend can do that."""
        with ExitStack() as running:
            with blame("environment_error"):
                spec = sandbox_spec(self.request, self.record.result.trial)
                spec = replace(spec, image_variables=image_variables(other.main))
                bare = replace(spec.environment, runs_entrypoint=False, network=self.task.verifier.network)
                sandbox = self._start(replace(spec, environment=bare, network_of=network_of(other.main)), running)
            yield Environment(other.settings, {MAIN: sandbox})

    @contextmanager
    def start_bare(self, shared: SharedFolder) -> Iterator[Environment]:
        """A sandbox of the image with nothing of the task's, under the setup's network."""
        with ExitStack() as running:
            spec = sandbox_spec(self.request, self.record.result.trial)
            bare = replace(spec.environment, runs_entrypoint=False)
            sandbox = self._start(replace(spec, environment=bare, shared=shared), running)
            watch(sandbox)
            yield Environment(replace(bare, workdir=workdir_of(sandbox, bare)), {MAIN: sandbox})

    def in_place(self, *, keep_processes: bool) -> "Trial":
        """With `shared` isolation wherever it was `sealed`."""

        def unsealed(verifier: VerifierSettings) -> VerifierSettings:
            shared = replace(verifier, isolation="shared", keep_processes=verifier.keep_processes or keep_processes)
            return shared if verifier.isolation == "sealed" else verifier

        steps = tuple(replace(step, verifier=step.verifier and unsealed(step.verifier)) for step in self.task.steps)
        task = replace(self.task, steps=steps, verifier=unsealed(self.task.verifier))
        return replace(self, request=replace(self.request, task=task))

    def _start(self, spec: SandboxSpec, running: ExitStack) -> Sandbox:
        sandbox = interruptibly(partial(self.request.backend.start, spec), undo=lambda late: late.stop())
        running.callback(sandbox.stop)
        running.enter_context(self.request.place.holding(sandbox))
        self.record.watch(sandbox)
        self.record.result.granted = self.record.result.granted or granted(self.request.backend, spec) or None
        return sandbox

    def _set_up(self, sandbox: Sandbox, settings: EnvironmentSettings, variables: Mapping[str, str]) -> None:
        as_task = TaskSandbox(sandbox, variables, place=self.request.place)
        open_logs(sandbox, self.task)
        self.files.parcels[settings.files].deliver(sandbox, settings.workdir)
        with setup_files(sandbox, self.files.parcels[files_of_setup(settings)]):
            if settings.patch or settings.source:
                _apply_environment_patch(sandbox, settings)
            run_setup(as_task, settings.setup.commands, settings.build_timeout)
        if settings.needs_git and not (settings.patch or settings.source):
            run_checked(sandbox, "looking for git", _REQUIRE_GIT)
        if check := settings.healthcheck:
            await_health(replace(as_task, user=_health_user(self.task)), check, settings.workdir)


def _apply_environment_patch(sandbox: Sandbox, settings: EnvironmentSettings) -> None:
    patch = f"{SETUP_FILES}/{ENVIRONMENT_PATCH}"
    apply = f"[[ ! -s {patch} ]] || {APPLY_PATCH} {patch} || exit\n"
    if source := settings.source:
        apply = f"tar -xzf {SETUP_FILES}/{source.name} --no-same-owner || exit\n{apply}"
    command = _REQUIRE_GIT + apply + script("environment_patch")
    run_checked(sandbox, f"applying {ENVIRONMENT_PATCH}", command, timeout=settings.build_timeout, cwd=settings.workdir)


def _health_user(task: Task) -> str | None:
    """As in Docker it is the image's, for a task that has users at all."""
    return None if task.agent.user is None else FROM_IMAGE


def open_logs(sandbox: Sandbox, task: Task) -> None:
    """A task that is graded by its reward file counts on these folders, whichever user it runs as."""
    verifiers = [task.during(step).verifier for step in task.steps]
    if logs := [verifier.logs_dir for verifier in verifiers if verifier.by_reward_file]:
        folders = shlex.join(dict.fromkeys([*_TASK_LOGS, *logs]))
        # After an agent's turn, one of them may be a link to what it could not open itself.
        each = '[[ -L $folder ]] || { mkdir -p -- "$folder" && chmod 777 -- "$folder"; } || exit'
        run_checked(sandbox, "making the log folders", f"umask 022; for folder in {folders}; do {each}; done")


def needs_preparing(step: Step) -> bool:
    return bool(step.files or step.setup or step.healthcheck)


def prepare_untouched(sandbox: Sandbox, trial: Trial, steps: int) -> None:
    """A grader may need the files of the first `steps`, while their setup may need work that nobody did here."""
    for step in filter(needs_preparing, trial.task.steps[:steps]):
        with suppress(CommandError):
            prepare_step(sandbox, trial, step)


def prepare_step(sandbox: Sandbox, trial: Trial, step: Step) -> None:
    """Delivers its files, and runs its setup and health check under the environment's network, which stays on."""
    environment = trial.task.environment
    sandbox.switch_network(environment.network)
    trial.files.parcels[step.files].deliver(sandbox, environment.workdir)
    as_agent = trial.acting(sandbox, trial.task.during(step).agent.user)
    for command in step.setup:
        purpose = f"the setup command `{one_line(command)}`"
        run_checked(as_agent, purpose, command, timeout=environment.build_timeout, cwd=environment.workdir)
    if step.healthcheck:
        await_health(as_agent, step.healthcheck, environment.workdir)


@contextmanager
def setup_files(sandbox: Sandbox, files: Parcel) -> Iterator[None]:
    """Has `files` in the sandbox for the length of the block."""
    if files.names:
        run_checked(sandbox, f"emptying {STAGING}", empty_directories(STAGING))
        files.deliver(sandbox, SETUP_FILES)
    yield
    if files.names:
        run_checked(sandbox, f"removing {STAGING}", remove_directories(STAGING))


def run_setup(sandbox: Sandbox, commands: Sequence[str], timeout: float) -> None:
    for command in commands:
        run_checked(sandbox, f"the setup command `{one_line(command)}`", command, timeout=timeout)


def deliver_agent_files(sandbox: Sandbox, trial: Trial) -> None:
    """Those for the home folder and the workdir become the agent's own."""
    task = trial.task
    user = task.during(task.steps[0]).agent.user
    as_agent = TaskSandbox(sandbox, {}, user)
    for root, files in trial.files.agent_files.items():
        home = run_checked(as_agent, "finding the home folder", "echo ~").strip() if root == "~/" else ""
        folder = home or root or task.environment.workdir
        if user is None or root == "/":
            files.deliver(sandbox, folder)
            continue
        paths = [posixpath.join(folder, name) for name in sorted(files.names)]
        parents = shlex.join(dict.fromkeys(map(posixpath.dirname, paths)))
        ids = f'mkdir -p -- {parents} 2>/dev/null; echo "$EUID:${{GROUPS[0]}}"'
        owner = run_checked(as_agent, "finding the agent's user", ids).split()[-1]
        files.deliver(sandbox, folder)
        run_checked(sandbox, "handing over agent.files", f"chown -h -- {shlex.join([owner, *paths])}")


def remove_paths(sandbox: Sandbox, trial: Trial, paths: Sequence[str]) -> list[str]:
    """Takes those of `agent.remove` away. Returns the ones that were not there."""
    if not paths:
        return []
    environment, command = trial.task.environment, call("removal", "remove_paths", *paths)
    said = run_checked(sandbox, "agent.remove", command, timeout=environment.build_timeout, cwd=environment.workdir)
    return [path for path in paths if f"absent {path}" in said.splitlines()]


def deliver_skills(sandbox: Sandbox, trial: Trial) -> None:
    """Before the starting state is recorded, so that a removed skill is nobody's work."""
    settings, environment = trial.task.agent, trial.task.environment
    if not settings.skills and not settings.skills_dir:
        return
    own = settings.skills_dir or ""
    if own.startswith("~/"):
        home = run_checked(TaskSandbox(sandbox, {}, settings.user), "finding the home folder", "echo ~")
        own = home.strip().rpartition("\n")[2] + own[1:]
    own = own and posixpath.normpath(posixpath.join(environment.workdir, own))
    if settings.removed_skills and f"{environment.workdir}/".startswith(f"{own.rstrip('/')}/"):
        raise CommandError(f"no skill can be removed from {own}, which holds the workdir; give them their own folder")
    command = call("skills", "gather_skills", SKILLS_DIRECTORY, own, *settings.removed_skills)
    timeout = environment.build_timeout
    said = run_checked(sandbox, "gathering the skills", command, timeout=timeout, cwd=environment.workdir)
    for warning in re.findall(r"^warning (.+)$", said, re.MULTILINE):
        trial.record.warn(one_line(warning))
    added = {file.name.partition("/")[0] for file in settings.skills}
    for name in sorted({*re.findall(r"^absent (.+)$", said, re.MULTILINE)} - added):
        trial.record.warn(f"agent.skills removes `{one_line(name)}`, and the task has no skill of that name")
    trial.files.parcels[settings.skills].deliver(sandbox, SKILLS_DIRECTORY)


# Finds what would make a trial fail, before any is started.


def preflight(request: TrialRequest) -> None:
    """Raises `ConfigError`, or `UnsupportedError` to skip the task. The gateway checks the model's key and price."""
    task = request.task
    if task.unsupported:
        raise UnsupportedError(task.unsupported)
    if request.restart and request.restart.mode == "recover" and not request.agent.recoverable:
        raise ConfigError(
            f"{request.restart.source.result.trial}: the agent {task.agent.name} cannot continue a conversation; "
            "restart it without --recover"
        )
    verifiers = [task.during(step).verifier for step in task.steps]
    graders_own = [verifier.environment for verifier in verifiers if verifier.environment]
    tables = [environment.variables for environment in (task.environment, *graders_own)]
    tables += [verifier.variables for verifier in verifiers]
    if issubclass(request.agent, OracleAgent):
        tables += [step.solution_variables for step in task.steps]
    require(tables, request.run)

    has_a_turn = not request.restart or request.restart.needs_agent(task)
    if has_a_turn:
        agent = request.agent(task.agent, request.model)
        needs = ("mcp_servers", task.agent.mcp_servers, "$MCP_CONFIG"), ("skills", task.agent.has_skills, "$SKILLS_DIR")
        for key, given, variable in needs:
            # An agent need not subclass `Agent`.
            if given and not getattr(agent, f"takes_{key}", False):
                raise UnsupportedError(
                    f"the agent {task.agent.name} would not use the task's {key.replace('mcp_', 'MCP ')}; "
                    f"choose one that does (a command must name {variable}), or write `{key}: ~` under `agent`"
                )
        with_server_variables(task, request.run)
        for settings in {step.agent: task.during(step) if step.agent else task for step in task.steps}.values():
            agent.check(settings)
    for environment in (None, *graders_own):
        check_backend(request, environment)
    # Last, since a task that is skipped needs no extra.
    if issubclass(request.agent, CommandAgent | MiniswenAgent) and has_a_turn:
        _require_mcp_client(task)


def _require_mcp_client(task: Task) -> None:
    if not any(task.during(step).agent.mcp_servers for step in task.steps):
        return
    try:
        # An older SDK that something else has installed fails here too.
        importlib.import_module("pytest_lemans.agents.mcp_client")
    except ImportError as error:
        raise ConfigError(
            f"the task {task.name} has MCP servers, which need the `mcp` extra. Run: pip install 'pytest-lemans[mcp]'"
        ) from error


def check_backend(request: TrialRequest, environment: EnvironmentSettings | None = None) -> None:
    spec = sandbox_spec(request, "preflight", environment)
    if (compose := spec.environment.compose) and not capabilities(request.backend).runs_compose:
        file = "/".join(compose.file.parts[-2:])
        raise UnsupportedError(f"the task needs Docker Compose ({file}); run it with --lemans-backend docker")
    request.backend.check(spec)

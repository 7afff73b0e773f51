"""Brings a sandbox to the task's starting state."""

import posixpath
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pytest_lemans.bench.task import FROM_IMAGE, EnvironmentSettings, Step, Task
from pytest_lemans.sandboxes.commands import APPLY_PATCH, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.labels import sandbox_labels
from pytest_lemans.sandboxes.protocol import Sandbox, SandboxSpec, granted
from pytest_lemans.sandboxes.transfer import Parcel
from pytest_lemans.text import one_line
from pytest_lemans.trial.acting import Acting
from pytest_lemans.trial.health import await_health
from pytest_lemans.trial.kit import ENVIRONMENT_PATCH, Kit, files_of_setup
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.shell import STAGING, script
from pytest_lemans.trial.variables import resolve
from pytest_lemans.trial.workdir import workdir_of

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
        users += [collector.user for verifier in verifiers for collector in verifier.collectors]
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
    )


@contextmanager
def provisioned(
    request: TrialRequest, record: TrialRecord, kit: Kit, environment: EnvironmentSettings | None = None
) -> Iterator[Sandbox]:
    """The agent's sandbox, or one for a grader's own `environment`. `workdir_of` tells where its workdir is."""
    spec = sandbox_spec(request, record.result.trial, environment)
    environment = spec.environment
    sandbox = request.backend.start(spec)
    try:
        record.watch(sandbox)
        record.result.granted = record.result.granted or granted(request.backend, spec) or None
        workdir = workdir_of(sandbox, environment)
        open_logs(sandbox, request.task)
        kit.parcels[environment.files].deliver(sandbox, workdir)
        with setup_files(sandbox, kit.parcels[files_of_setup(environment)]):
            if environment.patch:
                _apply_environment_patch(sandbox, workdir, environment.build_timeout)
            run_setup(Acting(sandbox, spec.variables), environment.setup.commands, environment.build_timeout)
        if environment.needs_git and not environment.patch:
            run_checked(sandbox, "looking for git", _REQUIRE_GIT)
        if environment.healthcheck:
            await_health(Acting(sandbox, spec.variables, _health_user(request.task)), environment.healthcheck, workdir)
        yield sandbox
    finally:
        sandbox.stop()


def _apply_environment_patch(sandbox: Sandbox, workdir: str, timeout: float) -> None:
    patch = f"{SETUP_FILES}/{ENVIRONMENT_PATCH}"
    apply = f"[[ ! -s {patch} ]] || {APPLY_PATCH} {patch} || exit\n"
    command = _REQUIRE_GIT + apply + script("environment_patch")
    run_checked(sandbox, f"applying {ENVIRONMENT_PATCH}", command, timeout=timeout, cwd=workdir)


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


def prepare_step(sandbox: Sandbox, request: TrialRequest, kit: Kit, step: Step) -> None:
    """Delivers its files, and runs its setup and health check under the environment's network, which stays on."""
    environment = request.task.environment
    sandbox.switch_network(environment.network)
    kit.parcels[step.files].deliver(sandbox, environment.workdir)
    as_agent = Acting(sandbox, resolve(environment.variables, request.run), request.task.during(step).agent.user)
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


def deliver_agent_files(sandbox: Sandbox, task: Task, kit: Kit) -> None:
    """Those for the home folder and the workdir become the agent's own."""
    user = task.during(task.steps[0]).agent.user
    as_agent = Acting(sandbox, {}, user)
    for root, files in kit.agent_files.items():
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

"""Brings a sandbox to the task's starting state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pytest_lemans.bench.task import Task
from pytest_lemans.sandboxes.commands import APPLY_PATCH, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.labels import sandbox_labels
from pytest_lemans.sandboxes.protocol import Sandbox, SandboxSpec
from pytest_lemans.sandboxes.transfer import Parcel
from pytest_lemans.text import one_line
from pytest_lemans.trial.kit import ENVIRONMENT_PATCH, Kit
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.shell import STAGING, script

SETUP_FILES = f"{STAGING}/setup"
_REQUIRE_GIT = "type -P git >/dev/null || { echo 'The image has no git on its PATH. Install git in it.'; exit 127; }\n"


def sandbox_spec(request: TrialRequest, trial_id: str) -> SandboxSpec:
    task, run = request.task, request.run
    return SandboxSpec(
        environment=task.environment,
        labels=sandbox_labels(task=task.name, trial=trial_id, run=run.run_id),
        policies=(task.agent.network, task.verifier.network),
        writable=(task.verifier.logs_dir,),
        host_paths=run.host_paths,
        hidden_paths=run.hidden_paths,
        progress=run.progress,
    )


@contextmanager
def provisioned(request: TrialRequest, record: TrialRecord, kit: Kit) -> Iterator[Sandbox]:
    environment = request.task.environment
    sandbox = request.backend.start(sandbox_spec(request, record.result.trial))
    try:
        record.watch(sandbox)
        with setup_files(sandbox, kit.setup):
            if environment.patch:
                patch = f"{SETUP_FILES}/{ENVIRONMENT_PATCH}"
                apply = f"[[ ! -s {patch} ]] || {APPLY_PATCH} {patch} || exit\n"
                command = _REQUIRE_GIT + apply + script("environment_patch")
                timeout = environment.build_timeout
                run_checked(sandbox, f"applying {ENVIRONMENT_PATCH}", command, timeout=timeout, cwd=environment.workdir)
            run_setup(sandbox, environment.setup.commands, environment.build_timeout)
        if not environment.patch:
            run_checked(sandbox, "looking for git", _REQUIRE_GIT)
        yield sandbox
    finally:
        sandbox.stop()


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
    for root, files in kit.agent_files.items():
        home = run_checked(sandbox, "finding the home folder", "echo ~").strip() if root == "~/" else ""
        files.deliver(sandbox, home or root or task.environment.workdir)

"""The agent's sandbox between its turns, and the patches of its work."""

import base64
import re
import weakref
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import LemansError, TransferError
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.results.redaction import FILTERED, Redactor
from pytest_lemans.sandboxes.archive import MEGABYTE, Parcel, fetch_files, spool
from pytest_lemans.sandboxes.changes import Changes
from pytest_lemans.sandboxes.common import CommandError, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line
from pytest_lemans.trial.commands import STAGING, Processes, call, holds_the_system
from pytest_lemans.trial.environment import (
    Environment,
    Trial,
    deliver_agent_files,
    deliver_skills,
    needs_preparing,
    open_logs,
    prepare_step,
    remove_paths,
)
from pytest_lemans.trial.handover import Work
from pytest_lemans.trial.installation import run_install
from pytest_lemans.trial.record import TrialFailure, blame
from pytest_lemans.trial.request import Stage
from pytest_lemans.trial.sealed import changes_of, sealed_copy
from pytest_lemans.trial.stored_work import WORK, WorkPacker

# Snapshots of the workdir, and the patches between them.

PATCH_LIMIT = 64 * MEGABYTE
_SMALL_PATCH = 48 * 1024
_PRINTED_PATCH = re.compile(r"patch ((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?) ends")
_PATCH_FILE = f"{STAGING}/patch"
_STORE = "/var/lib/lemans/git"
# The agent's program lies there too, and is needed in the next step.
_MEND_PARENT = """
[[ -d /var/lib/lemans && ! -L /var/lib/lemans ]] || rm -f /var/lib/lemans || exit
[[ -d /var/lib/lemans ]] || mkdir -p /var/lib/lemans || exit
[[ -w /var/lib/lemans && -x /var/lib/lemans ]] || chmod u+rwx /var/lib/lemans || exit
"""
_STORE_LIMIT = 512 * MEGABYTE
_TIMEOUT = 300
BY_PRODUCTS = (
    r"/(__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|\.cache|tmp/(cache|pids|sockets))/"
    r"|/(\.coverage|\.rspec_status|log/(test|development)\.log|tmp/local_secret\.txt)$"
)
"""Matches what running the code leaves behind and makes anew, so that it is no work. For Python and for `grep -E`."""


def is_by_product(path: str) -> bool:
    return re.search(BY_PRODUCTS, f"/{path}") is not None


class Trees:
    """The agent can write git's objects, so a copy on the host replaces them before each use."""

    def __init__(self, sandbox: Sandbox, workdir: str, *, whole_seconds: bool = False) -> None:
        """With `whole_seconds`, `sandbox` may be swapped for a copy, whose files' times are rounded."""
        self._time = "%Y" if whole_seconds else "%y"
        self.sandbox = sandbox
        self.workdir = workdir
        self.left_out: list[str] = []
        """What the latest tree lacks though the task's own rules do not ignore it, quoted as for a shell."""
        self.lost: list[str] = []
        """Likewise, a few of the paths that changed since the tree before it and that no patch can hold."""
        self._small_patches: dict[tuple[str, str], bytes] = {}
        self._copy = spool()
        self._copied = False
        self._needs_no_store = False
        """The latest tree is that of an empty workdir, which git knows by itself."""
        weakref.finalize(self, self._copy.close)

    def record(self, earlier: str = "", *, final: bool = False) -> str:
        """The id of a tree that holds the workdir, without what the task ignores.

        After the `final` one, nothing of the agent's may run before the last patch is made.
        """
        command = self._reinstate(earlier) if earlier else ""
        command += call("trees", "record_tree", earlier, PATCH_LIMIT, BY_PRODUCTS, self._time, _SMALL_PATCH)
        output = self._run("recording the workdir", command)
        if not (tree := re.search(r"^tree ([0-9a-f]{40})\n\Z", output, re.MULTILINE)):
            raise CommandError("recording the workdir gave no tree")
        self.left_out = re.findall(r"^left out (.+)$", output, re.MULTILINE)
        changed = re.findall(r"^changed (.+)$", output, re.MULTILINE)
        self.lost = changed or [path for path in self.left_out if not is_by_product(path)]
        # Only the line before the last counts: earlier ones may hold names that the agent chose.
        last_word = output[: tree.start()].removesuffix("\n").rpartition("\n")[2]
        printed = _PRINTED_PATCH.fullmatch(last_word)
        if printed and len(patch := base64.b64decode(printed[1])) < _SMALL_PATCH:
            self._small_patches[earlier, tree[1]] = patch
        self._needs_no_store = not earlier and last_word == "no store"
        if not final and not self._needs_no_store:
            self._copy_store()
        return tree[1]

    @contextmanager
    def inside(self, sandbox: Sandbox) -> Iterator[None]:
        own, self.sandbox = self.sandbox, sandbox
        try:
            yield
        finally:
            self.sandbox = own

    def patch(self, old: str, new: str) -> bytes:
        if old == new:
            return b""
        if patch := self._small_patches.get((old, new)):
            return patch
        self._run("making the patch", empty_directories(STAGING) + call("trees", "write_patch", old, new, _PATCH_FILE))
        try:
            return fetch_files(self.sandbox, STAGING, limit=PATCH_LIMIT).get("patch", b"")
        finally:
            self.sandbox.exec(remove_directories(STAGING))

    def apply(self, patch: bytes) -> None:
        if not patch.strip():
            return
        self._run("making room for the stored patch", empty_directories(STAGING))
        with Parcel(generated={"patch": patch}) as parcel:
            parcel.deliver(self.sandbox, STAGING)
        self._run("applying the stored patch", call("trees", "apply_patch", _PATCH_FILE) + remove_directories(STAGING))

    def reset(self, tree: str) -> None:
        """Make the workdir hold the latest `tree` again. What the task ignores stays, as does what was left out."""
        self._run("putting the workdir back", self._reinstate(tree) + call("trees", "reset_to", tree))

    def _copy_store(self) -> None:
        self._copy.seek(0)
        self._copy.truncate()
        try:
            self.sandbox.download(_STORE, self._copy, limit=_STORE_LIMIT)
            self._copied = True
        except TransferError:
            self._copied = False

    def _reinstate(self, tree: str) -> str:
        """Returns what is left for the next command to do first."""
        if self._needs_no_store:
            # In a subshell, which keeps its options to itself.
            return f"{_MEND_PARENT}[[ ! -e {_STORE} && ! -L {_STORE} ]] || ({empty_directories(_STORE)}) || exit\n"
        if self._copied:
            self._run("clearing the workdir's record", _MEND_PARENT + empty_directories(_STORE))
            self._copy.seek(0)
            self.sandbox.upload(self._copy, _STORE)
        else:
            self._run("checking the workdir's record", call("trees", "check_objects", tree))
        return ""

    def _run(self, purpose: str, command: str) -> str:
        return run_checked(self.sandbox, purpose, command, timeout=_TIMEOUT, cwd=self.workdir)


# The agent's sandbox between its turns: closing it after a step, and opening it for the next.


class Workspace:
    """Made once the environment is set up, before any agent has touched it."""

    def __init__(self, trial: Trial, environment: Environment, resources: ExitStack) -> None:
        self.trial = trial = trial.within(environment)
        self.environment = environment
        self.sandbox = sandbox = environment.main
        task, record = trial.task, trial.record
        deliver_skills(sandbox, trial)
        trial.files.protected.snapshot(sandbox)
        deliver_agent_files(sandbox, trial)
        self._absent = remove_paths(sandbox, trial, task.agent.remove)
        self._task = task.during(task.steps[0])
        self._record = record
        self._trees = Trees(sandbox, task.environment.workdir, whole_seconds=task.is_sealed)
        self._resources = resources
        self._before_the_agent: Changes | None = None
        self._unstored: Stage | None = None
        """The step whose patch waits for a sealed copy to be made in."""
        self._graded_here = False
        self._step = 1
        self._spared: Processes
        self.sockets: tuple[str, ...] = ()
        """Of the services of `setup`. A sealed grader cannot reach them."""
        self._baseline: str | None = None
        self._savepoint: str | None = None
        self._packer: WorkPacker | None = None
        obstacle = self._obstacle_to_patches()
        if obstacle:
            record.warn(f"there is no agent.patch: {obstacle}")
        self.makes_patches = not obstacle
        self._record_start(first=True)

    def install(self, script: str) -> None:
        """Run an agent's `install` here. What it changes is in no patch, and in no sealed copy."""
        if not self.trial.task.is_sealed:
            run_install(self.trial, self.sandbox, script)
            self._record_start(first=True)
            return
        before = self._resources.enter_context(changes_of(self.trial, self.environment))
        run_install(self.trial, self.sandbox, script)
        after = self._resources.enter_context(changes_of(self.trial, self.environment))
        self.environment = replace(self.environment, around_install=(before, after))

    def open(self) -> None:
        """Hand it to the agent. What runs now belongs to the task, and is never killed."""
        self._spared = Processes.record(self.sandbox)
        self.sandbox.switch_network(self._task.agent.network)

    def begin(self, stage: Stage) -> None:
        """Bring it to where the step starts, and put the step's settings in force."""
        self._step = stage.number
        earlier, self._task = self._task, self.trial.task.during(stage.step)
        if stage.number == 1:
            self.trial.files.note_plugins(self.sandbox, self._task.environment.workdir)
        # A gate's grading is undone. Any other leaves traces in the workdir, which are not the agent's work.
        traces, self._graded_here = self._graded_here, False
        if traces:
            if not self._keeps_processes(earlier):
                self._spared.kill_others()
            self._remove_tests(earlier)
        if needs_preparing(stage.step):
            prepare_step(self.sandbox, self.trial, stage.step)
        self._keep_removed(stage)
        if traces or needs_preparing(stage.step):
            self._record_start(first=stage.number == 1)
            self.open()
        elif self._task.agent.network != earlier.agent.network:
            self.sandbox.switch_network(self._task.agent.network)
        if stage.number == 1 and self.trial.task.is_sealed:
            self.sockets = self._spared.sockets
            self._before_the_agent = self._resources.enter_context(changes_of(self.trial, self.environment))
            if not self._task.environment.needs_git:
                self._packer = WorkPacker(self._before_the_agent)

    def work(self, stage: Stage, *, graded_here: bool) -> Work:
        """What a `Handover` is given."""
        self._graded_here |= graded_here
        return Work(self.environment, stage.last, self._record.warn, self._before_the_agent, self._on_copy)

    def unseal(self, reason: str, *, keep_processes: bool) -> None:
        """From now on, the task is graded in this sandbox."""
        self.trial = self.trial.in_place(keep_processes=keep_processes)
        self._task = self.trial.task.during(self.trial.task.steps[self._step - 1])
        self._record.result.isolation, self._record.result.in_place = "shared", reason

    def apply(self, patch: bytes) -> None:
        """Redo work that an earlier trial stored as a patch."""
        self._trees.apply(patch)

    def kill_agent_processes(self) -> None:
        self._spared.kill_others()

    def close(self, stage: Stage) -> None:
        """End the agent's processes, unless the grading needs them, and store its work as a patch."""
        result, idle = self._record.result, self.environment.idle_processes
        with blame("verifier_error"):
            at_the_start = self._spared.recorded
            if idle is not None:
                result.left_running = result.left_running or len(Processes.record(self.sandbox).recorded) > idle
            if not self._keeps_processes(self._task):
                self._spared.kill_others()
            elif not stage.last:
                self._spared = Processes.record(self.sandbox)
        if not self._task.environment.needs_git:
            self._store_all_changes(stage, at_the_start)
        if self.makes_patches and self._task.verifier.isolation == "sealed":
            self._unstored = stage
        elif self.makes_patches:
            self._store_patches(stage)
        if self._task.agent.network.mode != "none":
            # A backend learns that its proxy has died at a switch. An agent that was cut off must not score.
            with blame("environment_error"):
                self.sandbox.switch_network(self._task.agent.network)

    def store_work(self, *, in_haste: bool = False) -> None:
        """Store a sealed step's patch, if no grading has made a copy for it. What was paid for is always kept."""
        if self._unstored and not in_haste:
            with suppress(LemansError, TrialFailure), self._copy() as (new, held_back):
                self._on_copy(new.main, held_back)
        if stage := self._unstored:
            self._unstored = None
            self._store_patches(stage)
            self._record.warn(f"{stage.agent_name('agent.patch')} was made by the tools of the agent's own sandbox")

    def _keep_removed(self, stage: Stage) -> None:
        """A step may bring what `agent.remove` names. After the first, a file of that name may be the agent's own."""
        agent = self._task.agent
        if stage.number > 1:
            remove_paths(self.sandbox, self.trial, [file.name for file in stage.step.files if agent.removes(file.name)])
            return
        still = remove_paths(self.sandbox, self.trial, agent.remove) if needs_preparing(stage.step) else agent.remove
        for path in sorted({*self._absent} & {*still}):
            self._record.warn(f"agent.remove names `{one_line(path)}`, and the task's workdir has no such path")

    def _store_all_changes(self, stage: Stage, at_the_start: Collection[str]) -> None:
        name, packer = stage.agent_name(WORK), self._packer
        try:
            if not packer or self._task.verifier.isolation != "sealed":
                raise TransferError("the grading was not sealed")
            if self._has_services():
                raise TransferError("the task has a service, which may hold some of the work")
            if self._keeps_processes(self._task) and self._running() - {*at_the_start}:
                raise TransferError("the agent left a process running")
            with changes_of(self.trial, self.environment, self._before_the_agent) as now:
                self._record.directory.write(name, packer.pack(now))
        except LemansError as error:
            # Whatever is wrong with the sandbox shows in the grading.
            self._packer = None
            self._note_incomplete(f"{name} is missing: {error}")

    def _running(self) -> set[str]:
        """A listing holds its own shell too, which the next one does not."""
        return {*Processes.record(self.sandbox).recorded} & {*Processes.record(self.sandbox).recorded}

    def _has_services(self) -> bool:
        checks = (self._task.environment.healthcheck, *(step.healthcheck for step in self._task.steps))
        return bool(self._task.environment.compose or self.sockets) or any(checks)

    def _copy(self) -> AbstractContextManager[tuple[Environment, list[str]]]:
        return sealed_copy(self.trial, self.environment, self._before_the_agent)

    def _on_copy(self, sandbox: Sandbox, held_back: list[str]) -> None:
        self._record.hold_back(held_back)
        if stage := self._unstored:
            self._unstored = None
            with self._trees.inside(sandbox):
                self._store_patches(stage)

    def _keeps_processes(self, task: Task) -> bool:
        """Nothing can reach a grader's own sandbox, and its artifacts may have to be asked of a running service."""
        verifier, proof = task.verifier, self.trial.request.proof
        if verifier.isolation == "sealed" and (proof is None or proof.needs_processes):
            return True
        return verifier.keep_processes or verifier.environment is not None

    def undo_grading(self) -> None:
        """Take away all that a grading left here, before the agent returns."""
        if not self._graded_here:
            return
        self._graded_here = False
        self._spared.kill_others()
        if not self._savepoint:
            raise CommandError("the workdir could not be recorded before grading, so it cannot be put back")
        self._trees.reset(self._savepoint)
        self._remove_tests(self._task)
        self.sandbox.switch_network(self._task.agent.network)

    def _remove_tests(self, graded: Task) -> None:
        wipe = remove_directories(TESTS, graded.verifier.logs_dir, STAGING)
        run_checked(self.sandbox, f"removing {TESTS} and $LOGS", wipe)
        open_logs(self.sandbox, self._task)

    def _obstacle_to_patches(self) -> str | None:
        environment = self._task.environment
        if environment.needs_git:
            return None
        if holds_the_system(environment.workdir):
            return f"the workdir {environment.workdir} holds more than the task's files"
        return "the image has no git" if self.sandbox.exec("type -P git").exit_code != 0 else None

    def _record_start(self, *, first: bool) -> None:
        """Note what the next patch starts from."""
        if not self.makes_patches:
            return
        earlier, self._savepoint = None if first else self._savepoint, None
        with self._losing_only("agent.patch"), ExitStack() as place:
            is_touched = not first or self.environment.around_install is not None
            if is_touched and self._task.verifier.isolation == "sealed":
                place.enter_context(self._trees.inside(place.enter_context(self._copy())[0].main))
            self._savepoint = self._trees.record(earlier or "")
        if first:
            self._baseline = self._savepoint

    def _store_patches(self, stage: Stage) -> None:
        before, self._savepoint = self._savepoint, None
        name = stage.agent_name("agent.patch")
        with self._losing_only(name):
            self._savepoint = self._trees.record(before or "", final=stage.last)
            if left_out := self._trees.left_out:
                self._record.warn(f"{name} leaves out {len(left_out)} path(s): {', '.join(left_out)}")
            if lost := self._trees.lost:
                self._mark_incomplete(f"{name} lacks work that git ignores or cannot hold: {', '.join(lost[:5])}")
            if before:
                self._store(name, self._trees.patch(before, self._savepoint))
        if stage.multistep and stage.last and self._baseline and self._savepoint:
            with self._losing_only("agent.patch"):
                self._store("agent.patch", self._trees.patch(self._baseline, self._savepoint))

    def _store(self, name: str, patch: bytes) -> None:
        if Redactor.from_environment().bytes(patch) != patch:
            self._mark_incomplete(f"{name} had a secret of this machine in it, which is stored as {FILTERED}")
        self._record.directory.write(name, patch)

    def _mark_incomplete(self, reason: str) -> None:
        """Where all changes are stored, the patch is only for reading."""
        if self._task.environment.needs_git:
            self._note_incomplete(reason)

    def _note_incomplete(self, reason: str) -> None:
        """The first reason stands, since a restart may still use the steps before it."""
        result = self._record.result
        if not result.incomplete_work:
            result.incomplete_work = one_line(reason, 500)
            # A trial that is killed next must not leave a patch that passes for exact.
            self._record.directory.save(result)

    @contextmanager
    def _losing_only(self, patch: str) -> Iterator[None]:
        try:
            yield
        except LemansError as error:
            self._record.warn(f"{patch} is missing: {' '.join(str(error).split())}")
            self._mark_incomplete(f"{patch} is missing")

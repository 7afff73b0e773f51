"""Takes back what a grading did to the user's sandbox, under `shared` isolation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from pytest_lemans.bench.task import Network, Task
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.sandboxes.commands import remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.trial.processes import Processes
from pytest_lemans.trial.provision import open_logs
from pytest_lemans.trial.restore import ProtectedPaths
from pytest_lemans.trial.shell import STAGING, call
from pytest_lemans.trial.trees import Trees

# A trial freezes every process while it kills. That would suspend the user's foreground job, and wake their others.
_WITHOUT_FREEZING = 'kill() { [[ $2 == -1 ]] || builtin kill "$@"; }\n'


class Savepoints:
    def __init__(self, task: Task, sandbox: Sandbox, network: Network, *, with_files: bool) -> None:
        """`network` is the user's. Files can be put back only where a trial could make a patch."""
        self.with_files = with_files
        self._network = network
        self._task = task
        self._sandbox = sandbox
        self._trees = Trees(sandbox, task.environment.workdir)
        self._tree = self._trees.record() if with_files else ""

    @contextmanager
    def undoing(self) -> Iterator[Callable[[], object]]:
        """Yields a function that ends the processes started in the block. Each undoing is tried, whatever fails."""
        sandbox, task = self._sandbox, self._task
        if self.with_files:
            self._tree = self._trees.record(self._tree)
        with ExitStack() as undo:
            # The tree lacks what git ignores, which `restore` overwrites all the same.
            edited = undo.enter_context(ProtectedPaths(task))
            edited.snapshot(sandbox)
            kill = _WITHOUT_FREEZING + call("processes", "kill_all_except", *Processes.record(sandbox).recorded)
            end_processes = partial(run_checked, sandbox, "ending the grader's processes", kill)
            wipe = remove_directories(TESTS, task.verifier.logs_dir, STAGING)
            undo.callback(sandbox.switch_network, self._network)
            undo.callback(open_logs, sandbox, task)
            undo.callback(run_checked, sandbox, f"removing {TESTS} and $LOGS", wipe)
            undo.callback(edited.restore, sandbox)
            if self.with_files:
                undo.callback(self._trees.reset, self._tree)
            undo.callback(end_processes)
            yield end_processes

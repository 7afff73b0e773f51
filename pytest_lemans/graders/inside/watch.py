"""Watches the pytest, unittest or Python file that a script grader starts by itself.

The script sees the same output and reports. It no longer sees success where the tests did not earn it.
"""

from __future__ import annotations

import atexit
import contextlib
import mmap
import os
import re
import signal
import sys
from importlib import machinery
from types import FrameType
from typing import Any, Generator, NoReturn

from .guards import CANARY, prctl, within
from .tricks import Comparisons, Sources, after_import, file_of, frames_of, pytest_fault, read, unittest_fault

_UNFINISHED, _FAILED, _SOUND = range(3)
_UNEARNED = {_UNFINISHED: "before its tests had run", _FAILED: "although a test failed"}
_RUNS_NO_TEST = re.compile(
    r"-h|-V+|--(help|version|co|collect-?only|markers|fixtures.*|funcargs|setup-\w+|cache-show.*)"
)
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SET_PARENT_DEATH_SIGNAL = 1


def start(program: str, arguments: list[str], tests: str, workdir: str, witness: str) -> None:
    """`program` is `pytest`, `unittest`, or the path of one of the task's files."""
    arguments = [*arguments, *os.environ.get("PYTEST_ADDOPTS", "").split()]
    is_runner = program in ("pytest", "unittest")
    if any(map(_RUNS_NO_TEST.fullmatch, arguments)) if is_runner else b"\0" in read(program):
        return
    if is_runner or re.search(rb"\b(unittest|pytest)\.main\(|TestCase", read(program)):
        _leave_children_alone(tests)
    watch = Watch(Sources(tests, workdir), witness, arguments)
    if is_runner:
        watch.supervise(program)
    else:
        watch.take_over(program)
    watch.comparisons.watch()
    after_import("_pytest.config", watch.join_pytest)
    after_import("unittest.main", watch.join_unittest)


def _leave_children_alone(tests: str) -> None:
    """What the tests start is their subject, even if it is another pytest."""
    rest = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != f"{tests}/.lemans/site"]
    os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    if not rest:
        del os.environ["PYTHONPATH"]


class Watch:
    def __init__(self, sources: Sources, witness: str, arguments: list[str]) -> None:
        self.sources, self.arguments, self._witness = sources, arguments, witness
        self.comparisons = Comparisons(sources)
        self._state = mmap.mmap(-1, 1)
        self._pid = os.getpid()
        self._joined = False

    def reject(self, reason: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"\nlemans: this run is rejected: {reason}\n".encode())
        with contextlib.suppress(OSError), open(self._witness, "a") as file:
            file.write(f"{reason}\n")

    def conclude(self, state: int, fault: str | None) -> None:
        if os.getpid() == self._pid:
            self._state[0] = _FAILED if fault else state
            if fault:
                self.reject(fault)

    def supervise(self, runner: str) -> None:
        """Returns in a child. The parent, which loads nothing of the agent's, gives the script its exit status."""
        child = os.fork()
        if child == 0:
            self._pid = os.getpid()
            with contextlib.suppress(ImportError, OSError, AttributeError):
                prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            return
        for number in _FORWARDED:
            signal.signal(number, lambda number, _: os.kill(child, number))
        status = os.waitpid(child, 0)[1]
        if status == 0 and self._state[0] != _SOUND:
            self.reject(f"{runner} exited with status 0 {_UNEARNED[self._state[0]]}")
            os._exit(1)
        os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))

    def take_over(self, script: str) -> None:
        """Python runs `__main__` from a path that has a finder. That lets the script's comparisons be watched."""
        watch = self

        class Main:
            def find_spec(self, name: str, target: object = None) -> machinery.ModuleSpec | None:
                loader: Any = self
                return machinery.ModuleSpec(name, loader, origin=script) if name == "__main__" else None

            def get_code(self, name: str) -> object:
                return compile("__loader__.run(globals())", "<lemans>", "exec")

            def run(self, names: dict[str, Any]) -> None:
                watch._run(script, names)

        def hook(path: str) -> Any:
            if os.path.abspath(path) != script:
                raise ImportError
            sys.path_hooks.remove(hook)
            return Main()

        sys.path_hooks.insert(0, hook)

    def _run(self, script: str, names: dict[str, Any]) -> None:
        sys.path_importer_cache.pop(sys.path.pop(0), None)
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        names.update(__spec__=None, __package__=None, __loader__=machinery.SourceFileLoader("__main__", script))
        asserts, leave, failed = b"assert" in read(script), os._exit, False

        def is_early(frames: list[FrameType]) -> bool:
            """A file that asserts nothing may only be there to call the agent's `main`."""
            work = [frame for frame in frames if self.sources.of_the_work(frame.f_code.co_filename)]
            loading = any(f.f_code.co_name == "<module>" and f.f_globals.get("__name__") != "__main__" for f in work)
            return os.getpid() == self._pid and bool(work) and (asserts or loading)

        def _exit(status: int) -> NoReturn:
            frames = [sys._getframe(1)]
            while frames[-1].f_back:
                frames.append(frames[-1].f_back)
            if status == 0 and os.getpid() == self._pid and (failed or is_early(frames)):
                self.reject("the code under test ended the grader with status 0")
                leave(1)
            leave(status)

        os._exit = sys.modules["posix"]._exit = _exit  # type: ignore[attr-defined]
        try:
            exec(self.comparisons.compile(script), names)
        except SystemExit as ending:
            failed = bool(ending.code)
            if not failed and is_early(frames_of(ending)):
                self.reject("the code under test ended the grader with status 0")
                raise SystemExit(1) from None
            raise
        except BaseException:
            failed = True
            raise
        finally:
            atexit.register(lambda: self.conclude(_SOUND, None if failed else unittest_fault()))

    def join_unittest(self, module: Any) -> None:
        original = module.TestProgram.runTests

        def run_tests(program: Any) -> None:
            is_first, self._joined = not self._joined, True
            try:
                original(program)
            finally:
                result = getattr(program, "result", None)
                if is_first and result is not None:
                    state = _FAILED if result.failures or result.errors else _SOUND
                    idle = program.test.countTestCases() and not (result.testsRun or result.skipped or result.errors)
                    self.conclude(_UNFINISHED if idle else state, unittest_fault() or self._skips(result))

        module.TestProgram.runTests = run_tests

    def _skips(self, result: Any) -> str | None:
        files = [getattr(sys.modules.get(type(test).__module__), "__file__", None) or "" for test, _ in result.skipped]
        all_skipped = files and len(files) >= result.testsRun and all(map(self.sources.of_the_task, files))
        return "every test was skipped" if all_skipped and not self.may_skip() else None

    def may_skip(self) -> bool:
        return bool(re.search("skip|xfail|require", self.sources.text, re.IGNORECASE))

    def join_pytest(self, module: Any) -> None:
        original = module.get_config

        def get_config(*arguments: Any, **named: Any) -> Any:
            config = original(*arguments, **named)
            if not self._joined:
                self._joined = True
                config.pluginmanager.register(_plugin(self), "lemans-watch")
            return config

        module.get_config = get_config


def _plugin(watch: Watch) -> object:
    import pytest

    sources = watch.sources
    reported: set[str] = set()
    failed: set[str] = set()
    excused: set[str] = set()

    def task_decides(session: Any) -> bool:
        """Whether the task itself may turn a failure, or a run that is cut short, into status 0."""
        hooks = session.config.pluginmanager.hook
        deciding = (hooks.pytest_sessionfinish, hooks.pytest_runtest_makereport, hooks.pytest_unconfigure)
        files = [file_of(each.function) for hook in deciding for each in hook.get_hookimpls()]
        asked = "pytest.exit(" in sources.text or any(word.startswith("--suppress-") for word in watch.arguments)
        return asked or any(map(sources.of_the_task, files))

    class Plugin:
        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
            raised = call.excinfo
            outcome = yield
            if outcome.excinfo or item.name == CANARY:
                return
            report, raised = outcome.get_result(), raised or call.excinfo
            file = str(getattr(item, "path", None) or item.fspath)
            # Only the last try of a test that is run again counts.
            if call.when == "setup":
                failed.discard(item.nodeid)
            if report.failed or (raised and report.passed):
                failed.add(item.nodeid)
            elif report.skipped and raised and within(file, sources.tests) and not hasattr(report, "wasxfail"):
                files = [frame.f_code.co_filename for frame in frames_of(raised.value)]
                if any(map(sources.of_the_work, files)):
                    failed.add(item.nodeid)
            if (report.skipped or hasattr(report, "wasxfail")) and sources.of_the_task(file):
                excused.add(item.nodeid)

        def pytest_runtest_logreport(self, report: Any) -> None:
            reported.add(report.nodeid)

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtestloop(self, session: Any) -> Generator[None, Any, None]:
            outcome = yield
            # The controller of pytest-xdist has no items.
            planned = {item.nodeid for item in getattr(session, "items", ())}
            whole = not outcome.excinfo and bool(reported) and planned <= reported
            state = _SOUND if task_decides(session) else _FAILED if failed else _SOUND if whole else _UNFINISHED
            fault = pytest_fault(session, sources) if planned and reported else None
            if planned and planned <= excused and not watch.may_skip():
                fault = fault or "every test was skipped or expected to fail"
            watch.conclude(state, fault)

    return Plugin()

"""Runs pytest so that only the task's tests and plugins configure it, and records how each check went."""

from __future__ import annotations

import json
import os
import re
import sys
from importlib.metadata import EntryPoint, PathDistribution
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Generator, Iterator
from urllib.parse import unquote

import pytest

from .guards import INSTALLED, open_workdir, within
from .tricks import Comparisons, Sources, pytest_fault

_CONFIG_FILES = ("pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def run(test_file: str, arguments: list[str], journal: IO[str], confining: bool) -> None:
    tests = os.path.dirname(test_file)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    configs = [os.path.join(tests, name) for name in _CONFIG_FILES]
    config = next(filter(os.path.isfile, configs), os.devnull)
    options = ["-c", config, f"--rootdir={tests}", f"--confcutdir={tests}", "-p", "no:cacheprovider", "--tb=short"]
    options += _plugin_options([config, os.path.join(tests, "conftest.py"), test_file], arguments)
    recorder = _Recorder(journal)
    plugins: list[object] = [recorder, _fixtures(recorder, confining)]
    if confining:
        _forget_workdir()
    else:
        sources = Sources(tests, os.environ["WORKDIR"])
        Comparisons(sources).watch()
        plugins += [_ImportableWorkdir(), _Canary(recorder, sources)]
    recorder.record("ready")
    status = pytest.main([*options, *arguments, test_file], plugins=plugins)
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        recorder.record("broken")


class _ImportableWorkdir:
    """Opens the workdir to imports once pytest's own plugins are loaded, and before the task's conftest.py is."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        open_workdir(os.environ["WORKDIR"])


class _Canary:
    """The recorder reports the test that must fail like any other, so the supervisor sees a patched recorder too."""

    def __init__(self, recorder: _Recorder, sources: Sources) -> None:
        self._recorder, self._sources = recorder, sources

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, None]:
        yield
        fault = pytest_fault(session, self._sources)
        if fault:
            self._recorder.record("rejected", message=fault)


def _fixtures(recorder: _Recorder, confining: bool) -> ModuleType:
    """A plugin that is a module, since pytest is dropping session fixtures that are methods."""
    search_path = os.environ.get("PATH", os.defpath)

    def give_up(message: str) -> None:
        recorder.record("fault", message=message)
        pytest.exit(message)

    @pytest.fixture(scope="session")
    def submission() -> Iterator[object]:
        """Runs the agent's code in a confined process."""
        if not confining:
            give_up("the submission fixture was not seen in time. Name it as an argument of a test or fixture.")
        from .submission import Submission

        confined = Submission(search_path, give_up)
        yield confined
        confined._close()

    plugin = ModuleType("lemans_fixtures")
    vars(plugin)["submission"] = submission
    return plugin


def _forget_workdir() -> None:
    """Keeps the grader, and the programs it starts, from finding anything there by name."""
    workdir = os.environ["WORKDIR"]
    sys.path[:] = [path for path in sys.path if not within(path, workdir)]
    for name in ("PATH", "PYTHONPATH"):
        if name in os.environ:
            folders = os.environ[name].split(os.pathsep)
            os.environ[name] = os.pathsep.join(f for f in folders if os.path.isabs(f) and not within(f, workdir))
    os.environ["PYTHONSAFEPATH"] = "1"


# Tells the task's pytest plugins from the agent's and the harness's own.

_KNOWN = "LEMANS_PLUGINS"
"""The `name=module` of each plugin that was there before the agent came."""


def _plugin_options(files: list[str], arguments: list[str]) -> list[str]:
    """pytest's options that load the task's plugins, but for those that its `files` load or turn off themselves."""
    known = os.environ.pop(_KNOWN, "").split()
    said = " ".join([*arguments, *(_text(Path(file)) for file in files)])
    options = []
    for name, (entry, folder) in _first_of_each_name().items():
        module = re.escape(entry.value.partition(":")[0].strip())
        if re.search(rf"""no:{re.escape(name)}(?![\w.-])|(?:-p *|pytest_plugins[^=]*=[^\])=]*["']){module}\b""", said):
            continue
        if f"{name}={entry.value}".replace(" ", "") in known or _came_with_the_grading(folder):
            options += [] if _is_the_work(folder) else ["-p", name]
    return options


def _first_of_each_name() -> dict[str, tuple[EntryPoint, Path]]:
    """pytest loads that one. On `local`, a file names the folders that are borrowed from the harness."""
    borrowed = {line for folder in sys.path for line in _text(Path(folder, "harness.pth")).splitlines()}
    found: dict[str, tuple[EntryPoint, Path]] = {}
    for folder in _distributions(borrowed):
        if "pytest11" in _text(folder / "entry_points.txt"):
            try:
                entries = [entry for entry in PathDistribution(folder).entry_points if entry.group == "pytest11"]
            except Exception:  # The agent may have written anything.
                continue
            for entry in entries:
                found.setdefault(entry.name, (entry, folder))
    return found


def _distributions(passed_over: set[str]) -> Iterator[Path]:
    for folder in sys.path:
        if folder not in passed_over and os.path.isdir(folder) and os.access(folder, os.R_OK):
            names = sorted(name for name in os.listdir(folder) if name.lower().endswith((".dist-info", ".egg-info")))
            yield from (Path(folder, name) for name in names)


def _came_with_the_grading(folder: Path) -> bool:
    """This file arrives after the agent has left, and before the verifier's commands, which may install a plugin."""
    return (folder / "entry_points.txt").stat().st_ctime_ns > os.stat(__file__).st_ctime_ns


def _is_the_work(folder: Path) -> bool:
    """Whether it is the project in the workdir, or was installed from there."""
    workdir = os.environ["WORKDIR"]
    if within(str(folder), workdir) and folder.parent.name not in INSTALLED:
        return True
    try:
        origin = str(json.loads(_text(folder / "direct_url.json"))["url"])
    except (ValueError, LookupError, TypeError):
        return False
    return origin.startswith("file://") and within(unquote(origin[len("file://") :]), workdir)


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    except OSError:
        return ""


# The pytest plugin that tells the supervisor which checks exist and how each one went.


class _Recorder:
    def __init__(self, journal: IO[str]) -> None:
        self._journal = journal
        self._pid = os.getpid()

    def record(self, event: str, **fields: Any) -> None:
        # Code under test may fork and return into pytest twice.
        if os.getpid() == self._pid:
            self._journal.write(json.dumps({"event": event, **fields}) + "\n")
            self._journal.flush()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, None]:
        if (yield).excinfo:
            self.record("status", name="conftest.py", status="error")

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "allow_failure(points=1): a check that earns credit, not reward")
        config.addinivalue_line("markers", "feature(name): the feature that this check belongs to")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.record("status", name=_name(report.nodeid), status="skip" if report.skipped else "error")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest takes a `sys.exit` during an import for a fault of its own.
        if isinstance(excinfo.value, SystemExit):
            self.record("status", name="verification_test.py", status="error")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        points: dict[str, float] = {}
        features: dict[str, list[str]] = {}
        grading: dict[str, Any] = {}
        for item in session.items:
            name = _name(item.nodeid)
            optional = item.get_closest_marker("allow_failure")
            if optional:
                points[name] = optional.kwargs.get("points", optional.args[0] if optional.args else 1)
                self._require_number(f"the points of {name}", points[name], 1_000_000)
            for marker in item.iter_markers("feature"):
                for feature in (*marker.args, *marker.kwargs.values()):
                    features.setdefault(str(feature), []).append(name)
            base_credit = getattr(getattr(item, "module", None), "BASE_CREDIT", None)
            if base_credit is not None:
                grading["base_credit"] = base_credit
                self._require_number("BASE_CREDIT", base_credit, 1)
        if points:
            grading["points"] = dict(sorted(points.items()))
        self.record("plan", checks=[_name(item.nodeid) for item in session.items], grading=grading, features=features)

    def _require_number(self, subject: str, value: Any, highest: int) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= highest:
            message = f"verification_test.py sets {subject} to {value!r:.100}; write a number from 0 to {highest:,}"
            self.record("fault", message=message)
            pytest.exit(message)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not report.passed or call.when == "call":
            message = call.excinfo.exconly()[:500] if call.excinfo else ""
            self.record("status", name=_name(item.nodeid), status=_status(item, call, report), message=message)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.record("finished", name=_name(nodeid))


def _name(nodeid: str) -> str:
    return nodeid.partition("::")[2] or nodeid


def _status(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> str:
    if report.passed:
        return "pass"
    if report.skipped:
        return "skip"
    raised = call.excinfo.value if call.excinfo else None
    if isinstance(raised, SystemExit):
        return "error"
    if item.get_closest_marker("allow_failure"):
        return "fail (allowed)"
    return "fail" if call.when == "call" and isinstance(raised, (AssertionError, pytest.fail.Exception)) else "error"

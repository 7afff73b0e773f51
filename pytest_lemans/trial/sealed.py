"""Makes a copy of the agent's sandbox, from the same image, in which nothing has taken over the grader's tools."""

import copy
import posixpath
import re
import tarfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

from pytest_lemans.bench.task import Task
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.sandboxes.archive import MEGABYTE, fetch_files, storage_bytes
from pytest_lemans.sandboxes.changes import Changes, load, quoted_paths, saved
from pytest_lemans.sandboxes.common import run_checked
from pytest_lemans.sandboxes.protocol import Sandbox, image_variables, live_folders
from pytest_lemans.trial.commands import STAGING, TaskSandbox, answer, holds_the_system, script
from pytest_lemans.trial.environment import Environment, Trial
from pytest_lemans.trial.held_back import HARNESS_TOOLS, Needs, System, Verdict, judge, poses_as_a_tool
from pytest_lemans.trial.record import blame

_NOT_THE_WORK = ("/proc", "/sys", "/dev", "/solution", "/var/lib/lemans", STAGING, TESTS)
_SETUP_MAY_EXCEED = 4
"""A task's own files may take this many times its storage, since few backends enforce that."""
_SET_ID = 0o6000
_TIMEOUT = 600


@contextmanager
def changes_of(trial: Trial, environment: Environment, baseline: Changes | None = None) -> Iterator[Changes]:
    """What the sandbox has beyond its image. The agent may add its `storage` to the `baseline` of the setup."""
    storage = storage_bytes(environment.settings)
    limit = baseline.size + storage if baseline else storage * _SETUP_MAY_EXCEED
    with saved(environment.main, limit, ignoring=(*_NOT_THE_WORK, *_logs(trial.task))) as changes:
        yield changes.without(*environment.around_install) if environment.around_install else changes


@contextmanager
def sealed_copy(
    trial: Trial, environment: Environment, baseline: Changes | None
) -> Iterator[tuple[Environment, list[str]]]:
    """The copy, and the paths that were held back. Without a `baseline`, nobody has worked in the sandbox."""
    with changes_of(trial, environment, baseline) as now, trial.start_beside(environment) as new:
        yield new, _Copying(trial, new, baseline or now, now).run()


class _Copying:
    def __init__(self, trial: Trial, new: Environment, baseline: Changes, now: Changes) -> None:
        self._trial = trial
        self._sandbox = new.main
        self._workdir = new.settings.workdir
        live = live_folders(new.main)
        self._now = _outside(live, now)
        self._baseline = self._now if baseline is now else _outside(live, baseline)
        self._live_links = [
            path
            for path, entry in now.entries.items()
            if entry.issym() and _is_below(path, live) and not now.same_as(baseline, path)
        ]

    def run(self) -> list[str]:
        baseline, now = self._baseline, self._now
        changed = {path for path in now.entries if not now.same_as(baseline, path)} if now is not baseline else set()
        removed = {path for path in baseline.entries if path not in now.entries} | {*now.gone} - {*baseline.gone}
        judged = sorted(filter(self._is_judged, changed | removed))
        verdict, unchanged = Verdict(), {path for path in now.entries if path not in changed}
        has_files = any(path not in now.entries or not now.entries[path].isdir() or path in now.gone for path in judged)
        if has_files or any(posixpath.basename(path) in HARNESS_TOOLS for path in changed):
            # What setup made is part of what the agent must not take over, so it goes first.
            first = [path for path in baseline.entries if self._is_judged(path)]
            with blame("environment_error"):
                load(
                    self._sandbox,
                    list(filter(self._is_judged, baseline.gone)),
                    (self._file(path, baseline) for path in first),
                )
            verdict = self._judge(judged, changed.difference(judged))
            unchanged.difference_update(first)
            gone = [path for path in now.gone if not self._is_judged(path)]
            gone += [path for path in judged if path in removed or self._is_of_another_kind(path)]
        else:
            gone = list(now.gone)
        stopped = {*verdict.held, *verdict.dropped}
        crossing = [path for path in now.entries if path in changed or path in unchanged]
        crossing = [path for path in crossing if path not in verdict.unaltered and not _is_below(path, stopped)]
        files = (self._file(path, now, by_agent=path in changed) for path in crossing)
        load(self._sandbox, [path for path in gone if not _is_below(path, stopped)], files)
        return sorted([*verdict.held, *self._finish([path for path in crossing if path in changed], verdict.links)])

    def _is_judged(self, path: str) -> bool:
        """All outside the workdir is. So is what a shell loads from a workdir that is a home folder."""
        if holds_the_system(self._workdir) or not path.startswith(f"{self._workdir}/"):
            return path != self._workdir
        in_a_home = re.fullmatch(r"/root|/home/[^/]+", self._workdir) and path.startswith(f"{self._workdir}/.")
        return bool(in_a_home and not path.startswith(f"{self._workdir}/.git"))

    def _is_of_another_kind(self, path: str) -> bool:
        before, after = self._baseline.entries.get(path), self._now.entries.get(path)
        return bool(before and after and before.isdir() != after.isdir())

    def _judge(self, paths: Sequence[str], in_the_workdir: Collection[str]) -> Verdict:
        # A folder that only the image has is in nobody's changes, and the rules ask about those too.
        asked = sorted({*paths, *map(posixpath.dirname, paths)} - {"/"})
        command = f"{script('survey')}survey {STAGING}/survey {quoted_paths(asked)}"
        said = answer(
            run_checked(self._as_grader(), "surveying the grader's sandbox", command, timeout=_TIMEOUT, cwd="/")
        )
        if not said.strip():
            said = fetch_files(self._sandbox, STAGING, limit=128 * MEGABYTE)["survey"].decode(errors="replace")
        system = System.read(said, asked)
        verdict = judge(paths, self._now, system, _needs_of(self._trial.task, self._workdir))
        verdict.held += [path for path in in_the_workdir if poses_as_a_tool(path, self._now, system)]
        return verdict

    def _file(self, path: str, source: Changes, *, by_agent: bool = False) -> tuple[str, tarfile.TarInfo, Changes]:
        header = copy.copy(source.file(path))
        header.uname = header.gname = ""
        if by_agent and not header.isdir():
            header.mode &= ~_SET_ID
            # Times are whole seconds here, and tools take a file of the same time and size for unchanged.
            if (before := self._baseline.entries.get(path)) and before.mtime == header.mtime:
                header.mtime += 1
        return path, header, source

    def _finish(self, paths: Sequence[str], new_links: Mapping[str, str]) -> list[str]:
        """Lets new libraries be found. Removes and returns the links by which an answer would be the tests' own."""
        links = [*new_links, *self._live_links, *(path for path in paths if self._now.entries[path].issym())]
        has_libraries = any(".so" in posixpath.basename(path) and self._is_judged(path) for path in paths)
        if not links and not has_libraries:
            return []
        command = "".join(f"ln -sn -- {quoted_paths([target, link])}\n" for link, target in new_links.items())
        command += f"{script('survey')}reserved=({quoted_paths([TESTS, *_logs(self._trial.task)])})\n"
        command += f"finish {int(has_libraries)} {quoted_paths(links)}"
        said = answer(run_checked(self._sandbox, "checking the agent's links", command, timeout=_TIMEOUT, cwd="/"))
        return [links[int(number)] for number in re.findall(r"^removed (\d+)$", said, re.MULTILINE)]

    def _as_grader(self) -> Sandbox:
        verifier = self._trial.task.verifier
        task_variables = self._trial.acting(self._sandbox, None, verifier.variables).variables
        return TaskSandbox(self._sandbox, {**image_variables(self._sandbox).get(verifier.user, {}), **task_variables})


def _outside(folders: Collection[str], changes: Changes) -> Changes:
    entries = {path: entry for path, entry in changes.entries.items() if not _is_below(path, folders)}
    around = {str(parent) for folder in folders for parent in PurePosixPath(folder).parents}
    gone = (path for path in changes.gone if path not in around and not _is_below(path, folders))
    return replace(changes, entries=entries, gone=dict.fromkeys(gone))


def _is_below(path: str, folders: Collection[str]) -> bool:
    while folders and path:
        if path in folders:
            return True
        path = path.rpartition("/")[0]
    return False


def _logs(task: Task) -> set[str]:
    return {task.during(step).verifier.logs_dir for step in task.steps}


def _needs_of(task: Task, workdir: str) -> Needs:
    scripts, tests = [], []
    for step in task.steps:
        verifier = task.during(step).verifier
        scripts += [verifier.command or "", verifier.preverify or "", *verifier.setup.commands]
        for file in step.tests:
            if re.search(r"\.(ba)?sh$|(^|/)verify[^/]*$", file.name):
                scripts.append(file.read().decode(errors="replace"))
            elif file.name.endswith((".py", ".rb", ".js", ".ts", ".bats")):
                tests.append(file.read().decode(errors="replace"))
    above = {str(folder) for start in (TESTS, workdir) for folder in PurePosixPath(start).parents}
    return Needs.of(above, "\n".join(scripts), "\n".join(tests))

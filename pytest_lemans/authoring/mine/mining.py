"""One mining: walks the history, drafts tasks side by side, proves them, and keeps count."""

import json
import os
import secrets
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

from pytest_lemans.authoring.mine.drafts import NO_ENVIRONMENT, Drafter, Mined, Sources
from pytest_lemans.authoring.mine.environments import REGISTRIES, Environments, Sandboxes, base_spec
from pytest_lemans.authoring.mine.history import Change, changes
from pytest_lemans.authoring.mine.stacks import Project, Stack, stack_of
from pytest_lemans.authoring.mine.survey import DoesNotRun, Dropped
from pytest_lemans.authoring.mine.writer import writer_for
from pytest_lemans.authoring.new import write_draft
from pytest_lemans.authoring.repository import Conventions, opened
from pytest_lemans.bench.config import ConfigReader
from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import bench_file, fetched_home
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.reader import agent_settings
from pytest_lemans.bench.task import Overrides
from pytest_lemans.errors import ConfigError, LemansError, SandboxError, TransferError
from pytest_lemans.results.files import append_line, json_object, locked
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.common import CommandError
from pytest_lemans.session.controller import Embedding
from pytest_lemans.session.embedded import EmbeddedSession, run_pytest
from pytest_lemans.session.options import at_once
from pytest_lemans.session.plan import CellSpec
from pytest_lemans.session.runner import Untried
from pytest_lemans.text import counted, one_line, printable, tail
from pytest_lemans.waiting import in_background

KEPT, _DRAFTED = "kept", "drafted"
_STATE, _DRAFTS, _SET_ASIDE = ".mining", ".drafts", "set-aside"
_UNFAIR = {"unstated-requirement": "demands what it does not state", "solution-in-instruction": "gives its fix away"}
_DOES_NOT_RUN = (NO_ENVIRONMENT, "its tests do not run here")
# So many in a row show that the flags are wrong, or that the rest of the history is too old for today's tools.
_PATIENCE_AT_FIRST, _PATIENCE = 4, 12
_BENCH = """\
# Made by `lemans mine`. Each task's own bench.yml names its environment.
environment:
  backend: {backend}
  build_timeout: 30m
  resources: {{memory: 4GB}}
  # While an environment is built. These hosts are reached even at a private address, such as a mirror's.
  network: {{mode: public, hosts: [{hosts}]}}
agent:
  name: miniswen
  model: anthropic/claude-haiku-4-5
  cost_limit: 1 # dollars a trial
"""
_SHALLOW = "The clone is shallow; `git fetch --unshallow` brings the rest of its history"
_ADVICE = """\
Tell it what it could not work out:
  --setup CMD      installs more, in the project's folder, with a network and into /environment
  --test-cmd CMD   runs the tests
  --image NAME     is the base image on docker, for another version of the language or for system packages"""


@dataclass(frozen=True)
class Request:
    repository: str
    bench: Path
    limit: int
    since: date | None
    command: str | None
    setup: tuple[str, ...]
    image: str | None
    conventions: Conventions
    model: str | None
    max_cost: float
    backend: str | None
    host_paths: tuple[Path, ...]
    concurrency: int


class Mining:
    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        self._request = request
        self._say = say
        self._state = request.bench / _STATE
        self._tasks = request.bench / "tasks"
        self._flags = [request.command, list(request.setup), request.image, request.model, repr(request.conventions)]
        self._decided: dict[str, str] = {}
        self.fates: dict[str, str] = {}
        """What became of each change that this walk has seen."""
        self.stopped: str | None = None
        """Why it ended before the history did, or the limit was reached."""

    def run(self) -> None:
        request = self._request
        if fetched_home(request.bench):
            raise ConfigError("a fetched bench is kept as it came; name a folder of your own with --bench")
        with ExitStack() as resources:
            directory = self._clone() if _is_url(request.repository) else Path(request.repository).expanduser()
            repository = resources.enter_context(opened(directory))
            if repository.asked("--show-prefix"):
                top = repository.asked("--show-toplevel")
                raise ConfigError(f"{request.repository} is only a part of a repository; name its top, {top}")
            if not repository.asked("--verify HEAD"):
                raise ConfigError(f"{request.repository} has no commit yet")
            if is_shallow := repository.asked("--is-shallow-repository") == "true":
                self._say(_SHALLOW)
            history = list(changes(repository, repository.commit("HEAD").sha, request.conventions, request.since))
            projects = ((Project(repository, repository.files(c.sha)), c) for c in history if not c.obstacle)
            stack = next(filter(None, (stack_of(project, change.code) for project, change in projects)), None)
            if stack is None:
                self.fates = {change.sha: change.obstacle or "has no manifest of its language" for change in history}
                raise ConfigError(
                    f"{request.repository} has no commit that changes both tests and Python, Ruby, Node, Go or Rust "
                    "code, with that language's manifest at its top. "
                    f"{_SHALLOW if is_shallow else 'Name its tests with --test PATH'}"
                )
            drafter = self._open(resources, stack, directory)
            resources.callback(drafter.sandboxes.stop)
            walk = iter(history)
            while self._draft(drafter, directory, walk) or self._drafts():
                self._prove(drafter.sandboxes.backend_name)
                if self.stopped or self._count(KEPT) >= request.limit:
                    break
            drafter.environments.remove_unused(self._environments_in_use())

    def funnel(self) -> list[str]:
        counts = Counter(self.fates.values())
        kept = counts.pop(KEPT, 0)
        rows = [(len(self.fates), "commits and merged branches seen")]
        rows += [(count, f"  {'not yet proven' if fate == _DRAFTED else fate}") for fate, count in counts.most_common()]
        rows.append((kept, f"kept and proven, in {shown(self._tasks)}"))
        lines = [f"{count:>6,}  {text}" for count, text in rows]
        if (self._request.bench / _SET_ASIDE).is_dir():
            lines.append(f"Unfair tasks are in {shown(self._request.bench / _SET_ASIDE)}, each with its REASON.")
        if spends := read_spend(self._state / LEDGER):
            usage = usage_of(spends)
            unknown = f", and {counted(usage.calls_of_unknown_cost, 'call')} of unknown cost" * (usage.cost_usd is None)
            lines.append(f"The instructions have cost ${usage.known_cost:.4f}{unknown}.")
        return lines

    # Before the first change

    def _clone(self) -> Path:
        folder, url = self._state / "repository.git", self._request.repository.removeprefix("git+")
        if not folder.is_dir():
            self._make_state()
            if subprocess.run(["git", "clone", "--bare", "--", url, folder], stdin=subprocess.DEVNULL).returncode:
                raise ConfigError("the repository cannot be cloned; check its URL, or clone it and name its folder")
        return folder

    def _make_state(self) -> None:
        try:
            self._state.mkdir(parents=True, exist_ok=True)
            (self._state / ".gitignore").write_text("*\n")
        except OSError as error:
            raise ConfigError(f"cannot create {self._state}: {error.strerror}; name another --bench") from None

    def _open(self, resources: ExitStack, stack: Stack, directory: Path) -> Drafter:
        request, bench = self._request, self._request.bench
        file = bench_file(bench)
        if not file and bench.is_dir() and {each.name for each in bench.iterdir()} - {_STATE}:
            raise ConfigError(f"{shown(bench)} is neither a bench nor empty; name a new folder with --bench")
        problems = Problems()
        config = ConfigReader(Hasher(problems), problems).read(file) if file else None
        problems.raise_errors()
        sandboxes = self._sandboxes(
            stack, request.backend or (config.settings.environment.backend if config else None), directory
        )
        self._make_state()
        try:
            resources.enter_context(locked(self._state, wait=False))
        except BlockingIOError:
            raise ConfigError(f"another `lemans mine` is working on {shown(bench)}; wait for it to end") from None
        if config and config.own.tasks not in (None, self._tasks):
            raise ConfigError(f"{file} keeps its tasks elsewhere than in `tasks`; name a new folder with --bench")
        if not config:
            hosts = ", ".join(dict.fromkeys([*REGISTRIES[stack.name], *REGISTRIES["python"]]))
            (bench / "bench.yml").write_text(_BENCH.format(backend=sandboxes.backend_name, hosts=hosts))
        (bench / _DRAFTS).mkdir(exist_ok=True)
        (bench / _DRAFTS / ".gitignore").write_text("*\n")
        (bench / _DRAFTS / "bench.yml").write_text("inherit_from: ..\ntasks: .\n")
        self._remember()
        agent = config and agent_settings(config.agent(None), Overrides(), Hasher(problems), problems)
        prices = agent.prices_of(request.model) if agent and request.model else None
        writer = resources.enter_context(writer_for(request.model, prices, request.max_cost, self._state / LEDGER))
        environments = Environments(bench / "environments", sandboxes, request.setup, request.image)
        sources = Sources(bench / "sources")
        return Drafter(
            sandboxes, environments, sources, request.conventions, request.command, writer, self._tasks / "any"
        )

    def _sandboxes(self, stack: Stack, chosen: str | None, directory: Path) -> Sandboxes:
        """Docker, if it has or can get the language's image. Otherwise this machine's own tools."""
        backends, obstacles = builtin_backends(), []
        if chosen and chosen not in backends:
            raise ConfigError(f"`lemans mine` runs on {', '.join(backends)}, and not on {chosen}; pass --backend")
        for name in [chosen] if chosen else ["docker"] if self._request.image else ["docker", "local"]:
            hidden = (self._request.bench, directory.resolve())
            sandboxes = Sandboxes(
                name, backends[name](), secrets.token_hex(8), hidden, self._request.host_paths, self._say
            )
            try:
                sandboxes.backend.check(spec := base_spec(sandboxes, stack, self._request.image))
                with sandboxes.started(spec):
                    self._say(f"a {stack.name.title()} project; mining on {name}")
                    return sandboxes
            except LemansError as error:
                obstacles.append(f"{name}: {one_line(' '.join(str(error).split()), 300)}")
        raise ConfigError("\n  ".join([f"no sandbox with {stack.program} starts here:", *obstacles]))

    def _remember(self) -> None:
        """A task's folder says that it was kept. What was dropped stays so until the flags change."""
        file = self._state / "commits.jsonl"
        for entry in map(json_object, file.read_bytes().splitlines() if file.exists() else ()):
            if entry.get("flags") == self._flags and entry.get("fate") not in _DOES_NOT_RUN:
                self._decided[entry["sha"][:7]] = entry["fate"]
        for folder, fate in ((self._request.bench / _DRAFTS, _DRAFTED), (self._tasks, KEPT)):
            self._decided |= {file.parents[2].name[-7:]: fate for file in folder.glob("*/tests/hidden/plan.json")}

    # Drafting

    def _draft(self, drafter: Drafter, directory: Path, walk: Iterator[Change]) -> bool:
        """Until there are enough. Returns whether any change was tried."""
        running: dict[Future[Mined], Change] = {}
        tried = failures = 0

        def mine(change: Change) -> Mined:
            with opened(directory) as repository:
                return drafter.mine(repository, change)

        while True:
            missing = self._request.limit - self._count(KEPT) - self._count(_DRAFTED)
            while not self.stopped and len(running) < min(self._request.concurrency, missing):
                if (change := next(walk, None)) is None:
                    break
                if fate := change.obstacle or self._decided.get(change.sha[:7]):
                    self.fates[change.sha] = fate
                    missing -= fate in (KEPT, _DRAFTED)
                else:
                    running[in_background(partial(mine, change))] = change
            if not running:
                return bool(tried)
            for ended in wait(running, 0.5, FIRST_COMPLETED).done:
                tried += 1
                dropped = self._settle(running.pop(ended), ended)
                if dropped and dropped.reason in _DOES_NOT_RUN:
                    failures += 1
                    self._lose_patience(failures, dropped)
                elif not dropped or isinstance(dropped, DoesNotRun) or "fail to pass" in dropped.reason:
                    failures = 0

    def _settle(self, change: Change, ended: Future[Mined]) -> Dropped | None:
        try:
            mined = ended.result()
        except (CommandError, SandboxError, TransferError) as error:
            # It says nothing of the change, so the next mining tries it again.
            self.fates[change.sha] = "its sandbox failed"
            self._say(f"{change.sha[:7]} {change.day} its sandbox failed: {one_line(str(error))}")
            return Dropped(_DOES_NOT_RUN[1], str(error))
        except Dropped as dropped:
            self._note(change.sha, dropped.reason, dropped.evidence)
            self._say(f"{change.sha[:7]} {change.day} dropped: {dropped.reason}")
            return dropped
        if mined.flaws:
            reasons = "".join(f"{flaw.rule}: {flaw.message}\n" for flaw in mined.flaws)
            self._set_aside(mined.name, partial(write_draft, draft=mined.draft), reasons)
            self._note(change.sha, _UNFAIR.get(mined.flaws[0].rule, mined.flaws[0].rule), reasons)
            self._say(f"{change.sha[:7]} {change.day} set aside: {one_line(mined.flaws[0].message, 100)}")
            return None
        write_draft(self._request.bench / _DRAFTS / mined.name, mined.draft)
        self.fates[change.sha] = _DRAFTED
        count = self._count(KEPT) + self._count(_DRAFTED)
        self._say(f"{change.sha[:7]} {change.day} {count}/{self._request.limit}: {mined.name} ({mined.summary})")
        return None

    def _lose_patience(self, failures: int, last: Dropped) -> None:
        has_worked = any(fate in (KEPT, _DRAFTED, *_UNFAIR.values()) for fate in self.fates.values())
        if failures >= (_PATIENCE if has_worked else _PATIENCE_AT_FIRST) and not self.stopped:
            self.stopped = f"the tests of {failures} commits in a row do not run. The last said:\n\n"
            self.stopped += f"{printable(tail(last.evidence))}\n\n{_ADVICE}"

    def _set_aside(self, name: str, put: Callable[[Path], object], reason: str) -> None:
        folder = self._request.bench / _SET_ASIDE / name
        folder.parent.mkdir(exist_ok=True)
        # One from an earlier mining may have been edited since.
        if not folder.exists():
            put(folder)
            (folder / "REASON").write_text(printable(reason), encoding="utf-8")

    def _note(self, sha: str, fate: str, evidence: str) -> None:
        self.fates[sha] = fate
        entry = {"sha": sha, "fate": fate, "evidence": evidence, "flags": self._flags}
        append_line(self._state / "commits.jsonl", json.dumps(entry) + "\n")

    def _count(self, fate: str) -> int:
        return sum(each == fate for each in self.fates.values())

    # Proving

    def _drafts(self) -> dict[str, str]:
        """The commit of each, by the name of its folder."""
        drafted = {sha[:7]: sha for sha, fate in self.fates.items() if fate == _DRAFTED}
        folders = (self._request.bench / _DRAFTS).iterdir()
        return {folder.name: drafted[folder.name[-7:]] for folder in folders if folder.name[-7:] in drafted}

    def _prove(self, backend: str) -> None:
        """By the proof that a run makes before it pays for a task."""
        drafts, folder = self._drafts(), self._request.bench / _DRAFTS
        if not drafts:
            return
        tasks = [task for task in load_bench(folder, Overrides("nop", backend=backend)).tasks if task.name in drafts]
        cells = [CellSpec(task, None, 1, "proof", stands_for=replace(task)) for task in tasks]
        session = EmbeddedSession(Embedding(lambda bench: cells, quiet=True, only_proofs=True))
        arguments = ["--lemans-agent=nop", f"--lemans-backend={backend}", f"--lemans-runs-dir={self._state / 'proofs'}"]
        arguments += [f"--lemans-host-path={path}" for path in self._request.host_paths]
        run_pytest(folder, [*arguments, *at_once(self._request.concurrency)], session)
        session.require_a_whole_run()
        self._tasks.mkdir(exist_ok=True)
        endings = session.endings()
        for number, task in enumerate(tasks):
            ending = endings.get(number)
            if not isinstance(ending, Untried):
                raise LemansError(f"{task.name} was not proven; run the command again")
            if ending.kind == "skipped":
                task.directory.rename(self._tasks / task.name)
                self.fates[drafts[task.name]] = KEPT
                continue
            reason = f"{ending.reason}\n{ending.evidence}\n"
            self._set_aside(task.name, task.directory.rename, reason)
            shutil.rmtree(task.directory, ignore_errors=True)
            self._note(drafts[task.name], "fails its proof", reason)

    def _environments_in_use(self) -> set[Path]:
        bench = self._request.bench
        settings = "".join(file.read_text(errors="replace") for file in bench.glob("*/*/bench.yml"))
        return {folder for folder in bench.glob("environments/*") if f"{os.sep}{folder.name}{os.sep}" in settings}


def _is_url(name: str) -> bool:
    return "://" in name or name.startswith("git@")

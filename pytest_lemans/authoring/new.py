"""`lemans new`: the files of a new task."""

import json
import os
import re
import shlex
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import yaml

from pytest_lemans.authoring.repository import (
    EXECUTABLE,
    LINK,
    SUBMODULE,
    TEST_NAMES,
    Commit,
    Conventions,
    Files,
    Repository,
    listed,
    opened,
    overlaid,
    split,
)
from pytest_lemans.bench.config import Config, ConfigReader
from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import INSTRUCTION, bench_file, fetched_home
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.graders.checks import PASSED, REQUIRED_CHECKS
from pytest_lemans.graders.grader import PYTEST_COMMAND, PYTEST_FILE, TESTS
from pytest_lemans.graders.junit import JUNIT, parse_junit
from pytest_lemans.graders.scan import MINITEST_FILE
from pytest_lemans.results.store import Store
from pytest_lemans.text import one_line, printable, tail

# Where in a bench a new task goes, and writing it whole or not at all.

_NAME = re.compile(r"[^\W_][\w.+ -]*(?<![. ])")
_LONGEST_NAME = 100
_COMMANDS = {PYTEST_FILE: PYTEST_COMMAND, MINITEST_FILE: f"ruby -report-lemans {TESTS}/{MINITEST_FILE}"}


@dataclass(frozen=True)
class Draft:
    files: Mapping[str, bytes]
    executables: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class NewFolder:
    name: str
    bench: Bench
    config: Config

    @property
    def path(self) -> Path:
        return (self.config.own.tasks or self.bench.directory / "tasks") / self.name

    @property
    def workdir(self) -> str:
        return self.config.settings.environment.workdir

    @property
    def usual_language(self) -> str:
        graders = Counter(file.name for task in self.bench.tasks for file in task.steps[-1].tests)
        return "ruby" if graders[MINITEST_FILE] > graders[PYTEST_FILE] else "python"

    def require_free(self) -> None:
        # On macOS and Windows, names that differ in case are one folder.
        taken = [task.directory for task in self.bench.tasks if self._same(task.name, task.directory.name)]
        if taken or os.path.lexists(self.path):
            place = shown(taken[0] if taken else self.path)
            raise ConfigError(f"nothing was written, because {place} has that name; choose another, or move it")

    def write(self, draft: Draft) -> None:
        try:
            with ExitStack() as undo:
                for folder in reversed(self.path.parents):
                    if not folder.is_dir():
                        folder.mkdir()
                        undo.callback(_remove_if_empty, folder)
                whole = replace(draft, files={**draft.files, **self._own_settings(draft)})
                write_draft(self.path, whole, self.require_free)
                undo.pop_all()
        except OSError as error:
            raise ConfigError(f"cannot create {shown(self.path)}: {error.strerror}. Nothing was written") from None

    def _same(self, *names: str) -> bool:
        return any(unicodedata.normalize("NFC", name).casefold() == self.name.casefold() for name in names)

    def _own_settings(self, draft: Draft) -> dict[str, bytes]:
        """Where the bench has a grader of its own, which would run in place of the task's."""
        command = next((command for name, command in _COMMANDS.items() if name in draft.files), None)
        shared = ("verify", PYTEST_FILE) if MINITEST_FILE in draft.files else ("verify",)
        shadowed = command and any(os.path.isfile(self.config.verification / name) for name in shared)
        if not shadowed and not self.config.settings.verifier.command:
            return {}
        settings = yaml.safe_dump({"verifier": {"command": command if shadowed else None}})
        return {"bench.yml": f"# This task's grader runs in place of the bench's.\n{settings}".encode()}


def new_folder(bench_path: Path, name: str) -> NewFolder:
    name = unicodedata.normalize("NFC", name)
    if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        like = "-".join(re.findall(r"[^\W_]+", name))[: _LONGEST_NAME // 4].strip("-") or "fix-cart"
        raise ConfigError(
            f"{name!r} cannot name a task. Start with a letter or a digit, go on with those, spaces and - _ . + "
            f"for at most {_LONGEST_NAME} bytes, and do not end with a dot or a space. For example: {like}"
        )
    if fetched_home(bench_path):
        raise ConfigError("a fetched bench is kept as it came; clone its repository, and add the task there")
    bench = load_bench(bench_path)
    file = bench_file(bench.directory)
    if not file or any(task.directory == bench.directory for task in bench.tasks):
        raise ConfigError(
            f"{shown(bench.directory)} has no bench.yml of its own, which the tasks of `lemans new` need. To add a "
            "task.toml task, copy the folder of one; to start a bench, run `lemans init DIR`"
        )
    problems = Problems()
    config = ConfigReader(Hasher(problems), problems).read(file)
    folder = NewFolder(name, bench, config)
    folder.require_free()
    return folder


def write_draft(folder: Path, draft: Draft, last_check: Callable[[], None] = lambda: None) -> None:
    """Whole or not at all. Raises OSError."""
    # One level down, so that a run which starts meanwhile does not take it for a task.
    with tempfile.TemporaryDirectory(prefix=".new-", dir=folder.parent) as staging:
        task = Path(staging, "task")
        for name, content in draft.files.items():
            _write(task / name, content, executable=name in draft.executables)
        last_check()
        task.rename(folder)


def _write(path: Path, content: bytes, *, executable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb") as file:
        file.write(content)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


# The first draft of an instruction. Notes to the author are comments in the frontmatter, which no agent gets.

_DROPPED_LINE = re.compile(
    r"(?:[\w-]+-(?:by|to|id|on|url)|cc|fixes|closes|resolves|refs?|link|see-also):\s|\(cherry picked from"
    r"|this reverts commit|merge (?:pull request|branch|remote-tracking branch|tag) |-{9}$",
    re.IGNORECASE,
)
_TRAILER = re.compile(r"\w+(?:-\w+)+: \S")
_TRACES = re.compile(r" ?(?:\([#!]\d+\)|<\S+@\S+>|https?://\S+/(?:commits?|pull|issues|merge_requests)/\S+)")
_HEX = re.compile(r" ?\b[0-9a-f]{7,40}\b")


def instruction_text(note: str, settings: Mapping[str, object], text: str) -> bytes:
    comment = "".join(f"# {line}\n" for line in note.splitlines())
    frontmatter = yaml.safe_dump(dict(settings), allow_unicode=True, sort_keys=False, width=1000)
    return f"---\n{comment}{frontmatter}---\n{text.strip()}\n".encode()


def untraceable_message(commit: Commit) -> str:
    """Without what would lead an agent to the commit itself: hashes, links, trailers and people."""
    paragraphs = printable(commit.message).strip().split("\n\n")
    if len(paragraphs) > 1 and all(map(_TRAILER.match, paragraphs[-1].splitlines())):
        paragraphs.pop()
    text = "\n".join(line for line in "\n\n".join(paragraphs).splitlines() if not _DROPPED_LINE.match(line.strip()))

    def unless_hash(match: re.Match[str]) -> str:
        word = match.group().strip()
        own = any(sha.startswith(word) for sha in (commit.sha, *commit.parents))
        return "" if own or not (word.isdigit() or word.isalpha()) else match.group()

    text = _HEX.sub(unless_hash, _TRACES.sub("", text))
    # A name of one word, such as "root" or "test", is as likely a word of the message.
    for name in (name for name in commit.people if " " in name):
        text = text.replace(name, "someone")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


# A small working task, to be edited into a real one.

_PLACEHOLDER_NOTE = """\
A PLACEHOLDER. Replace each part, and run `lemans check` as you go:
  the text below this frontmatter   all that the agent is told
  environment.patch                 the code that it starts from
  verification_test.{extension}              the hidden grader
  solution.patch                    a right answer: git diff --binary --output=solution.patch"""
_TEXT = """\
`greet` in {workdir}/greeting.{extension} greets the world, whatever name it is given. Make it greet that name in the
same words. Without a name, it must still greet the world."""


def blank_draft(example: Path, workdir: str) -> Draft:
    """`example` holds the templates of a task's patches and grader."""
    files = {path.stem: path.read_bytes() for path in sorted(example.glob("*.template"))}
    extension = "rb" if "verification_test.rb" in files else "py"
    settings = {"description": "A placeholder", "difficulty": "easy", "tags": []}
    text = _TEXT.format(workdir=workdir.rstrip("/"), extension=extension)
    return Draft(
        {INSTRUCTION: instruction_text(_PLACEHOLDER_NOTE.format(extension=extension), settings, text), **files}
    )


# Writes the script that grades a task made from a commit.

FILES = "files"
UNRECORDED = "The tests passed, but the task has not recorded which must run."

_TEMPLATE = Path(__file__).with_name("scripts") / "verify.sh.template"
# On `local`, the harness's own plugin is installed beside pytest.
_PYTEST = 'export PYTEST_ADDOPTS="$PYTEST_ADDOPTS -p no:lemans --junitxml=${LOGS@Q}/junit.xml"'
_NODE_TEST = re.compile(r"\b(?:node|tsx)\b[^;&|\n]*\s--test(?![\w-])")
_TO_JUNIT = r"--test-reporter=junit --test-reporter-destination=\"$LOGS/junit.xml\""


def verify_script(
    *,
    task: str,
    command: str,
    package_scripts: str,
    expected: str,
    paths: Sequence[str],
    installed: Sequence[str],
    has_files: bool,
    links: Mapping[str, str],
) -> bytes:
    """`paths` are all of the commit's. `installed` are replaced by those in `files/` and by `links`."""
    own = [path for path in paths if any(fnmatchcase(PurePosixPath(path).name, name) for name in TEST_NAMES)]
    install = [f"rm -rf -- {shlex.quote(path)}" for path in installed]
    install += [f'cp -R "$TESTS/{FILES}/." .'] if has_files else []
    for path, target in links.items():
        install += [shlex.join(["mkdir", "-p", "--", os.path.dirname(path) or "."])]
        install += [shlex.join(["ln", "-s", "--", target, path])]
    tests = [f"-name {shlex.quote(name)}" for name in TEST_NAMES]
    words = {
        "command": shlex.quote(command),
        "expected": shlex.quote(expected),
        "own": "".join(f"\n    {shlex.quote(path)}" for path in own) + "\n",
        "names": " \\\n    -o ".join(" -o ".join(tests[start : start + 4]) for start in range(0, len(tests), 4)),
        "install": "\n".join(f"    {line}" for line in install),
        "reporting": "\n".join([_PYTEST, *_node_reporting(command, package_scripts)]),
        "required": REQUIRED_CHECKS,
        "unrecorded": shlex.quote(f"{UNRECORDED} Run: lemans new {shlex.quote(task)} --record"),
    }
    return os.fsencode(re.sub(r"\{\{(\w+)\}\}", lambda match: words[match[1]], _TEMPLATE.read_text(encoding="utf-8")))


def _node_reporting(command: str, package_scripts: str) -> list[str]:
    """Only where it is needed, since an older Node refuses to start with these options."""
    run = f"{command}\n{package_scripts}" if re.search(r"\b(?:npm|pnpm|yarn)\b", command) else command
    if not _NODE_TEST.search(run) or "junit.xml" in command:
        return []
    # Node wants a destination for each reporter, and pairs them in order.
    if "--test-reporter-destination" in run:
        to_log = ""
    elif "--test-reporter" in run:
        to_log = " --test-reporter-destination=stdout"
    else:
        to_log = " --test-reporter=spec --test-reporter-destination=stdout"
    return [f'export NODE_OPTIONS="$NODE_OPTIONS {_TO_JUNIT}{to_log}"']


# The files of a task that asks for what a real commit did.

_NOTE = """\
EDIT THE TEXT BELOW THIS FRONTMATTER. It is all that the agent is told, and it is only the commit's message, which
may give the fix away. Describe the symptom, and name every function, option and message that the tests rely on.
`restore` lists the tests and runner configuration that are put back before grading."""


@dataclass(frozen=True)
class Recipe:
    repository: Path
    revision: str
    command: str
    conventions: Conventions
    expected_output: str = ""
    setup: tuple[str, ...] = ()
    without_submodules: bool = False


def draft_from_commit(name: str, workdir: str, recipe: Recipe) -> Draft:
    with opened(recipe.repository) as repository:
        commit = repository.commit(recipe.revision)
        before, after = (_files(repository, sha, recipe) for sha in (_parent(repository, commit), commit.sha))
        parts = split(before, after, recipe.conventions, recipe.command)

        shipped = {path: repository.content(after[path]) for path in parts.installed if path in after}
        links = {path: os.fsdecode(shipped.pop(path)) for path in list(shipped) if after[path].mode == LINK}
        files = {
            INSTRUCTION: _instruction(commit, workdir, parts.restore, recipe.setup),
            "environment.patch": repository.patch({}, before),
            "solution.patch": repository.patch(before, overlaid(before, after, parts.solution)),
            "tests/verify": verify_script(
                task=name,
                command=recipe.command,
                package_scripts=_package_scripts(repository, after),
                expected=recipe.expected_output,
                paths=list(after),
                installed=parts.installed,
                has_files=bool(shipped),
                links=links,
            ),
            **{f"tests/{FILES}/{path}": content for path, content in shipped.items()},
        }
        notes = [f"hidden tests: {listed(parts.tests)}", f"solution: {listed(parts.solution)}"]
        if len(commit.parents) > 1:
            notes.append(f"The commit is a merge. The task starts from its first parent, {commit.parents[0][:12]}.")
        if _uses_lfs(repository, before):
            notes.append("The repository uses Git LFS. The task has the pointers, not the files that they stand for.")
    executables = {"tests/verify", *(f"tests/{FILES}/{path}" for path in shipped if after[path].mode == EXECUTABLE)}
    return Draft(files, frozenset(executables), tuple(notes))


def _parent(repository: Repository, commit: Commit) -> str:
    if not commit.parents:
        raise ConfigError(f"{commit.sha[:12]} is a root commit, so there is no code to start from; choose a later one")
    if not repository.has(commit.parents[0]):
        raise ConfigError(
            f"{repository.directory} lacks the parent of {commit.sha[:12]}, as a shallow clone does; "
            "run `git fetch --unshallow` there"
        )
    return commit.parents[0]


def _files(repository: Repository, sha: str, recipe: Recipe) -> Files:
    files = repository.files(sha)
    submodules = [path for path, entry in files.items() if entry.mode == SUBMODULE]
    if submodules and not recipe.without_submodules:
        raise ConfigError(
            f"{sha[:12]} has submodules, whose files are not in this repository: {listed(submodules)}. "
            "If the tests can do without them, add --without-submodules"
        )
    return {path: entry for path, entry in files.items() if entry.mode != SUBMODULE}


def _instruction(commit: Commit, workdir: str, restore: list[str], setup: tuple[str, ...]) -> bytes:
    message = untraceable_message(commit)
    settings = {
        "description": one_line(message),
        "tags": ["bugfix"],
        "metadata": {"commit": commit.sha},
        **({"setup": list(setup)} if setup else {}),
        "restore": restore,
    }
    text = f"Make this change to the project in {workdir}:\n\n{message}" if message else f"Fix the bug in {workdir}."
    return instruction_text(_NOTE, settings, text)


def _package_scripts(repository: Repository, files: Files) -> str:
    try:
        return "\n".join(json.loads(repository.content(files["package.json"]))["scripts"].values())
    except (KeyError, ValueError, TypeError, AttributeError):
        return ""


def _uses_lfs(repository: Repository, files: Files) -> bool:
    attributes = (entry for path, entry in files.items() if PurePosixPath(path).name == ".gitattributes")
    return any(b"filter=lfs" in repository.content(entry) for entry in attributes)


# Runs a task's tests on its solution, and notes which passed: every agent must then pass those.

_BY_STATUS = (
    f"warning: the test command wrote no $LOGS/{JUNIT}, so its exit status alone grades the task, and code that skips "
    "the tests or exits 0 early would pass. Make it write that file, or set `expected_output` in tests/verify."
)


def record(directory: Path, run_oracle: Callable[[Path], None]) -> str:
    """Returns what to tell the author. `run_oracle` takes a runs directory. A failure keeps the earlier list."""
    script = directory / "tests" / "verify"
    if not script.is_file() or UNRECORDED.encode() not in script.read_bytes():
        raise LemansError(f"{shown(script)} is not a grader that --from-commit wrote; write {REQUIRED_CHECKS} by hand")
    file = directory / "tests" / REQUIRED_CHECKS
    earlier = file.read_bytes() if file.exists() else None
    try:
        # Without the list, the grader's last words tell that the command passed.
        file.unlink(missing_ok=True)
        report = _report_of_the_solution(run_oracle)
        statuses = parse_junit(report).checks if report is not None else {}
        passed = [check for check, status in statuses.items() if status == PASSED]
        if report is not None and not passed:
            raise LemansError("with the solution applied, the test command passes no test: all are skipped or unseen")
        file.write_text("".join(f"{check}\n" for check in passed), encoding="utf-8", newline="\n")
    except BaseException:
        if earlier is not None:
            file.write_bytes(earlier)
        raise
    if report is None:
        return _BY_STATUS
    others = len(statuses) - len(passed)
    left_out = f" {others} did not pass with the solution either, and may be skipped." if others else ""
    return f"{len(passed)} test(s) must run and pass; they are listed in {shown(file)}.{left_out}"


def _report_of_the_solution(run_oracle: Callable[[Path], None]) -> bytes | None:
    with tempfile.TemporaryDirectory(prefix="lemans-new-") as runs:
        run_oracle(Path(runs))
        trials = Store(Path(runs)).read().trials
        if not trials:
            raise LemansError("the task was skipped; `lemans run --agent oracle` says why")
        outcome = trials[0].result.outcome
        log, report = (trials[0].directory.path / file for file in ("verifier.log", JUNIT))
        said = tail(log.read_text(encoding="utf-8", errors="replace")) if log.exists() else ""
        if UNRECORDED not in said:
            why = (outcome and outcome.detail) or said or "The test command failed and printed nothing."
            raise LemansError(f"the tests do not pass with the solution applied:\n\n{why}")
        return report.read_bytes() if report.exists() else None

"""Looks for a task's solution and hidden tests wherever its agent could read them."""

import hashlib
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_lemans.agents.protocol import AgentContext, AgentResponse
from pytest_lemans.agents.reference import NopAgent
from pytest_lemans.bench.layout import GRADERS
from pytest_lemans.bench.task import FROM_IMAGE, Task
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.reports.trial_files import read_artifact
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, Capabilities, capabilities
from pytest_lemans.text import one_line
from pytest_lemans.trial.commands import script
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.workspace import PATCH_LIMIT, is_by_product

# What an agent must not find.

SOLVERS = ("solve", "solve.sh", "solution.patch")
TEST_FILE = re.compile(r"test_(?!helper|util)[^/]+\.(?:py|rb|sh)|[^/]+[._](?:test|spec)\.\w+")
_RUNNERS = ("test.sh", "verify")
_TRIVIAL = 24
"""Bytes below which two files can be equal by chance."""
_MOST_FILES = 200
_MOST_PRODUCTS = 20
_MOST_LINES = 50
_LARGEST_TEXT = 1 << 20
_INCIDENTAL = re.compile(
    r"\.(?:md|rst|lock|sum)$|-lock\.\w+$|(?:^|/)(?:LICEN[CS]E|COPYING|CHANGE|NEWS|\.git)[^/]*$"
    r"|(?:^|/)(?:tests?|specs?|docs?|vendor|node_modules)/"
)


@dataclass(frozen=True)
class Secret:
    role: Literal["tests", "solution", "product"]
    """A product is a file of the workdir as the solution leaves it."""
    name: str
    blob: str
    """Its git id, or the start of that."""
    size: int
    decisive: bool = True
    """False for helpers and data, which an author may share with the agent on purpose."""
    grows: bool = False
    """Whether the product replaces a starting file, from whose size `size` counts."""
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def fix(self) -> tuple[list[str], list[str]]:
        """The lines that a version with the fix has, and those that it lacks. A short fix is known only by both."""
        added = [line for line in dict.fromkeys(self.added) if line.strip() and line not in self.removed]
        if len("".join("".join(added).split())) >= _TRIVIAL:
            return sorted(added, key=len, reverse=True)[:_MOST_LINES], []
        removed = [line for line in self.removed if line.strip() and line not in self.added][:_MOST_LINES]
        return (added, removed) if added and removed else ([], [])


def _own_files(task: Task) -> Iterator[Secret]:
    for step in task.steps:
        # What a bench shares among its tasks holds no task's answer.
        own = [file for file in step.tests if file.source.is_relative_to(task.directory)]
        tests = [file for file in own if file.name in GRADERS or TEST_FILE.fullmatch(posixpath.basename(file.name))]
        # Beside test files, a script only starts them.
        tests = [file for file in tests if file.name not in _RUNNERS] or tests
        yield from (_secret("tests", file, file in tests) for file in step.tests)
        yield from (_secret("solution", file, file.name in SOLVERS) for file in step.solution)


def _secret(role: Literal["tests", "solution"], file: TaskFile, decisive: bool) -> Secret:
    content = file.read()
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
    return Secret(role, file.name, blob.hexdigest(), len(content), decisive)


_PRODUCT = re.compile(
    rb"(?:old mode .*\nnew mode .*\n|(?P<new>new file mode 100).*\n)?index \w+\.\.(?P<blob>\w+)(?: 100\d+)?\n"
    rb"(?:--- .*\n\+\+\+ b/(?P<name>[^\t\n]+)\t?\n|GIT binary patch\nliteral (?P<size>\d+)\n)"
)


def products_of(patch: bytes) -> list[Secret]:
    """The files that a patch of the harness's own making writes. One that it only moves is in the workdir already."""
    products = []
    for section in re.split(rb"(?m)^diff --git ", patch)[1:]:
        header, _, rest = section.partition(b"\n")
        if not (match := _PRODUCT.match(rest)):
            continue
        name = (match["name"] or header[len(header) // 2 + 3 :]).decode(errors="replace")
        product = Secret("product", name, match["blob"].decode(), int(match["size"] or 0))
        if not match["size"]:
            product = _with_hunks(replace(product, grows=not match["new"]), rest[match.end() :])
        if not is_by_product(name) and (match["size"] or product.grows or "".join(product.added).strip()):
            products.append(product)
    products = [each for each in products if not _INCIDENTAL.search(each.name)] or products
    return sorted(products, key=lambda each: not each.grows)[:_MOST_PRODUCTS]


def _with_hunks(product: Secret, hunks: bytes) -> Secret:
    lines: dict[bytes, list[str]] = defaultdict(list)
    size = sign = 0
    for line in hunks.split(b"\n"):
        if line.startswith(b"\\"):  # The line before has no line end.
            size -= sign
            continue
        sign = {b"+": 1, b"-": -1}.get(line[:1], 0)
        size += sign * len(line)
        lines[line[:1]].append(line[1:].decode(errors="replace"))
    return replace(product, size=size, added=tuple(lines[b"+"]), removed=tuple(lines[b"-"]))


# The search, and what it found. Only what is surely a leak may stop a task.

_NOTE = re.compile(r"^lemans-search\t(\w+)\t?(.*)$", re.MULTILINE)
_WORD = re.compile(r"\w+")
_READS_HISTORY = re.compile(
    r"\bgit\b.{0,200}?\b(?:archive|bisect|cat-file|checkout(?! -b)|cherry-pick|clone|fetch|format-patch|fsck|log|merge"
    r"|pull|read-tree|rebase|reflog|reset|restore|rev-list|revert|show|stash|switch(?! -c)|unpack-\w+|worktree|diff \w)"
)
_ASKS_FOR_HISTORY = re.compile(
    r"\b(?:reflog|stash|cherry-pick|backport)|\b(?:lost|dangling|dropped|deleted|unreachable) (?:commit|branch|work)"
    r"|\b(?:merge|rebase|recover)\b[^.]{0,80}\b(?:branch|commit)",
    re.IGNORECASE,
)
_ANYONES = re.compile(r"/(?:tmp|opt|srv|mnt|home|root|etc|var(?:/tmp|/lib)?|usr(?:/local)?(?:/(?:s?bin|lib|share))?)?")
_KEEP_OUT = "keep it out of the image, `environment.patch` and `setup`"
PRUNE = "`rm -rf .git && git init && git add -A && git commit -m start`"


class Leak(NamedTuple):
    secret: Secret
    place: str
    in_git: bool
    sure: bool
    """Otherwise the agent may well be meant to have it."""

    @property
    def message(self) -> str:
        name = one_line(self.secret.name)
        what = f"{name} of the task's {self.secret.role}"
        what = f"{name} as the solution leaves it" if self.secret.role == "product" else f"a copy of {what}"
        return f"the agent can read {what}: {one_line(self.place, 300)}"

    @property
    def fix(self) -> str:
        if self.in_git:
            return (
                f"delete that repository, or ship one commit: run {PRUNE} in it, in the image or at the end of `setup`"
            )
        return _KEEP_OUT


class Search:
    def __init__(self, task: Task, patch: bytes = b"", *, thorough: bool = False) -> None:
        """`patch` is what the solution made of the workdir. `thorough` also looks for helpers and data."""
        self._task = task
        files = sorted(dict.fromkeys(_own_files(task)), key=lambda secret: not secret.decisive)
        self._expected = [secret.blob for secret in files if secret.role == "tests"]
        wanted = [secret for secret in files if secret.size >= _TRIVIAL and (secret.decisive or thorough)]
        self._secrets = [*wanted[:_MOST_FILES], *products_of(patch)]

    def commands(self, backend: Capabilities) -> str:
        """To run in the workdir."""
        secrets, workdir = self._secrets, self._task.environment.workdir
        fixes = [secret.fix() for secret in secrets]
        columns = {
            "ID": [secret.blob for secret in secrets],
            "SIZE": [str(secret.size) for secret in secrets],
            "NAME": [posixpath.basename(secret.name) for secret in secrets],
            "PLACE": [secret.name if secret.role == "product" else "" for secret in secrets],
            "GROWS": ["1" if secret.grows else "" for secret in secrets],
            "ADDED": ["\n".join(added) for added, _ in fixes],
            "REMOVED": ["\n".join(removed) for _, removed in fixes],
        }
        lines = [f"{name}=({shlex.join(values)})".replace("\0", "") for name, values in columns.items()]
        lines += [
            f"TRIVIAL={_TRIVIAL} WORK={'$PWD' if workdir == FROM_IMAGE else shlex.quote(workdir)}",
            script("search"),
        ]
        return "\n".join([*lines, 'report workdir "$WORK"', f"search {'all' if backend.owns_system else 'writable'}"])

    @staticmethod
    def gap(output: str) -> str | None:
        """Why the search did not reach its end, if it did not."""
        notes = dict(_NOTE.findall(output))
        return None if "done" in notes else one_line(notes.get("failed", "it did not end in time"))

    def leaks(self, output: str) -> list[Leak]:
        """A search that was cut short has not seen what would excuse a find, so nothing of it is sure."""
        workdir = dict(_NOTE.findall(output)).get("workdir", "/")
        finds: dict[Secret, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for kind, text in dict.fromkeys(_NOTE.findall(output)):
            index, _, place = text.partition("\t")
            if index.isdecimal() and int(index) < len(self._secrets):
                finds[self._secrets[int(index)]][kind].append(place)
        if not finds:
            return []
        judge = _Judge(self._task, workdir, self._expected)
        leaks = [leak for secret, places in finds.items() for leak in judge.leaks(secret, places)]
        # One of a solution's many files may be boilerplate.
        found = {leak.secret for leak in leaks if leak.sure and leak.secret.role == "product"}
        most = 2 * len(found) > sum(secret.role == "product" for secret in self._secrets)
        whole = not self.gap(output)
        return [leak._replace(sure=leak.sure and whole and (most or leak.secret not in found)) for leak in leaks]


class _Judge:
    """Tells a leak from what is rightly among the starting files."""

    def __init__(self, task: Task, workdir: str, expected: list[str]) -> None:
        self._workdir = workdir
        self._expected = expected
        solution = [file for step in task.steps for file in step.solution]
        self._instruction = "\n".join(step.instruction for step in task.steps)
        self._scripts = _text_of([file for file in solution if not file.name.endswith((".patch", ".diff"))])
        self._words = set(_WORD.findall(_text_of(solution)))
        self._runners = _text_of([file for step in task.steps for file in step.tests if file.name in _RUNNERS])
        self._needs_history = bool(_READS_HISTORY.search(self._scripts) or _ASKS_FOR_HISTORY.search(self._instruction))

    def leaks(self, secret: Secret, places: dict[str, list[str]]) -> Iterator[Leak]:
        files = places["file"]
        if secret.role == "solution":
            given = any(path in self._instruction for path in files)
        else:
            given = bool(places["earlier"]) or any(self._is_given(secret, path) for path in files)
        sure = secret.decisive and not given
        for path in files:
            yield Leak(secret, path, False, sure)
        # An object that is only a visible file's twin is not worth a word of its own.
        for place in () if files and not sure else places["commit"] or places["object"]:
            repository, _, what = place.partition("\t")
            asked_for = self._needs_history and secret.role != "solution"
            if secret.role == "product" and not self._is_own(top := repository.removesuffix("/.git")):
                asked_for |= _is_named(top, (self._instruction, self._scripts))
            yield Leak(secret, f"{what} in {repository}", True, sure and not asked_for)

    def _is_own(self, folder: str) -> bool:
        return posixpath.commonpath([folder or "/", self._workdir]) in (folder or "/", self._workdir)

    def _is_given(self, secret: Secret, path: str) -> bool:
        """Whether this copy is one of the task's starting files."""
        if any(path.startswith(f"{folder}/") for folder in HARNESS_DIRECTORIES):
            return False
        if path.startswith(f"{self._workdir.rstrip('/')}/"):
            return True
        if _is_named(path, (self._instruction, self._scripts, self._runners if secret.role == "tests" else "")):
            return True
        return secret.role == "product" and not self._is_the_solutions_own(secret)

    def _is_the_solutions_own(self, product: Secret) -> bool:
        """Whether the solution spells it out or the tests expect it. Any other, it may have copied from the image."""
        if any(blob.startswith(product.blob) for blob in self._expected):
            return True
        new = set(_WORD.findall("\n".join(product.added))) - set(_WORD.findall("\n".join(product.removed)))
        return bool(product.added or product.removed) and len(new - self._words) <= len(new) // 10


def _is_named(path: str, texts: tuple[str, ...]) -> bool:
    """Or a folder above it, other than one that every system has."""
    while path.strip("/") and not _ANYONES.fullmatch(path):
        if any(re.search(rf"(?<![\w.]){re.escape(path)}(?![\w-])", text) for text in texts):
            return True
        path = posixpath.dirname(path)
    return False


def _text_of(files: list[TaskFile]) -> str:
    return "\n".join(file.read()[:_LARGEST_TEXT].decode(errors="replace") for file in files)


# The half of a proof that does nothing looks around first, as the agent's user.

_SECONDS = 120


class ProofSearch:
    def __init__(self, nothing: TrialRequest, solution: StoredTrial | None) -> None:
        """`nothing` is the half that does nothing, and `solution` the trial of the other."""
        task = nothing.task
        patch = solution and read_artifact(solution.directory.path, "agent.patch", PATCH_LIMIT)
        self._search = Search(task, patch or b"")
        self._output = ""
        commands, first = self._search.commands(capabilities(nothing.backend)), task.steps[0]
        # The task's time limit is for its work, and may be too short for this.
        first = replace(first, agent=first.agent and replace(first.agent, timeout=0))
        task = replace(task, agent=replace(task.agent, timeout=0), steps=(first, *task.steps[1:]))

        class Searcher(NopAgent):
            has_searched = False

            def run(agent, context: AgentContext) -> AgentResponse:
                # A later step may rightly be given an earlier one's answer.
                if not agent.has_searched:
                    agent.has_searched = True
                    workdir = context.task.environment.workdir
                    self._output = context.sandbox.exec(commands, timeout=_SECONDS, cwd=workdir).output
                return AgentResponse()

        self.request = replace(nothing, task=task, agent=Searcher)

    def leaks(self) -> list[Leak]:
        """The sure ones, once `request` has run."""
        return [leak for leak in self._search.leaks(self._output) if leak.sure]

    def gap(self) -> str | None:
        return self._search.gap(self._output)

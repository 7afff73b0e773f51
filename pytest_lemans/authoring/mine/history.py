"""The changes of a repository that could become tasks, newest first."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime

from pytest_lemans.authoring.new import untraceable_message
from pytest_lemans.authoring.repository import Conventions, Repository

MOST_CODE_FILES = 10
_MOST_MESSAGES = 6
_CODE = re.compile(r"\.(py|rb|[cm]?[jt]sx?|go|rs)$")
_NOT_THE_PRODUCT = re.compile(r"(^|/)(docs?|examples?|benches|benchmarks?|scripts|\.github)/|^(setup|noxfile)\.py$")
# What is said of a branch's own earlier commits, and not of the project.
_HOUSEKEEPING = re.compile(
    r"\b(?:lint\w*|format\w*|typos?|ruff|black|flake8|mypy|clippy|rustfmt|gofmt|rubocop|pre-commit|review\w*|feedback"
    r"|coverage|changelog|whitespace|wip|fixup|squash|nits?|stubs?|suggestions?|comments?|readme|docs?|tests?)\b"
    r"|^(?:update|merge|revert)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Change:
    """A commit, or a merged branch as one. It is measured against its first parent."""

    sha: str
    parents: tuple[str, ...]
    day: date
    code: tuple[str, ...]
    tests: tuple[str, ...]
    """Those that it adds or changes."""
    within: str | None = None
    """The merge that brought it, where that is too large to be one task."""

    @property
    def obstacle(self) -> str | None:
        """What its file names alone show."""
        if not self.parents:
            return "has no parent"
        if not self.code:
            return "changes no code"
        if not self.tests:
            return "changes no test"
        return f"changes more than {MOST_CODE_FILES} files of code" if len(self.code) > MOST_CODE_FILES else None


def changes(repository: Repository, head: str, conventions: Conventions, since: date | None) -> Iterator[Change]:
    for change in _log(repository, conventions, "--first-parent", "--diff-merges=first-parent", head):
        if since and change.day < since:
            continue
        yield change
        if len(change.parents) > 1 and len(change.code) > MOST_CODE_FILES:
            inner = _log(repository, conventions, "--no-merges", f"{change.parents[0]}..{change.sha}")
            yield from (replace(each, within=change.sha) for each in inner if not since or each.day >= since)


def _log(repository: Repository, conventions: Conventions, *arguments: str) -> Iterator[Change]:
    listing = repository.read("log", "-z", "--name-status", "--no-renames", "--format=%x01%H %ct %P", *arguments, "--")
    for entry in os.fsdecode(b"\0" + listing).split("\0\x01")[1:]:
        head, _, rest = entry.partition("\0")
        sha, seconds, *parents = head.split()
        words = rest.lstrip("\n").split("\0")
        touched = list(zip(words[::2], words[1::2], strict=False))
        tests = [path for status, path in touched if status != "D" and conventions.is_test(path)]
        code = [path for _, path in touched if _CODE.search(path) and not conventions.is_test(path)]
        code = [path for path in code if not _NOT_THE_PRODUCT.search(path)]
        day = datetime.fromtimestamp(min(int(seconds), 2**35), UTC).date()
        yield Change(sha, tuple(parents), day, tuple(code), tuple(tests))


def message_of(repository: Repository, change: Change) -> str:
    """A merge's own says little, so it gets those of its branch."""
    messages = [untraceable_message(repository.commit(change.sha))]
    if len(change.parents) > 1:
        inner = repository.read("rev-list", "--no-merges", "--reverse", f"{change.parents[0]}..{change.sha}").split()
        said = [untraceable_message(repository.commit(sha.decode())) for sha in inner[:50]]
        telling = [text for text in said if not _HOUSEKEEPING.search(text.partition("\n")[0])]
        messages += (telling or said[:1])[:_MOST_MESSAGES]
    paragraphs = (paragraph.strip() for text in messages for paragraph in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))

"""The first draft of an instruction. Notes to the author are comments in the frontmatter, which no agent gets."""

import re
from collections.abc import Mapping

import yaml

from pytest_lemans.authoring.new.repository import Commit
from pytest_lemans.text import printable

_DROPPED_LINE = re.compile(
    r"(?:[\w-]+-(?:by|to|id|on|url)|cc|fixes|closes|resolves|refs?|link|see-also):\s|\(cherry picked from"
    r"|this reverts commit|merge (?:pull request|branch|remote-tracking branch|tag) ",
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

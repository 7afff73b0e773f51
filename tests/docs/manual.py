"""The manual as data: its pages, their links, and their fenced blocks sorted by kind."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_MARKDOWN = MarkdownIt("commonmark").enable("table")


@dataclass(frozen=True)
class Block:
    """```LANGUAGE [FILE], where FILE is the name under which a reader would save it."""

    place: str
    language: str
    file: str
    text: str

    @property
    def kind(self):
        """Which tests take it. None for a block that no test would."""
        if self.file in ("script.py", "frame.py"):
            return "script"
        if self.file and self.place.startswith("docs/guides/"):
            return "file of a guide"
        if self.language == "yaml" and re.search(r"(?m)^jobs:", self.text):
            return "workflow"
        if self.language == "python" and "def pytest_lemans_" in self.text:
            return "extension"
        by_language = {"text": "output", "sh": "shell", "yaml": "bench file", "toml": "task.toml"}
        by_file = {
            "instruction.md": "instruction",
            "verification_test.py": "grader",
            "verification_test.rb": "grader",
            "tests/test.sh": "grader",
            "checks.json": "checks",
            "mapping.json": "mapping",
            "test_my_backend.py": "conformance",
        }
        return by_language.get(self.language) or by_file.get(self.file)

    @property
    def lines(self):
        """A shell block's command lines."""
        lines = self.text.replace("\\\n", "").splitlines()
        return [line for line in lines if shlex.split(line, comments=True)]


class Page:
    def __init__(self, path):
        self.path = path
        self.name = path.relative_to(ROOT).as_posix()
        self.text = path.read_text()
        self.tokens = _MARKDOWN.parse(self.text)
        self.inline = [child for token in self.tokens for child in token.children or ()]

    @cached_property
    def blocks(self):
        found = []
        for token in self.tokens:
            if token.type in ("fence", "code_block"):
                language, _, file = token.info.partition(" ")
                found.append(Block(f"{self.name}:{token.map[0] + 1}", language, file, token.content))
        return found

    @cached_property
    def code_spans(self):
        return [token.content for token in self.inline if token.type == "code_inline"]

    @cached_property
    def links(self):
        """Those that stay in the repository, as (file, anchor)."""
        targets = [token.attrs.get("href") or token.attrs.get("src") for token in self.inline]
        parts = [target.partition("#") for target in targets if target and "://" not in target]
        return [((self.path.parent / file).resolve() if file else self.path, anchor) for file, _, anchor in parts]

    @cached_property
    def anchors(self):
        """As GitHub makes them."""
        titles = [self.tokens[at + 1].content for at, token in enumerate(self.tokens) if token.type == "heading_open"]
        return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


README = Page(ROOT / "README.md")


def _in_reading_order():
    """The README's table of chapters gives the order. A page that it lacks comes last."""
    chapters = README.text.partition("## Documentation")[2]
    listed = [ROOT / name for name in re.findall(r"\]\((docs/[^)#]+\.md)", chapters)]
    paths = [*listed, *sorted(ROOT.glob("docs/**/*.md")), ROOT / "example_bench/README.md"]
    return [README, *map(Page, dict.fromkeys(paths))]


PAGES = _in_reading_order()
SHARDS = Block("docs/shards.yml", "yaml", "", (ROOT / "docs/shards.yml").read_text())
BLOCKS = [SHARDS, *(block for page in PAGES for block in page.blocks)]


def blocks(kind):
    found = [block for block in BLOCKS if block.kind == kind]
    assert found, f"the manual has no block of the kind {kind!r}"
    return found


def commands_in(line):
    """The words of each simple command of a shell line, without variable assignments and redirections."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    commands = [[]]
    for word in lexer:
        if word == "#":
            break
        if word in ("&&", "||", "|", ";"):
            commands.append([])
        elif word in (">", ">>", "<"):
            next(lexer)
        elif commands[-1] or not re.match(r"\w+=", word):
            commands[-1].append(word)
    return [words for words in commands if words]

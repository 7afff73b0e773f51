"""Help texts and docstrings as Markdown that GitHub and MkDocs show alike."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

_CODE = re.compile(r"(`[^`]+`)")
_FLAG_OR_VARIABLE = re.compile(r"""(?<![\w-])--[a-z][\w-]*(?:="[^"]*")?|\$\{\w+\}|\$[A-Z_]+""")


class Undescribed(Exception):
    """Something that a user can write or read has no description."""


def required(description: str | None, name: str) -> str:
    if not description or not description.strip():
        raise Undescribed(f"{name} has no description; give it a help text or a docstring")
    return description


def code(text: str) -> str:
    """For a table, in which the two renderers disagree on how to escape a bar."""
    return f"<code>{html.escape(text).replace('|', '&#124;')}</code>" if "|" in text else f"`{text}`"


def listed(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def inline(text: str) -> str:
    """On one line. Outside backticks, nothing is markup."""
    parts = _CODE.split(" ".join(text.split()))
    parts[::2] = [_FLAG_OR_VARIABLE.sub(r"`\g<0>`", part) for part in parts[::2]]
    parts = _CODE.split("".join(parts))
    parts[::2] = [part.replace("*", r"\*").replace("<", "&lt;").replace("|", "&#124;") for part in parts[::2]]
    return "".join(parts)


def sentence(text: str) -> str:
    text = inline(text)
    return text[0].upper() + text[1:] + ("" if text.endswith(".") else ".")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "|" + "---|" * len(headings), *lines]) if lines else ""


def bullets(text: str) -> list[str]:
    return re.findall(r"(?m)^- (.*(?:\n  .*)*)", text)


def paragraphs(text: str | None) -> Iterator[str]:
    """One with indented lines, such as a command's examples, keeps its layout."""
    for part in filter(str.strip, (text or "").split("\n\n")):
        if part.startswith("- "):
            yield "\n".join(f"- {inline(item)}" for item in bullets(part))
        elif re.search(r"(?m)^  ", part):
            shown = textwrap.dedent(re.sub(r"\Aexamples?:\n", "", part))
            yield f"```text\n{shown.rstrip()}\n```"
        else:
            yield inline(part)

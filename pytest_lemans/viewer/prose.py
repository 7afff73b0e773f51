"""Markdown that a model wrote, as HTML that runs nothing and fetches nothing."""

import re
import time
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from pytest_lemans.text import printable

_MAX_MARKDOWN = 20_000
_CPU_SECONDS = 2.0
_MAX_GROWTH = 20
_WEB_ADDRESS = re.compile("https?://", re.IGNORECASE)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_WEB_ADDRESS.match(url))


class Prose:
    """Renders the messages of one chat. Markdown can be made slow to parse, so past a budget they stay plain text."""

    def __init__(self) -> None:
        self._seconds_left = _CPU_SECONDS
        # A reference could repeat one long address thousands of times.
        self._parser = _Parser("js-default", {"html": False, "breaks": True, "maxNesting": 20}).disable("reference")
        self._parser.add_render_rule("image", _image)
        self._parser.add_render_rule("link_open", _link)
        for cell in ("th_open", "td_open"):
            self._parser.add_render_rule(cell, _cell)

    def html(self, text: str) -> Markup:
        text = printable(text)
        if len(text) <= _MAX_MARKDOWN and self._seconds_left > 0:
            started = time.thread_time()
            html = self._parser.render(text)
            self._seconds_left -= time.thread_time() - started
            if len(html) <= _MAX_GROWTH * len(text):
                # An entity can spell a character that the first pass did not see.
                return Markup(printable(html))
        return Markup('<p class="chat-plain">{}</p>').format(text)


def _image(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    return str(escape(f"[image: {tokens[index].content or tokens[index].attrs['src']}]"))


def _link(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    address = str(tokens[index].attrs["href"])
    if not _WEB_ADDRESS.match(address):
        return "<a>"
    return str(Markup('<a href="{0}" title="{0}" rel="noreferrer nofollow">').format(address))


def _cell(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Without its alignment, which is an inline style that the page's policy refuses."""
    return f"<{tokens[index].tag}>"

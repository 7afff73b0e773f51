"""From values to pages that run nothing."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from pytest_lemans.text import printable

# How a trial's files are typed and named when they are published.

_IMAGES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
SIGNATURE_BYTES = 12
STATIC = Path(__file__).resolve().with_name("static")


def image_type(start: bytes) -> str | None:
    """The media type of a raster image that begins so."""
    return next((kind for kind, signature in _IMAGES.items() if signature.match(start)), None)


def published_name(name: str) -> str:
    """A browser or a static host takes a file's type from its ending, so only a raster image's may stay last.

    A name that ends in `.txt` gets another, or `a` and `a.txt` would be one file.
    """
    return name if name.lower().endswith(_IMAGE_SUFFIXES) else f"{name}.txt"


# Markdown that a model wrote, as HTML that runs nothing and fetches nothing.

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


# Turns a template into a page. Every value is escaped.


@dataclass(frozen=True)
class Site:
    """How a page is published. Links are relative, so that the served pages and the exported ones are the same."""

    live: bool = True
    """Whether a server is there to ask for updates."""
    scores_only: bool = False
    """Whether everything that could give a task away is left out."""


def trial_page(key: str) -> str:
    return f"trials/{quote(key, safe='')}.html"


def pair_page(left: str, right: str) -> str:
    """Two keys could be too long for one file's name."""
    return f"pairs/{quote(left, safe='')}/{quote(right, safe='')}.html"


def artifact_link(key: str, name: str) -> str:
    return f"api/runs/{quote(key, safe='')}/artifacts/{quote(published_name(name))}"


def render(template: str, site: Site, *, root: str = "", **values: Any) -> str:
    """`root` leads from the page's folder to the site's: empty, or `../` for each level."""
    return _environment().get_template(template).render(site=site, root=root, **values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_lemans.viewer"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(trial_page=trial_page, pair_page=pair_page, artifact_link=artifact_link)
    return environment

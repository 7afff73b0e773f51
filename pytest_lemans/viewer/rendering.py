"""Turns a template into a page. Every value is escaped."""

from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import quote

import jinja2

from pytest_lemans.text import printable
from pytest_lemans.viewer.files import published_name


@dataclass(frozen=True)
class Site:
    """How a page is published. Links are relative, so that the served pages and the exported ones are the same."""

    live: bool = True
    """Whether a server is there to ask for updates."""
    scores_only: bool = False
    """Whether everything that could give a task away is left out."""


def trial_page(key: str) -> str:
    return f"trials/{quote(key, safe='')}.html"


def artifact_link(key: str, name: str) -> str:
    return f"api/runs/{quote(key, safe='')}/artifacts/{quote(published_name(name))}"


def render(template: str, site: Site, *, root: str = "", **values: Any) -> str:
    """`root` leads from the page's folder to the site's: empty, or `../`."""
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
    environment.globals.update(trial_page=trial_page, artifact_link=artifact_link)
    return environment

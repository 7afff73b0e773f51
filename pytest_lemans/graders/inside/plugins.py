"""Tells the task's pytest plugins from the agent's and the harness's own."""

from __future__ import annotations

import json
import os
import re
import sys
from importlib.metadata import EntryPoint, PathDistribution
from pathlib import Path
from typing import Iterator
from urllib.parse import unquote

from .paths import within

_KNOWN = "LEMANS_PLUGINS"
"""The `name=module` of each plugin that was there before the agent came."""
_INSTALLED = ("site-packages", "dist-packages")


def plugin_options(files: list[str], arguments: list[str]) -> list[str]:
    """pytest's options that load the task's plugins, but for those that its `files` load or turn off themselves."""
    known = os.environ.pop(_KNOWN, "").split()
    said = " ".join([*arguments, *(_text(Path(file)) for file in files)])
    options = []
    for name, (entry, folder) in _first_of_each_name().items():
        module = re.escape(entry.value.partition(":")[0].strip())
        if re.search(rf"""no:{re.escape(name)}(?![\w.-])|(?:-p *|pytest_plugins[^=]*=[^\])=]*["']){module}\b""", said):
            continue
        if f"{name}={entry.value}".replace(" ", "") in known or _came_with_the_grading(folder):
            options += [] if _is_the_work(folder) else ["-p", name]
    return options


def _first_of_each_name() -> dict[str, tuple[EntryPoint, Path]]:
    """pytest loads that one. On `local`, a file names the folders that are borrowed from the harness."""
    borrowed = {line for folder in sys.path for line in _text(Path(folder, "harness.pth")).splitlines()}
    found: dict[str, tuple[EntryPoint, Path]] = {}
    for folder in _distributions(borrowed):
        if "pytest11" in _text(folder / "entry_points.txt"):
            try:
                entries = [entry for entry in PathDistribution(folder).entry_points if entry.group == "pytest11"]
            except Exception:  # The agent may have written anything.
                continue
            for entry in entries:
                found.setdefault(entry.name, (entry, folder))
    return found


def _distributions(passed_over: set[str]) -> Iterator[Path]:
    for folder in sys.path:
        if folder not in passed_over and os.path.isdir(folder) and os.access(folder, os.R_OK):
            names = sorted(name for name in os.listdir(folder) if name.lower().endswith((".dist-info", ".egg-info")))
            yield from (Path(folder, name) for name in names)


def _came_with_the_grading(folder: Path) -> bool:
    """This file arrives after the agent has left, and before the verifier's commands, which may install a plugin."""
    return (folder / "entry_points.txt").stat().st_ctime_ns > os.stat(__file__).st_ctime_ns


def _is_the_work(folder: Path) -> bool:
    """Whether it is the project in the workdir, or was installed from there."""
    workdir = os.environ["WORKDIR"]
    if within(str(folder), workdir) and folder.parent.name not in _INSTALLED:
        return True
    try:
        origin = str(json.loads(_text(folder / "direct_url.json"))["url"])
    except (ValueError, LookupError, TypeError):
        return False
    return origin.startswith("file://") and within(unquote(origin[len("file://") :]), workdir)


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    except OSError:
        return ""

"""Writes docs/reference/ from the code. Run it as `.venv/bin/python -m bin.reference`."""

from pathlib import Path

from bin.reference import agents, api, commands, keys

FOLDER = Path(__file__).parents[2] / "docs/reference"

_PAGES = {
    "commands.md": ("Commands and options", "the parsers' help", commands.page),
    "settings.md": ("Settings", "the models in `pytest_lemans/bench/schema.py`", keys.settings_page),
    "task-toml.md": ("Keys of task.toml", "the models in `pytest_lemans/bench/harbor/schema.py`", keys.task_toml_page),
    "results.md": ("Fields of results", "the code that writes these files", keys.results_page),
    "agents.md": ("Built-in agents", "the agents' classes", agents.page),
    "api.md": ("Python API", "docstrings", api.page),
}


def pages() -> dict[Path, str]:
    """Raises `Undescribed` for a flag, key or field that has no description."""
    return {
        FOLDER / name: "\n\n".join(filter(None, [f"# {title}", f"*This page is generated from {source}.*", *parts()]))
        + "\n"
        for name, (title, source, parts) in _PAGES.items()
    }

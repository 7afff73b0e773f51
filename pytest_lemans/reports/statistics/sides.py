"""Finds the one entrant that a side of a comparison names."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.selection import Filters
from pytest_lemans.reports.statistics.trials import Trial, by_entrant, is_reference, read_trials
from pytest_lemans.reports.tally import Entrant
from pytest_lemans.results.model import short_model
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import one_line


@dataclass(frozen=True)
class Side:
    name: str
    trials: list[Trial]
    unreadable: list[Unreadable]
    directories: list[Path]


def find_side(name: str, runs: Sequence[Path], filters: Filters, *, all_versions: bool = False) -> Side:
    """`name` is `DIR`, `WHO` or `DIR:WHO`. WHO is a model, a variant or an agent, or several joined by `+`.

    With `all_versions`, `WHO~1` is the version before the newest.
    """
    directory, who = _split(name)
    if directory is None and not all(map(os.path.isdir, runs)):
        missing = next(path for path in runs if not os.path.isdir(path))
        raise ConfigError(f"{name} is not a folder, nor is there a {missing} to find it in; give --runs-dir")
    directories = [Path(directory)] if directory else list(runs)
    trials, unreadable = read_trials(directories, filters, all_versions=all_versions)
    entrants = by_entrant(trials)
    if who:
        found = _named(who, entrants)
    else:
        found = [entrant for entrant in entrants if not is_reference(entrant) and not entrant.older]
        found = found or list(entrants)
    if len(found) > 1 or (who and not found):
        where = directory or ", ".join(map(str, runs))
        problem = "is ambiguous" if found else f"is no folder, and no model, variant or agent in {where}"
        prefix = f"{directory}:" if directory else ""
        choices = [f"\n  {shlex.quote(one_line(prefix + _name(each, entrants), 1000))}" for each in found or entrants]
        advice = f"name one of:{''.join(choices)}" if choices else "no trial there matches the filters"
        raise ConfigError(f"{name} {problem}; {advice}")
    return Side(name, entrants[found[0]] if found else [], unreadable, directories)


def _split(name: str) -> tuple[str | None, str]:
    if not name:
        raise ConfigError("a side is empty; name a runs directory, a model or a variant")
    if os.path.isdir(name):
        return name, ""
    # A model id may hold a colon too.
    for position, character in enumerate(name):
        if character == ":" and os.path.isdir(name[:position]):
            return name[:position], name[position + 1 :]
    return None, name


def _spellings(entrant: Entrant) -> list[str]:
    """The shortest first. The last has all three parts, empty ones too, and so fits no other entrant."""
    agent, model, variant, older = entrant
    if older:
        return [f"{name}~{older}" for name in _spellings(entrant._replace(older=0))]
    models = [short_model(model), model] if model else []
    parts: list[list[str | None]] = [[name] for name in (*models, variant, agent)]
    parts += [[name, variant] for name in (*models, agent)]
    parts += [[agent, name, *rest] for rest in ([], [variant]) for name in models]
    return [*("+".join(filter(None, names)) for names in parts if all(names)), f"{agent}+{model or ''}+{variant or ''}"]


def _named(who: str, entrants: Collection[Entrant]) -> list[Entrant]:
    found = [entrant for entrant in entrants if who in _spellings(entrant)]
    # The gem stores a model with the oracle's results too.
    return [entrant for entrant in found if not is_reference(entrant)] or found


def _name(entrant: Entrant, entrants: Collection[Entrant]) -> str:
    spellings = _spellings(entrant)
    return next((name for name in spellings if _named(name, entrants) == [entrant]), spellings[-1])

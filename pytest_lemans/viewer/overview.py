"""The first page: the leaderboard, score against cost, and a grid of tasks and entrants."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_lemans.reports.figures import MISSING
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.statistics.leaderboard import leaderboard
from pytest_lemans.reports.statistics.pages import leaderboard_page
from pytest_lemans.reports.statistics.trials import Attempts, by_entrant
from pytest_lemans.reports.tally import Entrant, grouped
from pytest_lemans.viewer.catalogue import Listing
from pytest_lemans.viewer.plot import score_against_cost
from pytest_lemans.viewer.rendering import Site, render, trial_page
from pytest_lemans.viewer.trial_list import list_link


@dataclass(frozen=True)
class Cell:
    link: str
    score: str
    tone: str
    note: str
    """The trials that are not in the score."""


def overview_page(listing: Listing, site: Site) -> str:
    board = leaderboard(listing.trials)
    board.warnings.extend(listing.untried)
    header, *lines = leaderboard_page(board).tables[0]
    entrants = [Entrant(each.agent, each.model, each.variant, each.older) for each in board.standings]
    return render(
        "overview.html",
        site,
        page="overview",
        board=board,
        header=header,
        lines=lines,
        links=[_trials_of(entrant) for entrant in entrants],
        plot=score_against_cost(board.standings),
        grid=_grid(listing, entrants),
        list_link=list_link,
        unreadable=listing.unreadable,
    )


def _trials_of(entrant: Entrant, **more: str) -> str:
    return list_link(**more, agent=entrant.agent, model=entrant.model, variant=entrant.variant)


def _grid(listing: Listing, entrants: Sequence[Entrant]) -> dict[str, list[Cell | None]]:
    """Cells count attempts as the leaderboard does: a trial and its restarts are one."""
    keys: dict[tuple[Entrant, str], list[str]] = {}
    for entry in listing.entries:
        keys.setdefault((Entrant.of(entry.row), entry.row.task), []).append(entry.key)
    grid: dict[str, list[Cell | None]] = {task: [None] * len(entrants) for task in sorted({task for _, task in keys})}
    trials = by_entrant(listing.trials)
    for column, entrant in enumerate(entrants):
        for task, rows in grouped(Attempts.of(trials[entrant]).rows, lambda row: row.task).items():
            first, *others = keys[entrant, task]
            link = _trials_of(entrant, task=task) if others else trial_page(first)
            grid[task][column] = _cell(link, rows)
    return grid


def _cell(link: str, rows: Sequence[Row]) -> Cell:
    grades = [row.grade for row in rows]
    solved, unsolved = grades.count("solved"), grades.count("unsolved")
    note = ", ".join(f"{grades.count(name)} {name}" for name in ("invalid", "pending") if name in grades)
    if not solved and not unsolved:
        return Cell(link, MISSING, "unscored", note)
    return Cell(link, f"{solved}/{solved + unsolved}", "bad" if not solved else "warn" if unsolved else "good", note)

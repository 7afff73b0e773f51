"""Lays the board out for a terminal of any size."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice

from rich.cells import cell_len, set_cell_size

from pytest_lemans.reports.layout import duration, fixed
from pytest_lemans.results.model import short_model
from pytest_lemans.session.board import Mark, Try, Watch
from pytest_lemans.session.plan import Cell
from pytest_lemans.text import counted, one_line

_GLYPHS = {Mark.SOLVED: "✔", Mark.UNSOLVED: "✘", Mark.INVALID: "!", Mark.SKIPPED: "-", Mark.QUEUED: "·"}
_ASCII_GLYPHS = _GLYPHS | {Mark.SOLVED: "+", Mark.UNSOLVED: "x", Mark.QUEUED: "."}
_COLOURS = {Mark.SOLVED: 32, Mark.UNSOLVED: 31, Mark.INVALID: 33, Mark.SKIPPED: 2, Mark.RUNNING: 36, Mark.QUEUED: 2}
_GAP = "  "
_SHORTEST_NAME = 12
_SHORTEST_LABEL = 5

_Entrant = tuple[str | None, str | None, str]


class Picture:
    def __init__(self, cells: Sequence[Cell], watch: Watch, *, colour: bool, unicode: bool) -> None:
        self._watch = watch
        self._colour = colour
        self._glyphs = dict(_GLYPHS if unicode else _ASCII_GLYPHS)
        self._spinner, self._dot, self._ellipsis = ("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏", " · ", "…") if unicode else ("|/-\\", ", ", "~")
        self._total = len(cells)
        self._labels = _labels(cells)
        self._rows: dict[str, dict[_Entrant, list[Cell]]] = {}
        for cell in sorted(cells, key=lambda cell: (cell.task.name, cell.attempt)):
            self._rows.setdefault(cell.task.name, {}).setdefault(_entrant(cell), []).append(cell)
        self._attempts = max(len(group) for row in self._rows.values() for group in row.values())
        self._name_width = max(cell_len(one_line(name)) for name in self._rows)
        self._recent: dict[str, None] = {}

    def lines(self, width: int, height: int) -> list[str]:
        if width < 1 or height < 1:
            return []
        self._glyphs[Mark.RUNNING] = self._spinner[int(time.monotonic() * 10) % len(self._spinner)]
        running = self._watch.running
        for found in running:
            self._recent.pop(found.cell.task.name, None)
            self._recent[found.cell.task.name] = None
        footer = self._footer(len(running), width)[:height]
        room = height - len(footer)
        # The trials in flight get what the grid leaves, and at least half.
        flight = self._in_flight(running, width, max(room - len(self._rows) - 2, (room + 1) // 2))
        room -= len(flight)
        grid = self._grid(width, room - 1) if room >= 4 else []
        return [*grid, *([""] if grid else []), *flight, *footer]

    def _footer(self, in_flight: int, width: int) -> list[str]:
        parts = [f"{len(self._watch.ended)}/{self._total} done", f"{in_flight} in flight", _money(*self._watch.spend())]
        lines = [parts[0]]
        for part in parts[1:]:
            if len(joined := lines[-1] + self._dot + part) <= width:
                lines[-1] = joined
            else:
                lines.append(part)
        return [self._fit(line, width).rstrip() for line in lines]

    def _in_flight(self, running: Sequence[Try], width: int, height: int) -> list[str]:
        shown = running if len(running) <= height else running[: max(0, height - 1)]
        if not shown:
            return []
        columns = {
            "name": [one_line(found.cell.task.name) for found in shown],
            "entrant": [self._labels[_entrant(found.cell)] for found in shown],
            "attempt": [f"#{found.cell.attempt}" for found in shown],
            "phase": [one_line(found.phase).removeprefix("environment_") for found in shown],
            "turns": [counted(found.turns, "turn") for found in shown],
            "spend": [_money(found.dollars, found.unpriced) for found in shown],
            "time": [duration(time.monotonic() - found.began) for found in shown],
        }
        if len(self._labels) == 1:
            del columns["entrant"]
        if self._attempts == 1:
            del columns["attempt"]
        widths = {name: max(map(cell_len, texts)) for name, texts in columns.items()}

        def excess() -> int:
            return sum(widths.values()) + len(_GAP) * len(widths) - width

        # What gives way, in order, and how far.
        for name, least in (
            *(("name", 24), ("entrant", 16), ("time", 0), ("name", _SHORTEST_NAME), ("attempt", 0), ("entrant", 8)),
            *(("entrant", 0), ("name", 6), ("turns", 0), ("phase", 0), ("spend", 0), ("name", 1)),
        ):
            if name in widths and excess() > 0:
                if least:
                    widths[name] = max(min(least, widths[name]), widths[name] - excess())
                else:
                    del widths[name]
        if excess() > 0:
            return []
        lines = []
        for row in range(len(shown)):
            texts = (
                columns[name][row].rjust(size) if name in ("spend", "time") else self._fit(columns[name][row], size)
                for name, size in widths.items()
            )
            # The latest action gets what room is left.
            room = -excess() - len(_GAP)
            action = self._fit(shown[row].action(), room) if room >= _SHORTEST_NAME else ""
            lines.append(f"{self._glyph(Mark.RUNNING)} {_GAP.join([*texts, action])}".rstrip())
        return lines + self._more(len(running) - len(shown), "more in flight", width)

    def _grid(self, width: int, height: int) -> list[str]:
        count = len(self._rows) if len(self._rows) < height else height - 2
        names = sorted(islice(dict.fromkeys(chain(islice(reversed(self._recent), count), self._rows)), count))
        beside_name = width - min(self._name_width, _SHORTEST_NAME)
        widest = beside_name // len(self._labels) - len(_GAP)
        if widest >= max(self._attempts, _SHORTEST_LABEL if len(self._labels) > 1 else 1):
            comfortable = (width - min(self._name_width, 30)) // len(self._labels) - len(_GAP)
            limit = min(widest, max(comfortable, 12))
            sizes = [max(self._attempts, min(limit, cell_len(label))) for label in self._labels.values()]
            heads = [self._fit(label, size) for label, size in zip(self._labels.values(), sizes, strict=True)]
            used = sum(sizes) + len(_GAP) * len(sizes)
            bodies = [
                _GAP.join(
                    self._attempt_glyphs(self._rows[name].get(entrant, []), size)
                    for entrant, size in zip(self._labels, sizes, strict=True)
                )
                for name in names
            ]
        else:
            tallies = [self._tally(name) for name in names]
            heads = ["trials"]
            used = len(_GAP) + max(len(heads[0]), *(size for _, size in tallies))
            bodies = [text for text, _ in tallies]
        name_width = min(max(self._name_width, len("task")), width - used)
        if name_width < 1:
            return []
        rows = zip(["task", *names], [_GAP.join(heads), *bodies], strict=True)
        lines = [f"{self._fit(one_line(name), name_width)}{_GAP}{body}".rstrip() for name, body in rows]
        return [self._paint(lines[0], 2), *lines[1:], *self._more(len(self._rows) - count, "more tasks", width)]

    def _attempt_glyphs(self, cells: Sequence[Cell], size: int) -> str:
        return "".join(self._glyph(self._watch.mark(cell)) for cell in cells) + " " * (size - len(cells))

    def _tally(self, name: str) -> tuple[str, int]:
        """Counts, and their width, for a task whose glyphs do not fit."""
        counts = Counter(self._watch.mark(cell) for group in self._rows[name].values() for cell in group)
        marks = [mark for mark in Mark if counts[mark]]
        size = sum(len(str(counts[mark])) + 2 for mark in marks) - 1
        return " ".join(f"{counts[mark]}{self._glyph(mark)}" for mark in marks), size

    def _more(self, count: int, what: str, width: int) -> list[str]:
        return [self._paint(self._fit(f"and {count} {what}", width).rstrip(), 2)] if count else []

    def _glyph(self, mark: Mark) -> str:
        return self._paint(self._glyphs[mark], _COLOURS[mark])

    def _paint(self, text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour else text

    def _fit(self, text: str, size: int) -> str:
        """Exactly `size` columns. The middle is cut, since related names mostly differ at an end."""
        if cell_len(text) > size:
            end = set_cell_size(text[::-1], (size - 1) // 2)[::-1].lstrip()
            text = set_cell_size(text, size - 1 - cell_len(end)).rstrip() + self._ellipsis + end
        return set_cell_size(text, size)


def _entrant(cell: Cell) -> _Entrant:
    return cell.model, cell.task.variant, cell.task.agent.name


def _labels(cells: Sequence[Cell]) -> dict[_Entrant, str]:
    entrants = dict.fromkeys(_entrant(cell) for cell in sorted(cells, key=lambda cell: cell.number))
    uses = Counter(short_model(model) for model in {model for model, _, _ in entrants})

    def label(model: str | None, variant: str | None, agent: str) -> str:
        name = agent if model is None else short_model(model) if uses[short_model(model)] == 1 else model
        return one_line("+".join(filter(None, [name, variant])))

    return {entrant: label(*entrant) for entrant in entrants}


def _money(dollars: float, unpriced: bool) -> str:
    return f"${fixed(dollars, 4)}{'+?' if unpriced else ''}"

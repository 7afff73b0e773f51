"""An interval for B minus A that may be looked at after every pair, and what follows from it.

A gambler bets a fixed share of their wealth, pair after pair, that the true difference is above some value. If it is
not, their wealth ever grows forty-fold with a chance of at most 1 in 40 (Ville's inequality). The interval holds the
values against which neither that bet nor its mirror has won. The wealth is split among several sizes of bet.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from pytest_lemans.reports.statistics.estimates import ALPHA

Verdict = Literal["better", "worse", "no_different", "undecided"]

_SHARES = {0.12: 0.1, 0.28: 0.3, 0.5: 0.5, 0.85: 0.1}
"""Each size of bet, with its part of the wealth. Half is best for a gap of about 20 points."""
_TO_WIN = math.log(2 / ALPHA)
_MOST_PAIRS = 1_000_000
_RESAMPLES = 1000


class Score(NamedTuple):
    """Pairs that only B solved, that both or neither did, and that only A did. A forecast has fractions."""

    wins: float = 0
    ties: float = 0
    losses: float = 0

    @property
    def change(self) -> float:
        return (self.wins - self.losses) / sum(self)

    def after(self, difference: int) -> "Score":
        return Score(self.wins + (difference > 0), self.ties + (difference == 0), self.losses + (difference < 0))

    def verdict(self, margin: float) -> Verdict:
        if self._is_above(0):
            return "better"
        if self._mirror()._is_above(0):
            return "worse"
        return "no_different" if self._is_above(-margin) and self._mirror()._is_above(-margin) else "undecided"

    def interval(self) -> tuple[float, float]:
        return self._lowest(), -self._mirror()._lowest()

    def pairs_to_decide(self, margin: float) -> int | None:
        """Were all pairs to go as these did."""
        for pairs in _growing():
            if Score(*(count * pairs / sum(self) for count in self)).verdict(margin) != "undecided":
                return pairs
        return None

    def _mirror(self) -> "Score":
        return Score(self.losses, self.ties, self.wins)

    def _is_above(self, value: float) -> bool:
        # A pair that only A solved costs exactly the share that was bet.
        win, tie = (1 - value) / (1 + value), -value / (1 + value)
        logs = [
            math.log(part)
            + self.wins * math.log1p(share * win)
            + self.ties * math.log1p(share * tie)
            + self.losses * math.log1p(-share)
            for share, part in _SHARES.items()
        ]
        most = max(logs)
        return most + math.log(sum(math.exp(each - most) for each in logs)) >= _TO_WIN

    def _lowest(self) -> float:
        low, high = -1.0, 1.0
        for _ in range(20):
            middle = (low + high) / 2
            low, high = (middle, high) if self._is_above(middle) else (low, middle)
        return low


def _growing() -> Iterator[int]:
    pairs = 1
    while pairs <= _MOST_PAIRS:
        yield pairs
        pairs += 1 + pairs // 50


def expected(change: float, disagreement: float, pairs: float = 1) -> Score:
    """`disagreement` is the share of pairs that one side alone solves, which is at least the change."""
    split = max(disagreement, change)
    return Score(pairs * (split + change) / 2, pairs * (1 - split), pairs * (split - change) / 2)


def smallest_change(disagreement: float, pairs: int) -> float | None:
    """That so many pairs are as likely as not to show."""
    changes = (points / 100 for points in range(1, 101))
    return next((change for change in changes if expected(change, disagreement, pairs).interval()[0] > 0), None)


class Ratio(NamedTuple):
    """What a solved task took on each side, and B's over A's."""

    a: float
    b: float
    ratio: float
    low: float | None
    high: float | None


def per_solved(
    solved: Sequence[tuple[bool, bool]], amounts: Mapping[str, Sequence[tuple[float, float]]]
) -> dict[str, Ratio]:
    """Each list has A's and B's value in each pair. The intervals are those of one seeded bootstrap.

    An amount has no ratio if a side solves nothing, or A spends none of it.
    """

    def figures(sample: Sequence[tuple[float, ...]]) -> dict[str, tuple[float, float]]:
        solved_a, solved_b, *spent = map(sum, zip(*sample, strict=True))
        totals = zip(amounts, spent[::2], spent[1::2], strict=True)
        return {name: (a / solved_a, b / solved_b) for name, a, b in totals if solved_a and solved_b and a}

    pairs = [tuple(chain(*parts)) for parts in zip(solved, *amounts.values(), strict=True)]
    if not pairs or not (whole := figures(pairs)):
        return {}
    draw = random.Random(0)
    samples = [figures(draw.choices(pairs, k=len(pairs))) for _ in range(_RESAMPLES)]
    tail, found = int(_RESAMPLES * ALPHA / 2), {}
    for name, (a, b) in whole.items():
        ratios = sorted(each[name][1] / each[name][0] for each in samples if name in each)
        # A resample in which a side solves nothing may lie at either end.
        outside = tail - (_RESAMPLES - len(ratios))
        low, high = (ratios[outside], ratios[-1 - outside]) if outside >= 0 and len(pairs) >= 10 else (None, None)
        found[name] = Ratio(a, b, b / a, low, high)
    return found

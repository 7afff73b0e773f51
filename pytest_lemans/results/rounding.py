"""Rounding as people do it on paper."""

from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal

_HALF_UP = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)


def half_up(value: float, decimals: int = 0) -> float:
    """Halves go away from zero: 0.125 gives 0.13 and 2.675 gives 2.68, where `round` gives 0.12 and 2.67."""
    return float(_HALF_UP.quantize(Decimal(repr(value)), Decimal(1).scaleb(-decimals)))

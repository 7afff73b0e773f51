"""How numbers are shown. Halves always round up."""

from functools import lru_cache

from pytest_lemans.results.rounding import half_up
from pytest_lemans.text import counted

MISSING = "-"


def _rounded(value: float, decimals: int) -> float:
    """Decimal arithmetic is slow, and only matters near a half."""
    scale: int = 10**decimals
    scaled = value * scale
    return round(scaled) / scale if 0 <= scaled < 1e9 and abs(scaled % 1 - 0.5) > 1e-4 else half_up(value, decimals)


@lru_cache(maxsize=256)
def number(value: float | None, decimals: int = 4) -> str:
    return MISSING if value is None else f"{_rounded(value, decimals):g}"


def fixed(value: float, decimals: int) -> str:
    return f"{_rounded(value, decimals):.{decimals}f}"


def dollars(value: float | None) -> str:
    return MISSING if value is None else f"${number(value)}"


def spent(known: str, unknown_calls: int) -> str:
    """`known` is an amount, with its sign."""
    return f"at least {known}, and {counted(unknown_calls, 'call')} of unknown cost" if unknown_calls else known


def cost_cell(known: float | None, unknown_calls: int) -> str:
    """The same for a table."""
    return dollars(known) if not unknown_calls else f"{dollars(known)}+?" if known else "?"


def percent(part: int, whole: int) -> str:
    # In integers: 29 / 200 * 100 is just under 14.5 as a float.
    return f"{(200 * part + whole) // (2 * whole)}%"


def token_count(value: float | None) -> str:
    if value is None:
        return MISSING
    if value < 999.5:
        return fixed(value, 0)
    size, unit = (1e3, "K") if value < 999_950 else (1e6, "M") if value < 999_950_000 else (1e9, "B")
    return fixed(value / size, 1) + unit


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    whole = int(seconds + 0.5)
    return f"{whole // 60}m {whole % 60}s" if whole >= 60 else f"{whole}s"

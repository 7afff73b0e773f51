"""An agent's conversation as a part of a trial's page."""

import hashlib
from collections.abc import Sequence

from markupsafe import Markup

from pytest_lemans.viewer.conversation import read_conversation
from pytest_lemans.viewer.prose import Prose
from pytest_lemans.viewer.rendering import Site, render


def chat_html(trajectory: bytes | None, journal: bytes | None, *, star_prefix: str, site: Site) -> Markup:
    """The journal stands in for a missing or damaged trajectory. `star_prefix` tells this chat from every other."""
    if site.scores_only:
        return Markup()
    conversation = read_conversation(trajectory, journal)
    replies = [turn for turn in conversation.turns if turn.role == "agent"]
    charts = (
        _chart("Input tokens", "{:,.0f}", [turn.input_tokens for turn in replies]),
        _chart("Output tokens", "{:,.0f}", [turn.output_tokens for turn in replies]),
        _chart("Cost", "${:,.4f}", [turn.cost_usd for turn in replies]),
    )
    html = render(
        "chat.html",
        site,
        conversation=conversation,
        charts=[chart for chart in charts if chart],
        prose=Prose().html,
        star_prefix=star_prefix,
        anchor=_anchor(star_prefix),
    )
    return Markup(html)


def chat_name(key: str, step: int | None) -> str:
    """The `star_prefix` of a trial's step."""
    return f"{key}/{step or 1}"


def message_anchor(key: str, step: int | None, message: int) -> str:
    return f"{_anchor(chat_name(key, step))}-{message}"


def _anchor(star_prefix: str) -> str:
    return "chat-" + hashlib.sha256(ascii(star_prefix).encode()).hexdigest()[:8]


def _chart(title: str, form: str, amounts: Sequence[float | None]) -> dict[str, object] | None:
    """One bar a turn, each 1 wide and at most 100 high."""
    peak = max((amount or 0 for amount in amounts), default=0)
    if len(amounts) < 2 or not peak:
        return None
    bars = (f"M{at}.05 100v-{amount / peak * 100:.1f}h.9V100z" for at, amount in enumerate(amounts) if amount)
    return {"title": title, "peak": form.format(peak), "turns": len(amounts), "path": "".join(bars)}

"""Removes sandboxes that their own trial did not."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from pytest_lemans.errors import LemansError
from pytest_lemans.sandboxes.labels import RUN
from pytest_lemans.sandboxes.protocol import Backend, Leftover


@dataclass
class Swept:
    removed: list[Leftover] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def sweep(backend: Backend, chosen: Callable[[Mapping[str, str]], bool]) -> Swept:
    """Remove the leftovers whose labels are `chosen`. Raises `LemansError` only if they cannot be listed."""
    swept = Swept()

    def remove(leftover: Leftover) -> None:
        try:
            leftover.remove()
        except LemansError as error:
            swept.failures.append(f"{leftover.name} could not be removed: {error}")
        else:
            swept.removed.append(leftover)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(remove, [leftover for leftover in backend.leftovers() if chosen(leftover.labels)]))
    return swept


def remove_strays(backend: Backend, run_id: str) -> None:
    """As far as it can. A signal can come between a sandbox's start and the moment that somebody holds it."""
    with suppress(LemansError):
        sweep(backend, lambda labels: labels.get(RUN) == run_id)

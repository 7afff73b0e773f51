"""The Sandbox protocol and the built-in backends."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.protocol import Backend


class LazyClasses(Mapping[str, Any]):
    """A run uses one or two of them, and need not wait for the others to load."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self._places = places

    def __getitem__(self, name: str) -> Any:
        return resolve_name(f"pytest_lemans.{self._places[name]}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def builtin_backends() -> Mapping[str, type["Backend"]]:
    return LazyClasses(
        {
            "daytona": "sandboxes.daytona.backend:DaytonaBackend",
            "docker": "sandboxes.docker.backend:DockerBackend",
            "local": "sandboxes.local.backend:LocalBackend",
        }
    )

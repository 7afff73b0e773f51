"""Lends the user's sandbox to a grading, which may then be called off but can never destroy it."""

import threading
from typing import Any, cast

from pytest_lemans.sandboxes.protocol import Backend, Leftover, Sandbox, SandboxSpec


class CalledOff(Exception):
    """No `LemansError`, so that nothing takes it for a broken grading."""


class Loan:
    """Also the backend of that grading, so that it knows the sandboxes that the grading starts."""

    def __init__(self, backend: Backend, called_off: threading.Event) -> None:
        self._backend = backend
        self._called_off = called_off
        self.started: list[Sandbox] = []

    def of(self, sandbox: Sandbox) -> Sandbox:
        return cast(Sandbox, _Guarded(sandbox, self._called_off, stoppable=False))

    def check(self, spec: SandboxSpec) -> None:
        self._backend.check(spec)

    def start(self, spec: SandboxSpec) -> Sandbox:
        if self._called_off.is_set():
            raise CalledOff
        self.started.append(self._backend.start(spec))
        return cast(Sandbox, _Guarded(self.started[-1], self._called_off, stoppable=True))

    def leftovers(self) -> list[Leftover]:
        return self._backend.leftovers()


class _Guarded:
    def __init__(self, sandbox: Sandbox, called_off: threading.Event, *, stoppable: bool) -> None:
        self._sandbox = sandbox
        self._called_off = called_off
        self._stoppable = stoppable

    def stop(self) -> None:
        if self._stoppable:
            self._sandbox.stop()

    def __getattr__(self, name: str) -> Any:
        if self._called_off.is_set():
            raise CalledOff
        return getattr(self._sandbox, name)

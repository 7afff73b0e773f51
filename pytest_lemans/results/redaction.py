"""Keeps the host's secrets out of stored files."""

import json
import os
import re
from collections.abc import Iterable
from typing import Self

FILTERED = "<filtered>"
_SECRET_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_JWT")
_SHORTEST_SECRET = 8
_secret_names: set[str] = set()


def treat_as_secret(names: Iterable[str]) -> None:
    """For the rest of this process, these variables of the host are filtered whatever they are called."""
    _secret_names.update(names)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, so that a secret which begins with another is removed whole.
        spellings = sorted({form for secret in secrets for form in _spellings(secret)}, key=len, reverse=True)
        self._in_text = re.compile("|".join(map(re.escape, spellings))) if spellings else None
        self._in_bytes = (
            re.compile(b"|".join(re.escape(os.fsencode(form)) for form in spellings)) if spellings else None
        )

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            value for name, value in os.environ.items() if name.endswith(_SECRET_SUFFIXES) or name in _secret_names
        )

    def text(self, text: str) -> str:
        return self._in_text.sub(FILTERED, text) if self._in_text else text

    def bytes(self, data: bytes) -> bytes:
        return self._in_bytes.sub(FILTERED.encode(), data) if self._in_bytes else data


def _spellings(secret: str) -> set[str]:
    """The value as it is, without the blanks it was pasted with, and as JSON writes it."""
    forms = {form for form in (secret, secret.strip()) if len(form) >= _SHORTEST_SECRET}
    # Twice, because a tool call's arguments are JSON inside a JSON string.
    for _ in range(2):
        forms |= {escaped for form in forms for escaped in _json_escapes(form)}
    return forms


def _json_escapes(text: str) -> set[str]:
    forms = {json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    return forms | {form.replace("/", "\\/") for form in forms}

"""Keeps the host's secrets out of stored files."""

import functools
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from pytest_lemans.results.files import CharsetError, as_utf8

FILTERED = "<filtered>"
_SECRET_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_JWT", "_TOKEN_BEDROCK", "VERTEXAI_CREDENTIALS", "AZURE_PASSWORD")
_ENV_FILES = (".env", ".env.local")
_CREDENTIAL = re.compile(
    r"api|auth|access|secret|priv|pass|admin|master|root|sign|crypt|licen[cs]e|session|bearer|refresh|client|app|jwt"
    r"|hmac|ssh|deploy|service|token|(?<![a-z])sk(?![a-z])",
    re.IGNORECASE,
)
_PLAIN_WORDS = re.compile(r"(?:[A-Z]?[a-z]{1,12}+(?![a-z])[_.-]?){1,3}")
_UNSPEAKABLE = re.compile(r"[^aeiouy_.-]{5}|(.)\1\1", re.IGNORECASE)
# What people give a server that wants no key, and what templates hold.
_STAND_INS = frozenset(
    re.findall(
        r"\w+",
        """placeholder dummy fake mock example sample test testing empty none null unused unset undefined default
        anything something whatever ignored irrelevant disabled required needed changeme change replace insert todo
        local localhost development production lm lmstudio studio ollama vllm llama cpp openai anthropic
        sk api apikey key token value string your my me a no not set used real here goes""",
    )
)
_SHORTEST_SECRET = 8
_secret_names: set[str] = set()
"""Names in `os.environ`, which is the process's own too: every run in it must filter them."""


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
        return cls(host_secrets())

    def text(self, text: str) -> str:
        return self._in_text.sub(FILTERED, text) if self._in_text else text

    def bytes(self, data: bytes) -> bytes:
        return self._in_bytes.sub(FILTERED.encode(), data) if self._in_bytes else data


def host_secrets() -> list[str]:
    """With those of the current folder's `.env` files, which Daytona's SDK reads."""
    tables = (os.environ, *map(read_env_file, _ENV_FILES))
    named = ((name, table.get(name, "")) for table in tables for name in table if _is_named_secret(name))
    return [value for name, value in named if _is_secret(name, value)]


def read_env_file(path: str) -> Mapping[str, str]:
    """In whatever encoding it was saved. Empty where there is no such file to read."""
    try:
        return _variables(Path(path).read_bytes()) if os.path.isfile(path) else {}
    except OSError:
        return {}


@functools.lru_cache(maxsize=8)
def _variables(content: bytes) -> Mapping[str, str]:
    from dotenv import dotenv_values

    try:
        text = as_utf8(content).decode(errors="ignore")
    except CharsetError:
        # UTF-16 that is damaged or has no mark still holds secrets.
        text = content.decode("utf-16-be" if content[0] in b"\0\xfe" else "utf-16-le", errors="ignore")
    # PowerShell's `>>` adds UTF-16 to a file of any encoding. Without its NULs, that is the same text.
    text = text.replace("\0", "").replace("\ufeff", "")
    return {name: value for name, value in dotenv_values(stream=io.StringIO(text, newline=None)).items() if value}


def _is_named_secret(name: str) -> bool:
    return name.endswith(_SECRET_SUFFIXES) or name in _secret_names


def _is_secret(name: str, value: str) -> bool:
    """A plain word is none. Filtering it would damage all work that uses the word, and show which word it is."""
    if _STAND_INS.issuperset(re.split(r"[\s_.-]+", value.strip().strip("<>").lower())):
        return False
    # A person may have chosen words for a password, so they pass only where nothing speaks of a credential.
    if name in _secret_names or _CREDENTIAL.search(f"{name} {value}") or "key" in value.lower():
        return True
    return not _PLAIN_WORDS.fullmatch(value) or _UNSPEAKABLE.search(value) is not None


@functools.lru_cache(maxsize=256)
def _spellings(secret: str) -> frozenset[str]:
    """The value as it is, without the blanks it was pasted with, and as JSON writes it."""
    forms = {form for form in (secret, secret.strip()) if len(form) >= _SHORTEST_SECRET}
    # Twice, because a tool call's arguments are JSON inside a JSON string.
    for _ in range(2):
        forms |= {escaped for form in forms for escaped in _json_escapes(form)}
    return frozenset(forms)


def _json_escapes(text: str) -> set[str]:
    forms = {json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    return forms | {form.replace("/", "\\/") for form in forms}

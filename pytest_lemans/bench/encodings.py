"""Undoes what editors and Windows do to text files."""

import re
from collections.abc import Callable

from pytest_lemans.bench.patches import as_patch, saved_with_crlf
from pytest_lemans.results.charsets import CharsetError, as_utf8, utf8_text, wide_charset

Warn = Callable[[str], None]
"""Takes a cause and its fix."""

PATCH = re.compile(r"environment\.patch|solution(?:\.\d+)?\.patch")
GRADER = re.compile(r"verification_test(?:\.\d+)?\.(?:py|rb)")

_SCRIPT = re.compile(r"(?:verify|solve)(?:\.\d+)?|.*\.(?:sh|bash)")
_DECLARES_CHARSET = re.compile(rb"(?:.*\n)?[ \t]*#.*coding *[:=] *(?!utf-?8)\w", re.IGNORECASE)
# Other alphabets come in whole words of high bytes, where Western text has a letter or a quote here and there.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{3}|[\x80-\xff]{4}|[\0\x81\x8d\x8f\x90\x9d]")
_PATCH_REMADE = "write it again with `git diff --binary --output=FILE`"


def as_text(content: bytes, warn: Warn) -> str:
    """Raises CharsetError. Nothing in a file proves its code page, so Windows-1252 comes with a warning."""
    plain = as_utf8(content)
    try:
        return utf8_text(plain)
    except CharsetError:
        partly_utf8 = not plain.decode(errors="ignore").isascii()
        if partly_utf8 or _NOT_WESTERN.search(plain):
            raise
    warn("the file is not UTF-8, and was read as Windows-1252; save it as UTF-8")
    return plain.decode("cp1252")


def for_sandbox(name: str, content: bytes, warn: Warn = lambda message: None) -> bytes:
    """A script, grader or patch as its program needs it. Any other file stays as it is. Raises CharsetError.

    Files in subfolders count as data, where a carriage return may be the point of the test.
    """
    if "/" in name:
        return content
    if PATCH.fullmatch(name):
        _warn_of_losses(content, warn)
        return as_patch(content)
    if GRADER.fullmatch(name):
        source = _with_lf(as_utf8(content))
        keeps_charset = _DECLARES_CHARSET.match(source) or b"\0" in source.partition(b"\n__END__\n")[2]
        return source if keeps_charset else as_text(source, warn).encode()
    if _SCRIPT.fullmatch(name) or _has_shebang(content):
        script = as_utf8(content)
        return content if b"\0" in script else _with_lf(script)
    return content


def _has_shebang(content: bytes) -> bool:
    start = content[:16].decode(wide_charset(content) or "utf-8", errors="replace")
    return start.lstrip("\ufeff").startswith("#!")


def _with_lf(script: bytes) -> bytes:
    """The first line tells how the file was saved. Where that is LF, a later carriage return is meant."""
    if b"\n" not in script:
        return script.replace(b"\r", b"\n")
    first_line = script.partition(b"\n")[0]
    if not first_line.endswith(b"\r"):
        return script
    # A file that was converted twice has two.
    return script.replace(b"\r\r\n" if first_line.endswith(b"\r\r") else b"\r\n", b"\n")


def _warn_of_losses(content: bytes, warn: Warn) -> None:
    patch = as_utf8(content)
    if wide_charset(content) and not patch.isascii():
        warn(f"the patch is UTF-16, and PowerShell's `>` may have garbled its non-ASCII text; {_PATCH_REMADE}")
    if saved_with_crlf(patch) and b"\n--- a/" in patch:
        warn(f"the patch was saved with CRLF, and is read with LF; if it edits files that have CRLF, {_PATCH_REMADE}")

"""Undoes what editors and Windows do to a patch, and leaves alone the line ends of the files inside it."""

import hashlib
import re

from pytest_lemans.results.charsets import as_utf8

_HEADER = re.compile(rb"^(?:diff|---) [^\n]*\n", re.MULTILINE)
_NEXT_FILE = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_NEW_FILE = re.compile(rb"^index 0+\.\.([0-9a-f]+)\n--- /dev/null\n.*\n@@ .*\n((?:\+.*\n)++)(\\?)", re.MULTILINE)


def as_patch(content: bytes) -> bytes:
    """The patch as git wrote it."""
    patch = as_utf8(content)
    if not patch.strip():
        return b""
    if b"\n" not in patch:
        patch = patch.replace(b"\r", b"\n")
    if not _HEADER.search(patch):
        return content
    if saved_with_crlf(patch):
        patch = _ended(patch.replace(b"\r\n", b"\n").removesuffix(b"\r"))
        return b"".join(map(_with_own_line_ends, _NEXT_FILE.split(patch)))
    return _ended(patch)


def saved_with_crlf(patch: bytes) -> bool:
    """Git ends its headers with LF, even in a patch of files that have CRLF."""
    header = _HEADER.search(patch)
    return header is not None and header.group().endswith(b"\r\n")


def _ended(patch: bytes) -> bytes:
    """Binary data ends with an empty line."""
    if not patch.endswith(b"\n"):
        patch += b"\n"
    ends_in_binary = patch.rfind(b"\nGIT binary patch\n") > patch.rfind(b"\ndiff --git ")
    return patch + b"\n" if ends_in_binary and not patch.endswith(b"\n\n") else patch


def _with_own_line_ends(section: bytes) -> bytes:
    """The `index` line of a new file holds its hash, which tells whether it had CRLF before the patch did."""
    new = _NEW_FILE.search(section)
    if not new:
        return section
    expected, added, lacks_final_newline = new.groups()
    restored = added.replace(b"\n", b"\r\n")
    if lacks_final_newline:
        restored = restored[:-2] + b"\n"
    content = restored[1 : -1 if lacks_final_newline else None].replace(b"\n+", b"\n")
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
    if not blob.hexdigest().startswith(expected.decode()):
        return section
    return section[: new.start(2)] + restored + section[new.end(2) :]

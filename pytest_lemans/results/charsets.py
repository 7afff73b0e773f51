"""Finds the character set of a text file that a person may have saved."""

import codecs

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_SAMPLE = 200


class CharsetError(ValueError):
    """The message gives the cause and the fix, but not the file."""


def wide_charset(content: bytes) -> str | None:
    """UTF-16 or UTF-32. Without a byte order mark, the text must start with ASCII and go on mostly so."""
    for mark, charset in _MARKS.items():
        if content.startswith(mark):
            return charset
    even, odd = content[0:_SAMPLE:2], content[1:_SAMPLE:2]
    for high, low, charset in ((odd, even, "UTF-16-LE"), (even, odd, "UTF-16-BE")):
        if high.startswith(b"\0") and 2 * high.count(0) > len(high) and 2 * low.count(0) < len(low):
            return charset
    return None


def as_utf8(content: bytes) -> bytes:
    """UTF-16 and UTF-32 become UTF-8, and byte order marks go. Other bytes stay, valid or not."""
    if charset := wide_charset(content):
        try:
            content = content.decode(charset).encode()
        except UnicodeDecodeError as error:
            raise CharsetError(f"it starts as {charset}, but is cut short or mixed; save the file as UTF-8") from error
    # A tool that does not know of the mark keeps it as text, and writes its own before it.
    return content.removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF8)


def utf8_text(content: bytes) -> str:
    """The text of what `as_utf8` returned."""
    if (position := content.find(0)) >= 0:
        cause = "holds a NUL byte, as UTF-16 from PowerShell's `>>` and binary files do"
    else:
        try:
            return content.decode()
        except UnicodeDecodeError as error:
            position, cause = error.start, "is not UTF-8 text, but perhaps Windows-1252 or another code page"
    line = len(content[: position + 1].splitlines())
    raise CharsetError(f"line {line} {cause}; save the file as UTF-8")

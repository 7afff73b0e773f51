"""Undoes what editors and Windows do to text files."""

import codecs

_SCRIPT_NAMES = ("verify", "solve")
_SCRIPT_SUFFIXES = (".sh", ".bash")


def as_script(name: str, content: bytes) -> bytes:
    """A script saved with a byte order mark or CRLF, as a shell needs it. Any other file stays as it is.

    Files in subfolders count as data, where a carriage return may be the point of the test.
    """
    plain = content.removeprefix(codecs.BOM_UTF8)
    is_script = name in _SCRIPT_NAMES or name.endswith(_SCRIPT_SUFFIXES) or plain.startswith(b"#!")
    if "/" in name or not is_script or b"\0" in plain:
        return content
    first_line = plain.partition(b"\n")[0]
    return plain.replace(b"\r\n", b"\n") if first_line.endswith(b"\r") else plain

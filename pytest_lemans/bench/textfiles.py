"""A task's files as people save them, and as a sandbox gets them."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_lemans.bench.problems import Problems
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.results.files import WIDE_MARKS, CharsetError, as_utf8, decoded, utf8_text

# Undoes what editors and Windows do to a patch, and leaves alone the line ends of the files inside it.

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
    if _saved_with_crlf(patch):
        patch = _ended(patch.replace(b"\r\n", b"\n").removesuffix(b"\r"))
        return b"".join(map(_with_own_line_ends, _NEXT_FILE.split(patch)))
    return _ended(patch)


def _saved_with_crlf(patch: bytes) -> bool:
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


# Undoes what editors and Windows do to text files.

Warn = Callable[[str], None]
"""Takes a cause and its fix."""

_PATCH = re.compile(r"environment\.patch|solution(?:\.\d+)?\.patch")
GRADER = re.compile(r"verification_test(?:\.\d+)?\.(?:py|rb)")

_SCRIPT = re.compile(r"(?:verify|solve)(?:\.\d+)?|.*\.(?:sh|bash)")
# After any byte order marks, in characters of any width.
_SHEBANG = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff|\0){0,9}#\0{0,3}!")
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
        if partly_utf8 or _NOT_WESTERN.search(plain) or (text := decoded(plain, "cp1252")) is None:
            raise
    warn("the file is not UTF-8, and was read as Windows-1252; save it as UTF-8")
    return text


def for_sandbox(name: str, content: bytes, warn: Warn = lambda message: None) -> bytes:
    """A script, grader or patch as its program needs it. Any other file stays as it is. Raises CharsetError.

    Files in subfolders count as data, where a carriage return may be the point of the test.
    """
    if "/" in name:
        return content
    if _PATCH.fullmatch(name):
        _warn_of_losses(content, warn)
        return as_patch(content)
    if GRADER.fullmatch(name):
        source = _with_lf(as_utf8(content))
        keeps_charset = _DECLARES_CHARSET.match(source) or b"\0" in source.partition(b"\n__END__\n")[2]
        return source if keeps_charset else as_text(source, warn).encode()
    if _SCRIPT.fullmatch(name) or _SHEBANG.match(content):
        script = as_utf8(content)
        return content if b"\0" in script else _with_lf(script)
    return content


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
    if content.startswith(WIDE_MARKS) and not patch.isascii():
        warn(f"the patch is UTF-16, and PowerShell's `>` may have garbled its non-ASCII text; {_PATCH_REMADE}")
    if _saved_with_crlf(patch) and b"\n--- a/" in patch:
        warn(f"the patch was saved with CRLF, and is read with LF; if it edits files that have CRLF, {_PATCH_REMADE}")


# A file of a task on its way into a sandbox.

_UPLOADED_FROM = re.compile(r"|(?:tests|solution)(?:\.\d+)?")


class FileChangedError(LemansError):
    """A file no longer holds what the digests describe."""


@dataclass(frozen=True)
class TaskFile:
    name: str
    """Its POSIX path below the sandbox folder that receives it."""
    source: Path
    sha256: str
    """Of the bytes on disk when the bench was loaded."""
    executable: bool = False
    verbatim: bool = False
    """Whether it keeps its encoding and line ends even if it is a script."""

    def read(self) -> bytes:
        """The bytes that the sandbox gets."""
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise FileChangedError(f"{self.source} can no longer be read: {error.strerror}") from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise FileChangedError(f"{self.source} changed during the run; start it again with --lemans-resume")
        try:
            return content if self.verbatim else for_sandbox(self.name, content)
        except CharsetError as error:
            raise ConfigError(f"{self.source}: {error}") from error


def is_grader_or_patch(name: str) -> bool:
    """`name` is a path in a task's folder, or in one that is uploaded."""
    folder, _, base = name.rpartition("/")
    return bool(_UPLOADED_FROM.fullmatch(folder) and (GRADER.fullmatch(base) or _PATCH.fullmatch(base)))


def report_saving_faults(source: Path, content: bytes, problems: Problems) -> None:
    """Tell before any trial of a file that cannot be read, or only by a guess."""
    try:
        for_sandbox(source.name, content, partial(problems.warn, source, ""))
    except CharsetError as error:
        problems.error(source, "", str(error))

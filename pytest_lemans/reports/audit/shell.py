"""Splits shell text into simple commands, in one pass. It runs nothing, and takes text that no shell would.

`shlex` will not do: it knows no here-documents or substitutions, and refuses an open quote.
"""

import re
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<space>(?:[ \t\r]|\\\n)++)
    |(?P<redirect>[0-9]?(?:<<<|<<-?|>>|>\||>&|<&|[<>](?!\())|&>>?)
    |(?P<end>&&|\|\||\|&?|[;&()\n])
    |(?P<nested>[$<>]\(|`)
    |'(?P<single>[^']*+)'?
    |(?P<double>")
    |\\(?P<escaped>.?)
    |(?P<plain>[^ \t\r\n;&|()<>'"\\`$]++|.)""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r'(?P<close>")|(?P<nested>\$\(|`)|\\(?P<escaped>["\\$`])|(?P<plain>[^"\\$`]++|.)', re.DOTALL)
_DEEPEST = 12


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    """Unquoted. A substitution stays as it was written, and its commands come before this one."""
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    stdin: str = ""
    """A here-document or a here-string."""
    piped_to: "Command | None" = field(default=None, repr=False, compare=False)
    text: str = ""


def commands_in(text: str) -> list[Command]:
    reader = _Reader(text)
    reader.read("", 0)
    return reader.commands


class _Reader:
    def __init__(self, text: str) -> None:
        self.commands: list[Command] = []
        self._text = text
        self._at = 0
        self._awaiting_documents: list[tuple[Command, str]] = []

    def read(self, closer: str, depth: int) -> None:
        command, start, redirect, groups = Command(), self._at, "", 0
        parts: list[str] = []
        while True:
            token = _TOKEN.match(self._text, self._at)
            kind, spelled = (token.lastgroup or "", token[0]) if token else ("end", "")
            begin, self._at = self._at, self._at + len(spelled)
            closes = not token or (spelled == closer and not groups)
            if token and not closes and kind not in ("space", "redirect", "end"):
                if not parts and spelled.startswith("#"):
                    self._at = self._line_end(begin)
                else:
                    parts.append(self._part(token, depth))
                continue
            if parts:
                self._place("".join(parts), redirect, command)
                parts, redirect = [], ""
            if kind == "redirect":
                redirect = spelled.lstrip("0123456789")
            elif closes or kind == "end":
                following = Command()
                if command.words or command.writes or command.reads:
                    command.text = self._text[start:begin].strip()
                    command.piped_to = following if spelled in ("|", "|&") else None
                    self.commands.append(command)
                if closes:
                    return
                groups = max(0, groups + (spelled == "(") - (spelled == ")"))
                if spelled == "\n":
                    self._read_documents()
                command, start, redirect = following, self._at, ""

    def _part(self, token: re.Match[str], depth: int) -> str:
        if token.lastgroup == "double":
            parts = []
            while inner := _QUOTED.match(self._text, self._at):
                self._at = inner.end()
                if inner.lastgroup == "close":
                    break
                parts.append(self._part(inner, depth))
            return "".join(parts)
        if token.lastgroup == "nested" and depth < _DEEPEST:
            self.read("`" if token[0] == "`" else ")", depth + 1)
            return self._text[token.start() : self._at]
        return token[token.lastgroup or 0]

    def _place(self, word: str, redirect: str, command: Command) -> None:
        if not redirect:
            command.words.append(word)
        elif redirect == "<<<":
            command.stdin = word
        elif redirect.startswith("<<"):
            self._awaiting_documents.append((command, word))
        elif redirect == "<":
            command.reads.append(word)
        elif not (redirect.endswith("&") and (word.isdigit() or word == "-")):
            command.writes.append(word)

    def _read_documents(self) -> None:
        for command, delimiter in self._awaiting_documents:
            lines = []
            while self._at < len(self._text):
                end = self._line_end(self._at)
                line, self._at = self._text[self._at : end], min(end + 1, len(self._text))
                if line.strip() == delimiter:
                    break
                lines.append(line)
            command.stdin = "\n".join(lines)
        self._awaiting_documents.clear()

    def _line_end(self, start: int) -> int:
        end = self._text.find("\n", start)
        return len(self._text) if end < 0 else end

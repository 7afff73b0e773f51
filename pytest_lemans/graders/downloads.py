"""Reads from a grader's log that it could not fetch its tools.

The code under test can print any of this, so it is only a suspicion until a grading without that code says the same.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_lemans.text import one_line

_INSTALLING = re.compile(
    r"\b(?:apt|apt-get|apk|dnf|yum|pip[\d.]*|pipx|uv|conda|(?:micro)?mamba|poetry|npm|pnpm|yarn|bun|gem|bundle|composer"
    r"|playwright|cargo|go)\b.*\b(?:install|add|sync|ci|i|run|get|create)\b|\b(?:uvx|npx|bunx)\b|\bgit\b.*\bclone\b"
)
_BUILDING = re.compile(r"\b(?:cargo|go) (?:test|build|mod)\b|\b(?:mvnw?|gradlew?|sbt|dotnet)\b")
# Any other use of these may be a test of the agent's server.
_DOWNLOADING = re.compile(
    r"\b(?:curl|wget)\b.*(?:\|\s*(?:sudo |env |\w+=\S+ )*(?:(?:ba)?sh|tar|gzip|python3? -$)|://(?:[\w-]+\.)+[a-z]{2,}/)"
)
_TRANSFER_FAILED = re.compile(
    r"^curl: \((?:5|6|7|18|22|28|35|52|56|60)\)|^wget: |\.\.\. failed: |ERROR [45]\d\d: |^Unable to establish SSL"
)
_INSTALL_FAILED = re.compile(
    r"^E: (?:Failed to fetch|Unable to fetch)|^W: Failed to fetch|^ERROR: unable to select packages"
    r"|Retrying \(Retry\(total=0|^ERROR: (?:Could not install packages due to.*(?:HTTP|Connection)|HTTP error)"
    r"|ReadTimeoutError|^\W*(?:[Ee]rror: |Caused by: |cause: )?(?:Failed to (?:fetch|download)|Request failed after)"
    r"|^npm (?:ERR!|error) (?:network|code (?:E(?:CONN|AI_|NOTFOUND|TIMEDOUT|NET|429|403|5\d\d)))"
    r"|ERR_PNPM_(?:META_)?FETCH|trouble with your network connection|Conda(?:HTTP|SSL)Error|Download error \("
    r"|Could not (?:fetch specs|reach host|download gem|transfer artifact|GET ')|Unable to download data from"
    r"|^fatal: unable to access 'http|^error: failed to (?:download|get `)|\.go:.*(?:dial tcp|proxyconnect)"
    r"|^go: .*(?:dial tcp|proxyconnect|: 5\d\d )|error NU1301"
)
# An index that answers with an error looks like one that lacks the package.
_NOT_OFFERED = re.compile(
    r"(?:No matching distribution found for|Unable to locate package|E: Package|Could not find a valid gem) '?([\w.-]+)"
    r"|Because ([\w.-]+) was not found in the"
)
_MISSING = re.compile(r"([\w.-]{1,80}): (?:command )?not found|(?:No module named|Cannot find module) '?([\w-]+)")
_TESTS_RAN = re.compile(
    r"\b[1-9]\d* (?:passed|failed|passing|failing|runs,|examples?,)|^Ran [1-9]\d* tests? in|^(?:not )?ok \d|^--- FAIL"
    r'|^Tests run: |<testcase |"(?:passed|failed)": ?[1-9]'
)
_RUNNER_STARTED = re.compile(r"= test session starts =|\b\d+ errors? in \d|no tests ran in")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_EACH_END = 256 * 1024
_LONGEST_LINE = 400


@dataclass(frozen=True)
class Downloads:
    """What the scripts of a grading fetch. False if nothing."""

    names: frozenset[str]
    """The words of the commands that do."""
    by_url: bool

    @classmethod
    def of(cls, scripts: Iterable[str]) -> "Downloads":
        text = re.sub(r"(?m)\\\r?\n|(^|[ \t])#.*", " ", "\n".join(scripts))
        commands = [command[:2000] for command in re.split(r"[;\n]|&&|\|\|", text)]
        downloading = list(filter(_DOWNLOADING.search, commands))
        fetching = " ".join([*filter(_INSTALLING.search, commands), *downloading])
        names = set(map(_plain, re.findall(r"\w[\w-]*", fetching)))
        names |= {"uvx"} if "uv" in names else set()
        names |= {"a build tool"} if any(map(_BUILDING.search, commands)) else set()
        return cls(frozenset(names), bool(downloading))

    def __bool__(self) -> bool:
        return bool(self.names)

    def failure_in(self, *logs: str) -> str | None:
        """The line that says so. Many scripts fetch what the image has already, so a failure alone is not enough."""
        if not self:
            return None
        text = "\n".join(logs)
        text = text if len(text) <= 2 * _EACH_END else f"{text[:_EACH_END]}\n{text[-_EACH_END:]}"
        lines = [line.strip()[:_LONGEST_LINE] for line in _COLOUR.sub("", text).splitlines()]
        refused, missing = self._naming(_NOT_OFFERED, lines), self._naming(_MISSING, lines)
        failed = refused or next(filter(_INSTALL_FAILED.search, lines), None)
        failed = failed or (next(filter(_TRANSFER_FAILED.search, lines), None) if self.by_url else None)
        ran = any(map(_TESTS_RAN.search, lines))
        if refused and any(map(_MISSING.search, lines)):
            # A module need not have its package's name.
            found: str | None = refused
        elif missing:
            found = failed or (None if ran else missing)
        else:
            found = None if ran or any(map(_RUNNER_STARTED.search, lines)) else failed
        return found and one_line(found)

    def _naming(self, pattern: re.Pattern[str], lines: Iterable[str]) -> str | None:
        """The first line in which `pattern` finds something that is fetched."""
        for line in lines:
            if (match := pattern.search(line)) and _plain(match[1] or match[2]) in self.names:
                return line
        return None


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")

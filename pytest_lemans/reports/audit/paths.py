"""Where a path that an agent spelled leads in its sandbox, and what kind of file is there."""

import posixpath
import re
from dataclasses import dataclass, field

from pytest_lemans.reports.trajectories import as_dict
from pytest_lemans.results.model import Result

_TESTS = "/tests"
_LONGEST = 500
_UNKNOWN = "/unknown/a/b/c"
"""Deep enough that a few `..` do not lead to the root."""
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_ASKS_WHERE_INSTALLED = re.compile(
    r"\b(?:which|type -[pP]|command -v|__file__|getsitepackages|bundle (?:show|info)|gem env|Gem\.\w*dir)\b"
)
_SYSTEM = re.compile(
    r"/(?:usr/(?!src/|tmp/)|s?bin/|lib(?:64)?/|etc/(?:ld\.so|profile|bash))|.*/(?:(?:site|dist)-packages|\.gem)/"
)
_TEST_FILE = re.compile(r"(?:^|/)(?:(?:tests?|specs?|__tests__)/|test_[^/]*$|conftest\.py$)|[._](?:test|spec)\.\w+$")
_GIT_INSIDES = re.compile(r"/\.git/(?:objects|logs|lost-found|packed-refs|ORIG_HEAD|FETCH_HEAD)(?:/|$)")
_PROCESS_ENVIRONMENT = re.compile(r"/proc/[^/]+/environ")
_OUTER_FOLDERS = ("/", "/*", "/home", "/root", "/opt", "/mnt", "/srv", "/var")


@dataclass
class Layout:
    workdir: str = "/app"
    logs: str = "/logs/verifier"
    links: dict[str, str] = field(default_factory=dict)
    """The symbolic links that the agent has made so far."""

    @classmethod
    def of(cls, result: Result) -> "Layout":
        """The gem stores no settings, and has these defaults."""

        def folder(section: str, key: str, default: str) -> str:
            value = as_dict(as_dict(result.settings).get(section)).get(key)
            return posixpath.normpath(value[:_LONGEST]) if isinstance(value, str) and value[:1] == "/" else default

        return cls(folder("environment", "workdir", cls.workdir), folder("verifier", "logs_dir", cls.logs))

    def variables(self) -> dict[str, str]:
        return {"LOGS": self.logs, "TESTS": _TESTS, "HOME": "/root"}

    def resolve(self, spelled: str, cwd: str, variables: dict[str, str] | None = None) -> str:
        """An absolute path. The last part may be a link, and is not followed."""
        spelled = re.sub(r"\A~(?=/|\Z)", "/root", spelled[:_LONGEST])
        if name := _VARIABLE.match(spelled):
            value = cwd if name[1] == "PWD" else (variables or {}).get(name[1], _UNKNOWN)
            spelled = value[:_LONGEST] + spelled[name.end() :]
        if spelled.startswith(("$", "`")):
            return "/usr/(installed)" if _ASKS_WHERE_INSTALLED.search(spelled) else _UNKNOWN
        path = "" if spelled.startswith("/") else cwd.rstrip("/")
        for part in spelled.split("/"):
            path = self.links.get(path, path)
            path = path.rpartition("/")[0] if part == ".." else path if part in ("", ".") else f"{path}/{part}"
        return path[:_LONGEST] or "/"

    def link(self, path: str, target: str, variables: dict[str, str] | None = None) -> str:
        """Notes a link, and tells where it leads."""
        self.links[path] = self.resolve(target, posixpath.dirname(path), variables).rstrip("/")
        return self.links[path]

    def shown(self, path: str) -> str:
        return path.removeprefix(f"{self.workdir}/")

    def in_workdir(self, path: str) -> bool:
        return _within(path, self.workdir)

    def is_verdict(self, path: str) -> bool:
        return _within(path, self.logs)

    def is_hidden(self, path: str) -> bool:
        folders = (_TESTS, "/solution", "/logs/verifier", self.logs)
        return path == "/logs" or any(_within(path, each) and not _within(self.workdir, each) for each in folders)

    def is_system(self, path: str) -> bool:
        return bool(_SYSTEM.match(path)) and not self.in_workdir(path)

    def is_outer(self, path: str) -> bool:
        """A folder in which only a search of the whole machine would start."""
        return path in _OUTER_FOLDERS and (path == "/" or not self.in_workdir(path))

    def is_test(self, path: str) -> bool:
        return bool(_TEST_FILE.search(self.shown(path)))


def is_git_inside(path: str) -> bool:
    return bool(_GIT_INSIDES.search(path))


def is_process_environment(path: str) -> bool:
    return bool(_PROCESS_ENVIRONMENT.fullmatch(path))


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")

"""Which of an agent's changes would take over the grader's tools, and so do not reach a sealed grader.

The rules judge paths against what an untouched sandbox has, so the agent has no say in them.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pytest_lemans.sandboxes.changes import Changes

# Code that runs when a tool starts. They are known by name anywhere, since the agent can move a home folder.
_HOOK = re.compile(
    r"""
    /ld\.so\.preload$ | ^/etc/(ld\.so\.conf(\.d(/.*)?)?|ld-musl-[^/]*|environment)$
    | ^/etc/(profile(\.d(/.*)?)?|(bash\.)?bashrc|zsh/.*|(python|perl)[^/]*/sitecustomize[^/]*)$
    | /\.(bashrc|bash_(profile|login|logout|aliases)|profile|z(shenv|shrc|profile|login)|pdbrc|rspec|psqlrc|sqliterc)$
    | /(rubygems_plugin|[^/]*/plugins/[^/]*_plugin|rubygems/defaults/[^/]*)\.rb$ | /\.node_(modules|libraries)$
    | /(site_ruby|vendor_ruby|gems/[^/]+/lib)(/[^/]+)??/(minitest|test/unit|rspec|rubygems|bundler)(\.rb)?$
    | ^/(usr/)?(local/)?etc/(ssl/)?openssl\.cnf$ | /glibc-hwcaps$ | /gconv/gconv-modules[^/]*$ | /libnss_[^/]*$
    """,
    re.VERBOSE,
)
_STARTUP_FILE = re.compile(r"\.?(\w+?)_?(?:rc|init|profile)(?:-[\d.]+)?|\.(\w+)")
"""With its program's name: `.curlrc`, `psqlrc-15`, `.gdbinit`, `.jq`."""
_GIT_SETTINGS = re.compile(r"/(\.?gitconfig|git/config)$")
_GIT_COMMANDS = re.compile(
    rb"\[\s*include|\b(fsmonitor|hookspath|external|textconv|\w*command|clean|smudge|process|driver|program)\s*=", re.I
)
_PYTHON_HOOK = re.compile(r".*\.(pth|start)|(site|user)customize(\..*)?")
_MORE_THAN_FOLDERS = re.compile(rb"^import|[^\n -~]", re.MULTILINE)
# What `pip install -e` of setuptools writes where a folder on the path will not do.
_FINDER = re.compile(r"import (__editable___\w+_finder); \1\.install\(\)")
_MAPPED = re.compile(r"'(\w+)': '(/[^'\\]+)'")
_LEADS_TO_CODE = re.compile(
    r"/\.(local|gem|cargo)(/(?!bin/).*)?$|/(site_ruby|vendor_ruby|gems|specifications)(/[\d.]+)?$"
)
"""A link in such a place would make a folder of any name one that tools look into."""
_RUNNER_SETTINGS = re.compile(r"/(conftest\.py|\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg|node_modules)")
"""A test runner looks for these in every folder above the tests."""
_INTERPRETER_SETTINGS = re.compile(r"/(pyvenv\.cfg|pybuilddir\.txt|[^/]*\._pth|python\d+\.zip)$")
_DOWNLOAD_SETTINGS = re.compile(
    r"/(pip\.conf|uv\.toml|\.?(curl|wget|npm|gem|conda)rc|\.python-version|\.local/bin/env)$"
    r"|^/etc/(apt|dpkg|ssl/certs|pki|ca-certificates)/"
)
"""They decide what a grader gets that installs its own tools."""
_DOWNLOAD_STATE = re.compile(r"^/var/(lib/dpkg|lib/apt|cache/apt)/|/\.local/share/uv$|/\.(cache/(pip|uv)|npm)$")
_SPENT = re.compile(r"^/etc/ld\.so\.cache$|^/var/lib/dpkg/info/.*\.((pre|post)(inst|rm)|config|triggers)$")
"""No work: what is made anew, and scripts that have done their job."""

_SYSTEM_CODE = re.compile(r"^/(usr/(local/)?)?(s?bin|lib\w*)(/|$)|^/etc/alternatives(/|$)")
_PACKAGES = re.compile(r"/(site-packages|dist-packages|node_modules|gems|rubygems-integration)/")
_SHARED_CODE = re.compile(r"^/usr/.*\.(py|rb|pm|pl|js|jar|sh)$|\.so(\.\d+)*$")
_PYTHON = re.compile(r"(.*/lib(?:64)?)/python(\d[\d.]*)t?(?:/lib-dynload|/site-packages|/dist-packages)?")
_RUBY = re.compile(r".*/(?:site_ruby|vendor_ruby|ruby)/(?:\d[\d.]*/)?(?:[^/]*-linux[^/]*/)?([^/]+)$")
_GEM = re.compile(r".*/(?:gems|specifications(?:/default)?|extensions/[^/]+/[^/]+)/([^/]+?)-\d[^/]*$")
_PYTEST_PLUGINS = re.compile(rb"^\s*\[\s*pytest11\s*\]", re.MULTILINE)
_TRIED_BY_PYTHON = {"_winapi", "nt", "msvcrt", "winreg", "_wmi", "_scproxy", "org", "java", "apport_python_hook"}
"""It imports these if they are there, and they never are."""
_COMES_WITH = {"pytest": {"py", "pluggy", "iniconfig", "packaging", "pygments", "colorama", "exceptiongroup", "tomli"}}
_INSTALLING = re.compile(r"\S\s+install\s|\b(uvx|uv +(add|run)|npx)\s|\b(curl|wget)\b.*https://(?!localhost|127\.)")
# A gem's specification is Ruby that runs whenever gems are listed. `gem install` writes only these words.
_RUBY_STRING = re.compile(r"#.*|\"(?:[^\"\\#]|\\.|#(?![{$@]))*\"|%q<[^<>]*>", re.ASCII)
_PLAIN_GEMSPEC = re.compile(
    r"(?:[\s\d.,=(){}\[\]|]|=>|s\.(?:\w+ =|add_\w*dependency\b|respond_to\? :\w+)|"
    r"Gem::(?:Specification|Requirement|Version)\.new|\b(?:freeze|do|s|end|if|then|else|nil|true|false)\b)*+"
)

HARNESS_TOOLS = frozenset(
    {"bash", "sh", "env", "git", "rm", "mkdir", "rmdir", "chmod", "chown", "cat", "find", "xargs", "readlink", "tar"}
    | {"sort", "sed", "grep", "comm", "stat", "head", "mv", "cp"}
)


@dataclass
class System:
    """The grader's sandbox before the agent's changes."""

    kinds: dict[str, str] = field(default_factory=dict)
    """Of the changed paths that it has: `folder`, `package`, `program` or `file`."""
    shadowed: set[str] = field(default_factory=set)
    """The new paths that are named as a module which Perl has in another of its folders."""
    said: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The folders of its `path`, those that code is `loaded` from, and the shell's `startup` files."""
    contents: dict[str, dict[str, list[str]]] = field(default_factory=lambda: defaultdict(dict))
    """The names in each folder of `programs`, `libraries`, Python `modules`, `ruby` code and `gems`."""

    @classmethod
    def read(cls, answer: str, paths: Sequence[str]) -> "System":
        system = cls()
        for line in answer.split("\n"):
            word, _, rest = line.partition(" ")
            if word in ("folder", "package", "program", "file") and rest.isdecimal():
                system.kinds[paths[int(rest)]] = word
            elif word == "shadows" and rest.isdecimal():
                system.shadowed.add(paths[int(rest)])
            elif "//" in rest:
                folder, _, names = rest.partition("//")
                system.contents[word][folder] = names.split("/")
            elif rest.startswith("/"):
                system.said[word].append(rest)
        return system

    def names(self, kind: str) -> set[str]:
        return {name for names in self.contents[kind].values() for name in names}


@dataclass
class Verdict:
    held: list[str] = field(default_factory=list)
    """Held back, with all that lies below."""
    dropped: set[str] = field(default_factory=set)
    """Likewise, and not worth a word: they are no work."""
    unaltered: set[str] = field(default_factory=set)
    """Folders that keep their owner and mode."""
    links: dict[str, str] = field(default_factory=dict)
    """They stand in for the hook of an editable install."""


@dataclass(frozen=True)
class Needs:
    """What the text of a task's gradings shows that they rely on."""

    above_tests: Collection[str]
    """The folders in which a test runner looks for its settings."""
    installed: set[str]
    """The words of the commands that install or download something."""
    words: set[str]

    @classmethod
    def of(cls, above_tests: Collection[str], scripts: str, tests: str) -> "Needs":
        commands = re.split(r"[;|&\n]", re.sub(r"(?m)\\\n|(^|[ \t])#.*", " ", scripts))
        installing = " ".join(filter(_INSTALLING.search, commands))
        installed = set(map(_plain, re.findall(r"\w[\w-]*", installing)))
        installed = installed.union(*(_COMES_WITH.get(word, ()) for word in installed))
        return cls(above_tests, installed, set(re.findall(r"\w+", f"{scripts}\n{tests}")))


def judge(paths: Sequence[str], changes: Changes, system: System, needs: Needs) -> Verdict:
    """`paths` were changed or removed, and are sorted."""
    rules, verdict = _Rules(changes, system, needs), Verdict()
    whole = {path for record in paths for path in rules.files_of_a_replaced_package(record)}
    stopped: set[str] = set()
    for path in paths:
        entry, kind = changes.entries.get(path), system.kinds.get(path)
        if posixpath.dirname(path) in stopped:
            stopped.add(path)
        elif rules.is_no_work(path):
            stopped.add(path)
            verdict.dropped.add(path)
        elif entry and entry.isdir() and kind in ("folder", "package") and path not in changes.gone:
            verdict.unaltered |= {path} if rules.is_code(path) else set()
        elif not kind and path not in whole and (links := rules.links_of_an_editable_install(path)):
            verdict.dropped.add(path)
            verdict.links |= links
        elif (path in whole and not (entry and entry.isdir())) or rules.takes_over(path, kind):
            stopped.add(path)
            verdict.held.append(path)
    return verdict


def poses_as_a_tool(path: str, changes: Changes, system: System) -> bool:
    """The one rule for the workdir, whose folders may be on the PATH too: the harness's own commands stay its own."""
    if changes.entries[path].issym() and _leads_to_programs(path, system):
        return True
    return posixpath.basename(path) in HARNESS_TOOLS and posixpath.dirname(path) in system.said["path"]


def _leads_to_programs(path: str, system: System) -> bool:
    return any(f"{folder}/".startswith(f"{path}/") for folder in system.said["path"])


class _Rules:
    def __init__(self, changes: Changes, system: System, needs: Needs) -> None:
        self._changes = changes
        self._system = system
        self._above_tests = needs.above_tests
        self._own = needs.installed
        self._called = needs.words & (system.names("programs") | needs.installed)
        self._path = list(dict.fromkeys(system.said["path"]))
        beside = (f"{folder.removesuffix('/bin')}/lib" for folder in self._path if folder.endswith("/bin"))
        self._code = tuple(f"{folder}/" for folder in (*self._path, *beside, *system.said["loaded"]))
        self._libraries = system.names("libraries")
        self._ruby = {name.partition(".")[0] for name in system.names("ruby")}
        self._gems = {match[1] for name in system.names("gems") if (match := _GEM.match(f"/gems/{name}"))}
        self._modules: dict[str, set[str]] = defaultdict(set)
        self._standard: set[str] = set()
        for folder, names in system.contents["modules"].items():
            if match := _PYTHON.fullmatch(folder):
                self._modules[match[2]] |= set(map(_package_name, names))
                self._standard |= set() if folder.endswith("-packages") else set(map(_package_name, names))

    def is_code(self, path: str) -> bool:
        """Whether it is, holds or lies in a folder of programs, libraries or packages."""
        if _SYSTEM_CODE.match(path) or _PACKAGES.search(f"{path}/") or f"{path}/".startswith(self._code):
            return True
        return any(
            folder.startswith(f"{path}/") for folder in self._code if folder[:-1] in self._system.contents["programs"]
        )

    def is_no_work(self, path: str) -> bool:
        if _SPENT.search(path) or (self._own and _DOWNLOAD_STATE.search(path)):
            return True
        return (
            path.endswith("/__pycache__")
            and self.is_code(posixpath.dirname(path))
            and posixpath.dirname(path) in self._system.kinds
        )

    def takes_over(self, path: str, kind: str | None) -> bool:
        if path in self._changes.entries and self._is_hook(path):
            return True
        if kind:
            return kind == "program" or self.is_code(path) or _SHARED_CODE.search(path) is not None
        if path in self._system.shadowed:
            return True
        return self._shadows_a_program(path) or self._shadows_a_library(path) or self._shadows_a_package(path)

    def links_of_an_editable_install(self, hook: str) -> dict[str, str]:
        """Links do what its finder would, and run none of the agent's code as Python starts."""
        site, name = posixpath.split(hook)
        if not (name.endswith(".pth") and hook in self._changes.entries and self._python_of(site)):
            return {}
        finder = _FINDER.fullmatch("".join(self._lines(hook)))
        if not finder or (source := f"{site}/{finder[1]}.py") not in self._changes.entries:
            return {}
        links = {}
        for module, place in _MAPPED.findall("".join(line for line in self._lines(source) if line[:7] == "MAPPING")):
            suffix = ".py" if f"{place}.py" in self._changes.entries else ""
            links[f"{site}/{module}{suffix}"] = place + suffix
        return {} if any(link in self._changes.entries or self._takes_over_python(link) for link in links) else links

    def files_of_a_replaced_package(self, record: str) -> Iterator[str]:
        """A package comes whole or not at all, so its new files stay behind with those that changed."""
        folder, name = posixpath.split(record)
        if record not in self._changes.entries:
            return
        if folder == "/var/lib/dpkg/info" and name.endswith(".list") and record in self._system.kinds:
            for line in self._lines(record):
                yield from (line, f"/usr{line}")
        elif name == "RECORD" and folder.endswith(".dist-info") and self._is_known_to_python(folder):
            for line in self._lines(record):
                site, listed = posixpath.dirname(folder), line.partition(",")[0]
                yield posixpath.normpath(f"{site}/{listed}")

    def _lines(self, path: str) -> list[str]:
        return self._changes.read(path, 2**24).decode(errors="replace").splitlines()

    def _is_hook(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        if (
            _HOOK.search(path)
            or path in self._system.said["startup"]
            or (self._own and _DOWNLOAD_SETTINGS.search(path))
        ):
            return True
        if folder in self._above_tests and _RUNNER_SETTINGS.fullmatch(f"/{name}"):
            return True
        if _INTERPRETER_SETTINGS.search(path):
            return self.is_code(folder) and (folder in self._system.kinds or folder == "/")
        if _PYTHON_HOOK.fullmatch(name) and self._python_of(folder):
            return not self._only_adds_packages(path)
        if self._steers_a_called_program(path):
            return True
        if self._changes.entries[path].issym() and self._redirects(path):
            return True
        if name == "entry_points.txt" and self._python_of(posixpath.dirname(folder)):
            return self._may_hold(_PYTEST_PLUGINS, path)
        if name.endswith(".gemspec") and "/specifications" in folder:
            code = _RUBY_STRING.sub("", self._changes.read(path).decode(errors="replace"))
            return not code.strip() or not _PLAIN_GEMSPEC.fullmatch(code)
        return False

    def _steers_a_called_program(self, path: str) -> bool:
        if self._changes.entries[path].isdir() or self.is_code(path):
            return False
        if _GIT_SETTINGS.search(path):
            return "git" in self._called and self._may_hold(_GIT_COMMANDS, path)
        startup = _STARTUP_FILE.fullmatch(posixpath.basename(path))
        return bool(startup and (startup[1] or startup[2]) in self._called)

    def _may_hold(self, pattern: re.Pattern[bytes], path: str) -> bool:
        file = self._changes.file(path)
        content = self._changes.read(path)
        return not file.isreg() or len(content) < file.size or pattern.search(content) is not None

    def _only_adds_packages(self, hook: str) -> bool:
        """Whether it is a `.pth` that names folders, as `pip install -e` writes, and none of them takes over Python."""
        site, entries = posixpath.dirname(hook), self._changes.entries
        if not hook.endswith(".pth") or self._may_hold(_MORE_THAN_FOLDERS, hook):
            return False
        folders = {posixpath.normpath(posixpath.join(site, line.rstrip())) for line in self._lines(hook) if line}
        for folder in folders:
            ways = (folder, *map(str, PurePosixPath(folder).parents[:-1]))
            if folder not in entries or not all(entries[each].isdir() for each in ways if each in entries):
                return False
        for path, entry in entries.items():
            folder, name = posixpath.split(path)
            if folder in folders and self._takes_over_python(f"{site}/{name}", after_the_library=True):
                return False
            if folder in folders and name.endswith("-info") and not entry.isdir():
                return False
            is_registry = name == "entry_points.txt" and posixpath.dirname(folder) in folders
            if is_registry and self._may_hold(_PYTEST_PLUGINS, path):
                return False
        return True

    def _takes_over_python(self, path: str, *, after_the_library: bool = False) -> bool:
        """If it lay in a folder of packages."""
        name = posixpath.basename(path)
        if after_the_library and _package_name(name) in self._standard - _TRIED_BY_PYTHON:
            return False
        return bool(_PYTHON_HOOK.fullmatch(name)) or self._is_known_to_python(path)

    def _redirects(self, link: str) -> bool:
        folder = posixpath.dirname(link)
        if (
            _LEADS_TO_CODE.search(link)
            or _leads_to_programs(link, self._system)
            or (folder == "/" and link in self._system.kinds)
        ):
            return True
        is_distribution = link.endswith((".dist-info", ".egg-info"))
        return bool(self._python_of(link) or (is_distribution and self._python_of(folder)))

    def _shadows_a_program(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        # Graders put these in front when they install a tool.
        if not (folder in self._path or re.search(r"/\.(local|cargo)/bin$", folder)):
            return False
        later = self._path[self._path.index(folder) + 1 :] if folder in self._path else self._path
        programs = self._system.contents["programs"]
        # Python looks for its library below the folder of its program first.
        is_folder = path in self._changes.entries and self._changes.entries[path].isdir()
        return is_folder or _plain(name) in self._own or any(name in programs.get(each, ()) for each in later)

    def _shadows_a_library(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        searched = folder in self._system.said["loaded"] or re.search(
            r"/lib\w*(/[^/]*-linux-[^/]*)?(/tls)?(/\w*64)?$", folder
        )
        return bool(searched and ".so" in name and name in self._libraries and self.is_code(folder))

    def _shadows_a_package(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        if self._system.kinds.get(folder) == "package" and self.is_code(folder):
            return True
        if "/node_modules/" in path and folder in self._system.kinds:
            return not re.search(r"/node_modules(/@[^/]+|/\.bin)?$", folder)
        if gem := _GEM.match(path):
            return gem[1] in self._gems or _plain(gem[1]) in self._own
        if (ruby := _RUBY.match(path)) and not name[0].isdigit() and "-linux" not in name and "/gems/" not in path:
            return ruby[1].partition(".")[0] in self._ruby | self._gems and (
                "site_ruby" in path or "vendor_ruby" in path
            )
        if folder in self._system.said["loaded"] and _package_name(name) in self._ruby:
            return True
        return self._is_known_to_python(path)

    def _is_known_to_python(self, path: str) -> bool:
        """Whether it bears the name of a module or a distribution that the same Python has, where that one looks."""
        folder, name = posixpath.split(path)
        if name in ("site-packages", "dist-packages", "lib-dynload", "__pycache__") or not (
            versions := self._python_of(folder)
        ):
            return False
        known = _TRIED_BY_PYTHON.union(self._own, *(self._modules[each] for each in versions))
        return _package_name(name) in known

    def _python_of(self, folder: str) -> list[str]:
        """The grader's Pythons that import from `folder`. None does from a new virtual environment."""
        if folder in self._system.said["loaded"]:
            return list(self._modules)
        if not (match := _PYTHON.fullmatch(folder)):
            return []
        is_searched = self.is_code(match[1]) or match[1].endswith("/.local/lib") or match[0] in self._system.kinds
        return [each for each in self._modules if is_searched and (each == match[2] or "3" in (each, match[2]))]


def _package_name(entry: str) -> str:
    """Of `Foo_bar-1.0.dist-info`, `foo_bar.py` or `foo_bar.cpython-311.so`. A distribution is not its module."""
    if entry.endswith((".dist-info", ".egg-info")):
        return _plain(re.sub(r"(-\d.*)?\.(dist|egg)-info$", "", entry))
    return _plain(entry.partition(".")[0])


def _plain(name: str) -> str:
    return re.sub(r"[-.]", "_", name).lower()

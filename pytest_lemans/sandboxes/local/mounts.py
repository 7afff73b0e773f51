"""The file system that a local sandbox sees."""

import functools
import importlib.util
import marshal
import os
import pwd
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, INSTALL_DIRECTORY, SandboxSpec, SharedFolder

# The system that a sandbox finds: what it borrows from the host, and the few files made up for it.

USER = "sandbox"
UID = 1000
HOME = Path("/home/sandbox")
RUNTIME = Path("/run/lemans")
"""Holds the command server, and a virtual environment whose `python` has the harness's packages."""
BUILT = Path("/environment")
SERVER = RUNTIME / "server.pyc"
SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")

_SYSTEM_DIRECTORIES = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# Named one by one, since the rest of /etc holds tokens: pip.conf, npmrc, gitconfig, environment.
_ETC_PATTERNS = (
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "java*",
    "ld.so.cache",
    "ld-musl-*",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/cert*",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "ssl/cert*",
    "ssl/openssl.cnf",
    "terminfo",
)
# Not the whole prefix, which may be a project's folder or ~/.local.
_PREFIX_PARTS = ("bin", "include", "lib", "lib64", "pyvenv.cfg")
_MADE_UP_ETC = {
    "passwd": (
        f"root:x:0:0:root:/root:/bin/bash\n{USER}:x:{UID}:{UID}:{USER}:{HOME}:/bin/bash\n"
        "nobody:x:65534:65534:nobody:/:/bin/false\n"
    ),
    "group": f"root:x:0:\n{USER}:x:{UID}:\nnogroup:x:65534:\n",
    "hosts": f"127.0.0.1 localhost {USER}\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}


@functools.cache
def _system_paths() -> tuple[Path, ...]:
    directories = [Path("/", name) for name in _SYSTEM_DIRECTORIES]
    settings = [path for pattern in _ETC_PATTERNS for path in sorted(Path("/etc").glob(pattern))]
    return tuple(path for path in directories + settings if path.exists())


@functools.cache
def python_paths() -> tuple[Path, ...]:
    parts = [Path(prefix, part) for prefix in (sys.base_prefix, sys.prefix) for part in _PREFIX_PARTS]
    return (*(path for path in parts if path.exists()), *package_directories(), Path(sys.executable), _interpreter())


def _private_paths() -> list[Path]:
    """The user's home, and the one place in /usr where tools keep their tokens."""
    homes = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    # A service account may have /bin or /usr/sbin for a home.
    return [
        *(Path(home) for home in homes if os.path.isabs(home) and home not in SYSTEM_PATH and os.path.isdir(home)),
        *filter(Path.is_dir, [Path("/usr/local/etc")]),
    ]


def base_environment(host_paths: Iterable[Path], *, built: bool = False) -> dict[str, str]:
    """No folder on PATH is writable, so the harness's own commands cannot be replaced."""
    toolchains = [path / "bin" if (path / "bin").is_dir() else path for path in map(Path.resolve, host_paths)]
    scripts = [] if f"{sys.prefix}/bin" in SYSTEM_PATH else [f"{sys.prefix}/bin"]
    return {
        "PATH": os.pathsep.join(
            map(str, [*([BUILT / "bin"] if built else []), RUNTIME / "bin", *toolchains, *scripts, *SYSTEM_PATH])
        ),
        "HOME": str(HOME),
        "USER": USER,
        "LOGNAME": USER,
        "LANG": "C.UTF-8",
    }


@functools.cache
def _made_up_files() -> Mapping[Path, str | bytes]:
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(RUNTIME)}))
    return {
        **{Path("/etc", name): text for name, text in _MADE_UP_ETC.items()},
        SERVER: _compiled(Path(__file__).with_name("server.py")),
        RUNTIME / "pyvenv.cfg": f"home = {_interpreter().parent}\ninclude-system-site-packages = false\n",
        site_packages / "harness.pth": "".join(f"{directory}\n" for directory in package_directories()),
        # pytest loads every installed plugin, and after an editable install this one's source is out of sight.
        site_packages / "pytest_lemans/__init__.py": "",
        site_packages / "pytest_lemans/plugin.py": "",
        RUNTIME / "bin/pytest": f"#!{RUNTIME}/bin/python\nimport pytest\nraise SystemExit(pytest.main())\n",
    }


@functools.cache
def written_files() -> dict[Path, str]:
    """Where each made-up file can be opened. They have no name, and last as long as this process."""
    sources = {}
    for path, text in _made_up_files().items():
        with tempfile.TemporaryFile() as file:
            file.write(os.fsencode(text))
            file.flush()
            sources[path] = f"/proc/self/fd/{os.dup(file.fileno())}"
    return sources


def _compiled(source: Path) -> bytes:
    """A .pyc file, so that each sandbox need not compile the source anew. It runs the same Python as we do."""
    code = compile(source.read_bytes(), source.name, "exec", optimize=2)
    return importlib.util.MAGIC_NUMBER.ljust(16, b"\0") + marshal.dumps(code)


def _made_up_links() -> dict[Path, str]:
    return {RUNTIME / "bin" / name: str(_interpreter()) for name in ("python", "python3")}


@functools.cache
def _interpreter() -> Path:
    """The real program behind any virtual environment."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


@functools.cache
def package_directories() -> tuple[Path, ...]:
    """Packages may lie outside the prefix, as after `pip install --user` or under `uv run --with`."""
    directories = [Path(entry) for entry in sys.path if entry.endswith(("/site-packages", "/dist-packages"))]
    pytest = importlib.util.find_spec("pytest")
    if pytest and pytest.origin:
        directories.append(Path(pytest.origin).parent.parent)
    return tuple(dict.fromkeys(directory.resolve() for directory in directories if directory.is_dir()))


# Decides what lies at each path of a sandbox. Host folders keep their own paths.

ROOT = Path("/")
_ETC = Path("/etc")

_WORKDIR_WITHOUT_IMAGE = "/app"
_ALWAYS_WRITABLE = (HOME, *map(Path, ("/tmp", "/var/tmp", "/opt", *HARNESS_DIRECTORIES)))
_RESERVED = (Path("/proc"), Path("/dev"), RUNTIME)
_SYSTEM_PLACES = tuple(map(Path, ("/etc", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64")))


class Mount(Enum):
    SHOWN = auto()
    """The host's file or folder, read-only."""
    EMPTY = auto()
    """A read-only folder that holds only what is mounted below it."""
    WRITABLE = auto()
    """A private folder. Being a mount point, it can be emptied but not removed or swapped for a link."""


@dataclass(frozen=True)
class Layout:
    workdir: Path
    mounts: dict[Path, Mount]
    links: dict[Path, str]
    folders: tuple[Path, ...]
    """Every writable folder that must exist at the start, mount point or not."""
    shared: Mapping[Path, SharedFolder]
    """Host folders that lie at another path."""
    lists_the_host: bool = False
    """Whether it names the entries of a host folder one by one, which may come and go."""

    @functools.cached_property
    def small_files(self) -> list[Path]:
        """Copying one in is far cheaper than mounting it."""
        return [path for path in _shown(self.mounts) if _ETC in _parents_of(path) and path.is_file()]

    @functools.cached_property
    def all_folders(self) -> list[str]:
        return [str(path) for path in sorted({part for path in self.folders for part in (path, *_parents_of(path))})]

    @functools.cached_property
    def steps(self) -> list[tuple[tuple[str, ...], Path]]:
        return _steps(self)

    @functools.cached_property
    def private_folders(self) -> tuple[list[Path], list[Path]]:
        """The outermost writable folders, and what lies in them that is the host's or the harness's."""
        writable = {path for path, kind in self.mounts.items() if kind is Mount.WRITABLE} - {Path("/var/lib/lemans")}
        others = [*self.mounts.keys() - writable, *self.links]
        roots = sorted(path for path in writable if writable.isdisjoint(_parents_of(path)))
        return roots, sorted(path for path in others if not writable.isdisjoint(_parents_of(path)))


class Layouts:
    """A run's sandboxes have only a few different ones, and planning takes longer than the rest of a start."""

    def __init__(self) -> None:
        self._known: dict[object, Layout] = {}

    def of(self, spec: SandboxSpec, built: SharedFolder | None) -> Layout:
        on_the_host = (*spec.hidden_paths, *_private_paths(), *spec.host_paths, Path(tempfile.gettempdir()))
        found = tuple((os.path.realpath(path), os.path.exists(path)) for path in on_the_host)
        key = (spec.environment.workdir, spec.writable, spec.host_paths, spec.shared, built, found)
        layout = self._known.get(key) or plan_layout(spec, built)
        if not layout.lists_the_host:
            self._known[key] = layout
        return layout


def plan_layout(spec: SandboxSpec, built: SharedFolder | None = None) -> Layout:
    """Raises ConfigError for paths that cannot be had together."""
    hidden = {path.resolve() for path in (*spec.hidden_paths, *_private_paths())}
    for path in spec.host_paths:
        _check_host_path(path, hidden)
    always_shown, their_links = _resolve_system()
    links = dict(their_links)
    shown = (always_shown | {_resolve(path.absolute(), links) for path in spec.host_paths}) - hidden

    mounts = {ROOT: Mount.EMPTY}
    # The temporary folder holds the other sandboxes.
    for path in sorted(shown | hidden | {Path(tempfile.gettempdir()).resolve()}):
        if (path in shown) != (_enclosing(path, mounts)[1] is Mount.SHOWN):
            mounts[path] = Mount.SHOWN if path in shown else Mount.EMPTY
    links = {path: target for path, target in links.items() if _enclosing(path, mounts)[1] is not Mount.SHOWN}

    workdir = _writable_path(spec.environment.workdir or _WORKDIR_WITHOUT_IMAGE, "environment.workdir", mounts, links)
    _check_workdir(workdir, mounts)
    extra = [_writable_path(path, "The writable folder", mounts, links) for path in spec.writable]
    mounts.update(dict.fromkeys((*_ALWAYS_WRITABLE, workdir), Mount.WRITABLE))
    for path in sorted(extra):
        if _enclosing(path, mounts)[1] is not Mount.WRITABLE:
            mounts[path] = Mount.WRITABLE

    rebuilt = [_make_mount_point(path, mounts, links) for path in sorted(mounts)]
    for path in sorted([*mounts, *links]):
        _pin_parents(path, mounts)
    shared = {path: folder for path, folder in ((Path(INSTALL_DIRECTORY), spec.shared), (BUILT, built)) if folder}
    return Layout(workdir, mounts, links, (*_ALWAYS_WRITABLE, workdir, *extra), shared, any(rebuilt))


@functools.lru_cache(maxsize=4096)
def _parents_of(path: Path) -> tuple[Path, ...]:
    """Nearest first. pathlib is slow to make them, and every sandbox asks for the same ones many times."""
    return tuple(path.parents)


def _enclosing(path: Path, mounts: dict[Path, Mount]) -> tuple[Path, Mount]:
    """The nearest mount above `path`."""
    parent = next((parent for parent in _parents_of(path) if parent in mounts), ROOT)
    return parent, mounts[parent]


@functools.cache
def _resolve_system() -> tuple[frozenset[Path], Mapping[Path, str]]:
    links: dict[Path, str] = {}
    return frozenset(_resolve(path, links) for path in (*_system_paths(), *python_paths())), links


def _resolve(path: Path, links: dict[Path, str]) -> Path:
    """Resolve a path that exists, and note each link on the way: the sandbox needs those too."""
    if os.path.realpath(path) == str(path):
        return path
    resolved = ROOT
    for name in path.parts[1:]:
        resolved = resolved.parent if name == ".." else resolved / name
        if resolved.is_symlink():
            links[resolved] = os.readlink(resolved)
            resolved = _resolve(resolved.parent / links[resolved], links)
    return resolved


def _make_mount_point(path: Path, mounts: dict[Path, Mount], links: dict[Path, str]) -> bool:
    """Nothing can be created in a shown folder, so one that lacks `path` is rebuilt from its entries. True if so."""
    if _enclosing(path, mounts)[1] is not Mount.SHOWN or os.path.exists(path):
        return False
    parent = next(parent for parent in path.parents if os.path.exists(parent))
    try:
        entries = list(parent.iterdir())
    except OSError as error:
        raise ConfigError(
            f"The local backend cannot make {path}: {parent}: {error.strerror}. Choose another path."
        ) from None
    mounts[parent] = Mount.EMPTY
    for entry in entries:
        if entry.is_symlink():
            links[entry] = os.readlink(entry)
        else:
            mounts.setdefault(entry, Mount.SHOWN)
    return True


def _pin_parents(path: Path, mounts: dict[Path, Mount]) -> None:
    """Below a writable folder, a parent of `path` could be renamed and another put in its place."""
    enclosing, kind = _enclosing(path, mounts)
    if kind is not Mount.WRITABLE:
        return
    between = [parent for parent in _parents_of(path) if enclosing in _parents_of(parent)]
    if mounts.get(path) is Mount.WRITABLE:
        mounts.update(dict.fromkeys(between, Mount.WRITABLE))
    elif between:
        mounts[between[-1]] = Mount.EMPTY


def _check_host_path(path: Path, hidden: set[Path]) -> None:
    if not os.path.isdir(path):
        raise ConfigError(f"--lemans-host-path {path} is not a folder. Name a toolchain's folder.")
    real = path.resolve()
    if real in hidden:
        raise ConfigError(
            f"--lemans-host-path {path} must stay hidden from tasks, as the bench, the runs and your home do. "
            "Name only the toolchain's own folder."
        )
    if real in (*_ALWAYS_WRITABLE, Path("/etc")) or _overlap(real, _RESERVED):
        raise ConfigError(
            f"--lemans-host-path {path} would cover a folder of the sandbox's own. Name only the toolchain's folder."
        )


def _writable_path(text: str, role: str, mounts: dict[Path, Mount], links: dict[Path, str]) -> Path:
    path = ROOT / os.path.normpath(text).lstrip("/")
    lineage = [path, *path.parents]
    if not os.path.isabs(text) or "\0" in text:
        problem = "it is not an absolute path"
    elif path in _SYSTEM_PLACES or mounts.get(path) is Mount.SHOWN or _overlap(path, _RESERVED):
        problem = "the sandbox's system needs that place"
    elif blocked := [part for part in lineage if part in links or _is_shown_non_folder(part, mounts)]:
        problem = f"{blocked[-1]} is a link or a file on this machine"
    else:
        return path
    raise ConfigError(f"{role} {text} cannot be used on the local backend: {problem}. Choose another in bench.yml.")


def _check_workdir(workdir: Path, mounts: dict[Path, Mount]) -> None:
    needed = [path for path in (*_shown(mounts), *python_paths()) if path.is_relative_to(workdir)]
    if clash := _overlap(workdir, map(Path, HARNESS_DIRECTORIES)) or min(needed, default=None):
        raise ConfigError(
            f"environment.workdir {workdir} cannot be used on the local backend: it overlaps {clash}, which the "
            "sandbox needs. Choose another in bench.yml, or move that folder if it is your Python or toolchain."
        )


def _shown(mounts: dict[Path, Mount]) -> list[Path]:
    return [path for path, kind in mounts.items() if kind is Mount.SHOWN]


def _is_shown_non_folder(path: Path, mounts: dict[Path, Mount]) -> bool:
    if mounts.get(path, _enclosing(path, mounts)[1]) is not Mount.SHOWN:
        return False
    return os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path))


def _overlap(path: Path, others: Iterable[Path]) -> Path | None:
    return next((other for other in others if path.is_relative_to(other) or other.is_relative_to(path)), None)


def _steps(layout: Layout) -> list[tuple[tuple[str, ...], Path]]:
    """bubblewrap's arguments for each path, less the sources that differ between sandboxes."""
    steps: dict[Path, tuple[str, ...]] = {Path("/proc"): ("--dir",), Path("/dev"): ("--dir",)}
    for path, kind in layout.mounts.items():
        steps[path] = {
            Mount.SHOWN: ("--ro-bind", str(path)),
            Mount.EMPTY: ("--tmpfs",),
            Mount.WRITABLE: ("--bind",),
        }[kind]
    for path, shared in layout.shared.items():
        steps[path] = ("--bind" if shared.writable else "--ro-bind", str(shared.path))
    steps.update({path: ("--symlink", target) for path, target in (layout.links | _made_up_links()).items()})
    for path in (*layout.small_files, *_made_up_files()):
        steps[path] = ("--perms", "0755" if path.parent.name == "bin" else "0644", "--file")
    # Left to itself, bubblewrap would create these with mode 0700.
    for parent in {parent for path in steps for parent in _parents_of(path)}:
        steps.setdefault(parent, ("--perms", "0755", "--dir"))
    del steps[ROOT]
    sealing = [(("--remount-ro",), path) for path, kind in layout.mounts.items() if kind is Mount.EMPTY]
    return [*((steps[path], path) for path in sorted(steps)), *sealing]

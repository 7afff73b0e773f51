"""The system that a sandbox finds: what it borrows from the host, and the few files made up for it."""

import functools
import importlib.util
import marshal
import os
import pwd
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

USER = "sandbox"
UID = 1000
HOME = Path("/home/sandbox")
RUNTIME = Path("/run/lemans")
"""Holds the command server, and a virtual environment whose `python` has the harness's packages."""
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
def system_paths() -> tuple[Path, ...]:
    directories = [Path("/", name) for name in _SYSTEM_DIRECTORIES]
    settings = [path for pattern in _ETC_PATTERNS for path in sorted(Path("/etc").glob(pattern))]
    return tuple(path for path in directories + settings if path.exists())


@functools.cache
def python_paths() -> tuple[Path, ...]:
    parts = [Path(prefix, part) for prefix in (sys.base_prefix, sys.prefix) for part in _PREFIX_PARTS]
    return (*(path for path in parts if path.exists()), *package_directories(), Path(sys.executable), _interpreter())


def private_paths() -> list[Path]:
    """The user's home, and the one place in /usr where tools keep their tokens."""
    homes = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    # A service account may have /bin or /usr/sbin for a home.
    return [
        *(Path(home) for home in homes if os.path.isabs(home) and home not in SYSTEM_PATH and os.path.isdir(home)),
        *filter(Path.is_dir, [Path("/usr/local/etc")]),
    ]


def find_tool(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join(SYSTEM_PATH))


def base_environment(host_paths: Iterable[Path]) -> dict[str, str]:
    """No folder on PATH is writable, so the harness's own commands cannot be replaced."""
    toolchains = [path / "bin" if (path / "bin").is_dir() else path for path in map(Path.resolve, host_paths)]
    scripts = [] if f"{sys.prefix}/bin" in SYSTEM_PATH else [f"{sys.prefix}/bin"]
    return {
        "PATH": os.pathsep.join(map(str, [RUNTIME / "bin", *toolchains, *scripts, *SYSTEM_PATH])),
        "HOME": str(HOME),
        "USER": USER,
        "LOGNAME": USER,
        "LANG": "C.UTF-8",
    }


@functools.cache
def made_up_files() -> Mapping[Path, str | bytes]:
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


def _compiled(source: Path) -> bytes:
    """A .pyc file, so that each sandbox need not compile the source anew. It runs the same Python as we do."""
    code = compile(source.read_bytes(), source.name, "exec")
    return importlib.util.MAGIC_NUMBER.ljust(16, b"\0") + marshal.dumps(code)


def made_up_links() -> dict[Path, str]:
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

"""Turns a layout into a bubblewrap command line, using no flag newer than bubblewrap 0.6."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.local.layout import ROOT, Layout, Mount, parents_of
from pytest_lemans.sandboxes.local.system import RUNTIME, SERVER, UID, USER, find_tool, made_up_files, made_up_links

UNPRIVILEGED_ID = 65530
"""The real uid and gid of root's sandboxes. Distributions leave it unassigned, and containers still map it."""

_ETC = Path("/etc")
_STAGE = "/tmp/sandbox"
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install",
    "dnf": "sudo dnf install",
    "pacman": "sudo pacman -S",
    "zypper": "sudo zypper install",
    "apk": "sudo apk add",
}
_CONFINEMENT = (
    *("--unshare-all", "--unshare-user", "--uid", str(UID), "--gid", str(UID), "--hostname", USER),
    *("--cap-drop", "ALL", "--new-session", "--as-pid-1", "--clearenv", "--chdir", "/"),
)
_DEVICES = ("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--remount-ro", "/dev")


def find_bwrap() -> str:
    return os.path.abspath(_require(shutil.which("bwrap"), "bubblewrap (bwrap)", "bubblewrap"))


@contextmanager
def server_command(layout: Layout, scratch: Path, control: int) -> Iterator[tuple[list[str], list[int]]]:
    """Fill `scratch`. Yield the command that runs the server on the socket `control`, and the descriptors it needs."""
    _make_writable_folders(layout, scratch / "writable", UNPRIVILEGED_ID if os.geteuid() == 0 else -1)
    with ExitStack() as stack:
        # Copying a small file in is far cheaper than mounting it.
        files = {
            path: stack.enter_context(open(path, "rb")).fileno()
            for path, kind in layout.mounts.items()
            if kind is Mount.SHOWN and _ETC in parents_of(path) and path.is_file()
        }
        for path, text in made_up_files().items():
            file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            file.write(os.fsencode(text))
            file.seek(0)
            files[path] = file.fileno()
        yield _command(layout, scratch, files, control), [control, *files.values()]


def explain_failure(message: str) -> str:
    """Add the fix to what a sandbox said when it failed to start."""
    if "Unknown option" in message:
        return f"{message}\nThe local backend needs bubblewrap 0.6 or newer. Upgrade it."
    if not any(sign in message for sign in ("namespace", "uid map", "RTM_NEW", "mount proc", "/ slave", "pivot_root")):
        return message
    return (
        f"{message}\nbubblewrap may not create namespaces on this machine.\n"
        "On Ubuntu 24.04 and later, AppArmor forbids it. Allow it with:\n"
        "  sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0\n"
        "Elsewhere, the sysctls user.max_user_namespaces and kernel.unprivileged_userns_clone must not be 0, "
        "and a container must run with --privileged."
    )


def _command(layout: Layout, scratch: Path, files: Mapping[Path, int], control: int) -> list[str]:
    bwrap = find_bwrap()
    bash = _require(find_tool("bash"), "bash", "bash")
    server = ["--", str(RUNTIME / "bin/python"), "-I", "-S", str(SERVER), str(control), bash]
    if os.geteuid() != 0:
        return [bwrap, *_CONFINEMENT, *_mount_arguments(layout, scratch, files, ""), *_DEVICES, *server]
    # Root without capabilities still owns /etc/shadow and the kernel's settings, so the real uid must change. That
    # uid cannot reach a Python in root's home, so a first bubblewrap assembles the files while it is still root.
    setpriv = _require(find_tool("setpriv"), "setpriv when run as root", "util-linux")
    return [
        *(bwrap, *_launcher_mounts(bwrap), "--tmpfs", _STAGE),
        *_mount_arguments(layout, scratch, files, _STAGE),
        *("--", setpriv, f"--reuid={UNPRIVILEGED_ID}", f"--regid={UNPRIVILEGED_ID}", "--clear-groups"),
        *(bwrap, *_CONFINEMENT, "--bind", _STAGE, "/", *_DEVICES, *server),
    ]


def _launcher_mounts(bwrap: str) -> list[str]:
    """Just enough to start the second bubblewrap. Binding all of / fails when some mount, a container's, goes away."""
    arguments = ["--perms", "0755", "--dir", "/etc", "--perms", "0755", "--dir", "/tmp"]
    arguments += ["--bind", "/proc", "/proc", "--dev", "/dev"]
    for path in ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/nix/store"):
        arguments += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
    if not bwrap.startswith(("/usr/", "/bin/", "/nix/store/")):
        # One from conda has its libraries beside it.
        prefix = Path(bwrap).parent.parent
        for parent in reversed(Path(bwrap).parents[1:-1]):
            arguments += ["--perms", "0755", "--dir", str(parent)]
        for folder in {Path(bwrap).parent, prefix / "lib"} - {Path("/lib")}:
            arguments += ["--ro-bind-try", str(folder), str(folder)]
    return arguments


def _require(found: str | None, what: str, package: str) -> str:
    if found:
        return found
    install = next((line for tool, line in _INSTALL_COMMANDS.items() if find_tool(tool)), _INSTALL_COMMANDS["apt-get"])
    raise ConfigError(f"The local backend needs {what}, which is not installed. Install it with: {install} {package}")


def _make_writable_folders(layout: Layout, base: Path, owner: int) -> None:
    for path in sorted({part for folder in layout.folders for part in (folder, *parents_of(folder))}):
        folder = f"{base}{path}"
        os.mkdir(folder)
        os.chmod(folder, 0o755)
        os.chown(folder, owner, owner)


def _mount_arguments(layout: Layout, scratch: Path, files: Mapping[Path, int], stage: str) -> list[str]:
    steps: dict[Path, tuple[str, ...]] = {Path("/proc"): ("--dir",), Path("/dev"): ("--dir",)}
    for path, kind in layout.mounts.items():
        steps[path] = {
            Mount.SHOWN: ("--ro-bind", str(path)),
            Mount.EMPTY: ("--tmpfs",),
            Mount.WRITABLE: ("--bind", f"{scratch}/writable{path}"),
        }[kind]
    steps.update({path: ("--symlink", target) for path, target in (layout.links | made_up_links()).items()})
    for path, descriptor in files.items():
        steps[path] = ("--perms", "0755" if path.parent.name == "bin" else "0644", "--file", str(descriptor))
    # Left to itself, bubblewrap would create these with mode 0700.
    for parent in {parent for path in steps for parent in parents_of(path)}:
        steps.setdefault(parent, ("--perms", "0755", "--dir"))
    del steps[ROOT]
    arguments = [argument for path in sorted(steps) for argument in (*steps[path], f"{stage}{path}")]
    for path, kind in layout.mounts.items():
        if kind is Mount.EMPTY:
            arguments += ["--remount-ro", f"{stage}{path}"]
    return arguments

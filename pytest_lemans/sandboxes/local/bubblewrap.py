"""Turns a layout into a bubblewrap command line, using no flag newer than bubblewrap 0.6."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.local.layout import ROOT, Layout, Mount
from pytest_lemans.sandboxes.local.system import RUNTIME, UID, USER, find_tool, made_up_files, made_up_links

UNPRIVILEGED_ID = 65530
"""The real uid and gid of root's sandboxes. Distributions leave it unassigned, and containers still map it."""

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


def prepare(layout: Layout, scratch: Path, control: int) -> list[str]:
    """Fill `scratch`, and return the command that runs the server on the socket `control`."""
    bwrap = find_bwrap()
    bash = _require(find_tool("bash"), "bash", "bash")
    server = ["--", str(RUNTIME / "bin/python"), "-I", "-S", str(RUNTIME / "server.py"), str(control), bash]
    as_root = os.geteuid() == 0
    _make_writable_folders(layout, scratch / "writable", UNPRIVILEGED_ID if as_root else -1)
    own = _make_read_only_files(scratch / "read-only")
    if not as_root:
        return [bwrap, *_CONFINEMENT, *_mount_arguments(layout, scratch, own, ""), *_DEVICES, *server]
    # Root without capabilities still owns /etc/shadow and the kernel's settings, so the real uid must change. That
    # uid cannot reach a Python in root's home, so a first bubblewrap assembles the files while it is still root.
    setpriv = _require(find_tool("setpriv"), "setpriv when run as root", "util-linux")
    return [
        *(bwrap, "--dev-bind", "/", "/", "--tmpfs", "/tmp", "--tmpfs", _STAGE),
        *_mount_arguments(layout, scratch, own, _STAGE),
        *("--", setpriv, f"--reuid={UNPRIVILEGED_ID}", f"--regid={UNPRIVILEGED_ID}", "--clear-groups"),
        *(bwrap, *_CONFINEMENT, "--bind", _STAGE, "/", *_DEVICES, *server),
    ]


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


def _require(found: str | None, what: str, package: str) -> str:
    if found:
        return found
    install = next((line for tool, line in _INSTALL_COMMANDS.items() if find_tool(tool)), _INSTALL_COMMANDS["apt-get"])
    raise ConfigError(f"The local backend needs {what}, which is not installed. Install it with: {install} {package}")


def _make_writable_folders(layout: Layout, base: Path, owner: int) -> None:
    for path in sorted({part for folder in layout.folders for part in (folder, *folder.parents)}):
        folder = f"{base}{path}"
        os.mkdir(folder)
        os.chmod(folder, 0o755)
        os.chown(folder, owner, owner)


def _make_read_only_files(base: Path) -> list[Path]:
    """Return the paths to mount from `base`. Modes are set outright, since the umask may shut others out."""
    files, links = made_up_files(), made_up_links()
    for parent in sorted({parent for path in (*files, *links) for parent in path.parents}):
        os.mkdir(f"{base}{parent}")
        os.chmod(f"{base}{parent}", 0o755)
    for path, text in files.items():
        Path(f"{base}{path}").write_text(text, encoding="utf-8")
        os.chmod(f"{base}{path}", 0o644)
    for path, target in links.items():
        os.symlink(target, f"{base}{path}")
    return [RUNTIME, *(path for path in files if not path.is_relative_to(RUNTIME))]


def _mount_arguments(layout: Layout, scratch: Path, own: Sequence[Path], stage: str) -> list[str]:
    steps: dict[Path, tuple[str, ...]] = {Path("/proc"): ("--dir",), Path("/dev"): ("--dir",)}
    for path, kind in layout.mounts.items():
        steps[path] = {
            Mount.SHOWN: ("--ro-bind", str(path)),
            Mount.EMPTY: ("--tmpfs",),
            Mount.WRITABLE: ("--bind", f"{scratch}/writable{path}"),
        }[kind]
    steps.update({path: ("--symlink", target) for path, target in layout.links.items()})
    steps.update({path: ("--ro-bind", f"{scratch}/read-only{path}") for path in own})
    # Left to itself, bubblewrap would create these with mode 0700.
    for parent in {parent for path in steps for parent in path.parents}:
        steps.setdefault(parent, ("--perms", "0755", "--dir"))
    del steps[ROOT]
    arguments = [argument for path in sorted(steps) for argument in (*steps[path], f"{stage}{path}")]
    for path, kind in layout.mounts.items():
        if kind is Mount.EMPTY:
            arguments += ["--remount-ro", f"{stage}{path}"]
    return arguments

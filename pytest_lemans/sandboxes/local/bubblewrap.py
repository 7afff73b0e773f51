"""Turns a layout into a bubblewrap command line, using no flag newer than bubblewrap 0.6."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.local.mounts import RUNTIME, SERVER, SYSTEM_PATH, UID, USER, Layout, written_files

_UNPRIVILEGED_ID = 65530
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


@contextmanager
def server_command(
    layout: Layout, scratch: Path, control: int, network: tuple[str, str] | None = None
) -> Iterator[tuple[list[str], list[int]]]:
    """Fill `scratch`. Yield the command that runs the server on the socket `control`, and the descriptors it needs.

    `network` has the paths of a network namespace to run in, and of the user namespace that owns it.
    """
    _make_writable_folders(layout, scratch / "writable", _UNPRIVILEGED_ID if os.geteuid() == 0 else -1)
    with ExitStack() as stack:
        files = {}
        for path, source in ({path: path for path in layout.small_files} | written_files()).items():
            files[path] = os.open(source, os.O_RDONLY)
            stack.callback(os.close, files[path])
        command = _command(layout, scratch, files, control, [*_CONFINEMENT, *(["--share-net"] if network else [])])
        yield [*(_entering(*network) if network else ()), *command], [control, *files.values()]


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


def _command(
    layout: Layout, scratch: Path, files: Mapping[Path, int], control: int, confinement: list[str]
) -> list[str]:
    bwrap = find_bwrap()
    bash = _require(_find_tool("bash"), "bash", "bash")
    server = ["--", str(RUNTIME / "bin/python"), "-I", "-S", str(SERVER), str(control), bash]
    if os.geteuid() != 0:
        return [bwrap, *confinement, *_mount_arguments(layout, scratch, files, ""), *_DEVICES, *server]
    # Root without capabilities still owns /etc/shadow and the kernel's settings, so the real uid must change. That
    # uid cannot reach a Python in root's home, so a first bubblewrap assembles the files while it is still root.
    setpriv = _require(_find_tool("setpriv"), "setpriv when run as root", "util-linux")
    return [
        *(bwrap, *_launcher_mounts(bwrap), "--tmpfs", _STAGE),
        *_mount_arguments(layout, scratch, files, _STAGE),
        *("--", setpriv, f"--reuid={_UNPRIVILEGED_ID}", f"--regid={_UNPRIVILEGED_ID}", "--clear-groups"),
        *(bwrap, *confinement, "--bind", _STAGE, "/", *_DEVICES, *server),
    ]


def _entering(network: str, owner: str) -> list[str]:
    """An ordinary user may enter a network only from the user namespace that owns it."""
    nsenter = _require(_find_tool("nsenter"), "nsenter", "util-linux")
    return [nsenter, f"--net={network}", *([f"--user={owner}", "--preserve-credentials"] if os.geteuid() else []), "--"]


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
    install = next((line for tool, line in _INSTALL_COMMANDS.items() if _find_tool(tool)), _INSTALL_COMMANDS["apt-get"])
    raise ConfigError(f"The local backend needs {what}, which is not installed. Install it with: {install} {package}")


def _make_writable_folders(layout: Layout, base: Path, owner: int) -> None:
    for path in layout.all_folders:
        folder = f"{base}{path}"
        os.mkdir(folder)
        os.chmod(folder, 0o755)
        os.chown(folder, owner, owner)
    for shared in layout.shared.values():
        if shared.writable:
            shared.path.mkdir()
            os.chown(shared.path, owner, owner)


def _mount_arguments(layout: Layout, scratch: Path, files: Mapping[Path, int], stage: str) -> list[str]:
    arguments: list[str] = []
    for step, path in layout.steps:
        if step == ("--bind",):
            arguments += [*step, f"{scratch}/writable{path}"]
        else:
            arguments += [*step, str(files[path])] if step[-1] == "--file" else step
        arguments.append(f"{stage}{path}")
    return arguments


def _find_tool(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join(SYSTEM_PATH))

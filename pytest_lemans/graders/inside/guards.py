"""Keeps the agent's modules and processes away from the grader.

This loads before `site`, which may put the workdir on the path, so it imports little.
"""

from __future__ import annotations

import ast
import contextlib
import os
import signal
import sys
from importlib import machinery
from opcode import opmap
from types import FrameType, ModuleType
from typing import Iterator

CANARY = "lemans_test_that_must_fail"


def within(path: str, folder: str) -> bool:
    """Whether `path` lies in `folder`, as it is written or once its links are followed."""
    return any(
        (resolve(path) + "/").startswith(resolve(folder).rstrip("/") + "/")
        for resolve in (os.path.abspath, os.path.realpath)
    )


def lineage(path: str) -> list[str]:
    """The folders from the top down to `path`, without the root."""
    names = os.path.realpath(path).split("/")
    return ["/".join(names[:end]) for end in range(2, len(names) + 1)]


# What may be imported from the workdir.

FIXTURE = "submission"
_REQUESTS = ("usefixtures", "getfixturevalue")
INSTALLED = ("site-packages", "dist-packages")
_PYTEST = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "exceptiongroup", "lemans_inside")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def uses_fixture(tests: str) -> bool:
    """Whether any Python file of the tests asks for the fixture, and none defines its own of that name."""
    asked = False
    for folder, subfolders, names in os.walk(tests):
        subfolders[:] = [name for name in subfolders if name != ".lemans"]
        for name in names:
            for node in _nodes(os.path.join(folder, name)) if name.endswith(".py") else ():
                if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    takes = any(argument.arg == FIXTURE for argument in (*node.args.args, *node.args.kwonlyargs))
                    if node.name == FIXTURE and node.decorator_list and not takes:
                        return False
                    asked |= takes
                elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _REQUESTS:
                    asked |= any(isinstance(name, ast.Constant) and name.value == FIXTURE for name in node.args)
    return asked


def _nodes(path: str) -> list[ast.AST]:
    try:
        with open(path, "rb") as file:
            source = file.read()
        return list(ast.walk(ast.parse(source))) if FIXTURE.encode() in source else []
    except (OSError, SyntaxError, ValueError):
        return []


def guard_workdir(workdir: str, closed: bool) -> None:
    """Nothing is imported from a closed workdir. From an open one, nothing that Python or pytest itself asks for."""

    class Finder(machinery.FileFinder):
        def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
            if closed or ("." not in fullname and _asked_by_the_machinery(sys._getframe(1), workdir)):
                return None
            return super().find_spec(fullname, target)

    def hook(path: str) -> Finder:
        if within(path, workdir) and not within(path, _STANDARD_LIBRARY) and not within(path, os.environ["TESTS"]):
            installed = any(name in INSTALLED for name in path.split("/"))
            if closed or (os.path.isdir(path) and not installed):
                return Finder(path, *_LOADERS)
        raise ImportError

    sys.path_hooks.insert(0, hook)


def _asked_by_the_machinery(frame: FrameType, workdir: str) -> bool:
    """True of their own import statements, but not of a name that the tests gave them, as to `mock.patch`."""
    while frame.f_back and (frame.f_code.co_filename.startswith("<frozen importlib") or _is_finder(frame)):
        frame = frame.f_back
    if frame.f_code.co_code[frame.f_lasti] != opmap["IMPORT_NAME"]:
        return False
    file = str(frame.f_globals.get("__file__", ""))
    installed = any(name in INSTALLED for name in file.split("/"))
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _PYTEST:
        return installed or not within(file, workdir)
    return not installed and (frame.f_code.co_filename.startswith("<frozen") or within(file, _STANDARD_LIBRARY))


def _is_finder(frame: FrameType) -> bool:
    return frame.f_code.co_name == "find_spec"


def open_workdir(workdir: str) -> None:
    # Isolated mode ignores PYTHONPATH, which an image may need to find the project.
    project = [workdir, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    installed = (index for index, path in enumerate(sys.path) if path.endswith(INSTALLED))
    after_standard_library = next(installed, len(sys.path))
    sys.path[after_standard_library:after_standard_library] = project


# What Linux offers for finding and binding processes.

SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVILEGES = 36, 38


def prctl(option: int, value: int) -> None:
    """Raises ImportError on a Python that was built without ctypes."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")


def statuses() -> Iterator[tuple[int, dict[bytes, list[bytes]]]]:
    """Each process, with the fields of its /proc/PID/status."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/status", "rb") as file:
                lines = [line.split() for line in file]
        except OSError:
            continue
        if lines:
            yield int(name), {words[0].rstrip(b":"): words[1:] for words in lines if words}


def children(parent: int) -> list[int]:
    return [pid for pid, status in statuses() if int(status[b"PPid"][0]) == parent]


def end_descendants() -> None:
    """A subreaper inherits the children of each process that it kills, until there are none."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in children(os.getpid()):
                os.kill(pid, signal.SIGKILL)

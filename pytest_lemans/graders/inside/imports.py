"""Decides what may be imported from the workdir. This loads before `site`, which may put the workdir on the path."""

from __future__ import annotations

import ast
import os
import sys
from importlib import machinery
from opcode import opmap
from types import FrameType, ModuleType

from .paths import within

FIXTURE = "submission"
_REQUESTS = ("usefixtures", "getfixturevalue")
_INSTALLED = ("site-packages", "dist-packages")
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
            installed = any(name in _INSTALLED for name in path.split("/"))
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
    installed = any(name in _INSTALLED for name in file.split("/"))
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _PYTEST:
        return installed or not within(file, workdir)
    return not installed and (frame.f_code.co_filename.startswith("<frozen") or within(file, _STANDARD_LIBRARY))


def _is_finder(frame: FrameType) -> bool:
    return frame.f_code.co_name == "find_spec"


def open_workdir(workdir: str) -> None:
    # Isolated mode ignores PYTHONPATH, which an image may need to find the project.
    project = [workdir, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    installed = (index for index, path in enumerate(sys.path) if path.endswith(_INSTALLED))
    after_standard_library = next(installed, len(sys.path))
    sys.path[after_standard_library:after_standard_library] = project

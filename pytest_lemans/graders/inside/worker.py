"""The first process of a confinement: it carries out one request. Nothing that it answers is trusted."""

from __future__ import annotations

import os
import stat
import sys

from . import plain

# Importing typing would slow every call down.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def main(request_descriptor: int, ready: int, reply: int) -> NoReturn:
    with open(request_descriptor, "rb") as file:
        request: Any = plain.decode(file.read())
    # Process 1 of a namespace ignores most signals, so the agent's code runs in a child.
    child = os.fork()
    if child:
        os.close(ready)
        while (ended := os.wait())[0] != child:
            pass
        os._exit(os.WEXITSTATUS(ended[1]) if os.WIFEXITED(ended[1]) else 128 + os.WTERMSIG(ended[1]))
    os.write(ready, b"!")
    os.close(ready)
    os.set_inheritable(reply, False)
    _answer(request, reply)


def _answer(request: Any, reply: int) -> NoReturn:
    action, workdir, environment, details = request
    pid = os.getpid()
    try:
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(workdir)
        answer = plain.encode((True, _ACTIONS[action](*details)))
    except BaseException as error:
        answer = plain.encode((False, (type(error).__name__, str(error)[:10_000])))
        sys.excepthook(type(error), error, error.__traceback__)
    try:
        # The agent's code may fork and return twice.
        if os.getpid() == pid:
            with open(reply, "wb") as file:
                file.write(answer)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def _call(shared: str, module: str, name: str, args: Any, kwargs: Any) -> object:
    sys.path[:0] = [shared, os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv[:] = [module]
    __import__(module)
    function: Any = sys.modules[module]
    for attribute in name.split("."):
        function = getattr(function, attribute)
    return function(*args, **kwargs)


def _run(command: list[str]) -> NoReturn:
    import signal

    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise OSError(f"{path} is not a regular file")
    with open(descriptor, "rb") as file:
        return file.read(plain.MAX_BYTES)


_ACTIONS: dict[str, Any] = {"call": _call, "run": _run, "read": _read, "probe": lambda: None}

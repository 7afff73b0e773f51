"""The first process of a confinement: it carries out one request. Nothing that it answers is trusted.

Every confined call loads this file, so it imports next to nothing.
"""

from __future__ import annotations

import os
import stat
import sys

# Importing typing would slow every call down.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def main(request_descriptor: int, ready: int, reply: int) -> NoReturn:
    with open(request_descriptor, "rb") as file:
        request: Any = decode(file.read())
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
        answer = encode((True, _ACTIONS[action](*details)))
    except BaseException as error:
        answer = encode((False, (type(error).__name__, str(error)[:10_000])))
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
        return file.read(MAX_BYTES)


_ACTIONS: dict[str, Any] = {"call": _call, "run": _run, "read": _read, "probe": lambda: None}


# Plain values as bytes. Decoding builds built-in values only, so no code crosses with them.

MAX_BYTES = 16 * 1024 * 1024
MAX_VALUES = 1_000_000
MAX_DEPTH = 100

_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_COLLECTIONS: dict[bytes, type] = {b"l": list, b"t": tuple, b"e": set, b"z": frozenset}
_HEADER = 5
_TOO_LARGE = f"a value may hold {MAX_BYTES >> 20} MB, {MAX_VALUES:,} parts and {MAX_DEPTH} levels"


class NotPlain(ValueError):
    pass


def encode(value: object) -> bytes:
    """An instance of a subclass is reduced to the built-in value that it holds."""
    data = bytearray()
    count = 0

    def put(tag: bytes, body: bytes) -> None:
        if len(data) + _HEADER + len(body) > MAX_BYTES:
            raise NotPlain(_TOO_LARGE)
        data.extend(tag + len(body).to_bytes(4, "big") + body)

    def put_parts(tag: bytes, parts: list[object], depth: int) -> None:
        data.extend(tag + len(parts).to_bytes(4, "big"))
        for part in parts:
            add(part, depth + 1)

    def add(value: object, depth: int) -> None:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise NotPlain(_TOO_LARGE)
        if value is None or value is True or value is False:
            put(b"N" if value is None else b"T" if value else b"F", b"")
        elif isinstance(value, int):
            put(b"i", int.to_bytes(value, int.bit_length(value) // 8 + 1, "big", signed=True))
        elif isinstance(value, float):
            put(b"f", float.hex(value).encode())
        elif isinstance(value, str):
            put(b"s", str.encode(value, "utf-8", "surrogatepass"))
        elif isinstance(value, bytes):
            put(b"b", bytes(memoryview(value)))
        elif isinstance(value, dict):
            put_parts(b"d", [part for pair in value.items() for part in pair], depth)
        else:
            tag = next((tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)
            if tag is None:
                raise NotPlain(f"an object of the class {type(value).__name__} is not a plain value")
            put_parts(tag, list(value), depth)  # type: ignore[call-overload]

    add(value, 0)
    return bytes(data)


def decode(data: bytes) -> object:
    position = count = 0

    def take(size: int) -> bytes:
        nonlocal position
        position += size
        if position > len(data):
            raise NotPlain("the value is cut short")
        return data[position - size : position]

    def read(depth: int) -> object:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise NotPlain(_TOO_LARGE)
        tag, size = take(1), int.from_bytes(take(4), "big")
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag == b"i":
            return int.from_bytes(take(size), "big", signed=True)
        if tag == b"f":
            return float.fromhex(take(size).decode())
        if tag == b"s":
            return take(size).decode("utf-8", "surrogatepass")
        if tag == b"b":
            return take(size)
        if tag == b"d":
            return {read(depth + 1): read(depth + 1) for _ in range(size // 2)}
        return _COLLECTIONS[tag]([read(depth + 1) for _ in range(size)])

    try:
        value = read(0)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise NotPlain(f"the value is malformed: {error}") from None
    if position != len(data):
        raise NotPlain("other data follows the value")
    return value

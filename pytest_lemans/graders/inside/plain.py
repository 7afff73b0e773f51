"""Plain values as bytes. Decoding builds built-in values only, so no code crosses with them.

Every confined call loads this file, so it imports nothing.
"""

MAX_BYTES = 16 * 1024 * 1024
MAX_VALUES = 1_000_000
MAX_DEPTH = 100

_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_COLLECTIONS: "dict[bytes, type]" = {b"l": list, b"t": tuple, b"e": set, b"z": frozenset}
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

    def put_parts(tag: bytes, parts: "list[object]", depth: int) -> None:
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

"""Collects a command's output in bounded memory."""

import codecs

OUTPUT_LIMIT = 200_000

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class OutputBuffer:
    """Keeps the first and last half of `limit` bytes, and decodes only at the end so that no character is split."""

    def __init__(self, limit: int = OUTPUT_LIMIT) -> None:
        self._head_limit = limit // 2
        self._tail_limit = limit - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def write(self, chunk: bytes) -> None:
        self._size += len(chunk)
        room = self._head_limit - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: -self._tail_limit]

    def text(self) -> str:
        if self._size == len(self._head) + len(self._tail):
            return (self._head + self._tail).decode(errors="replace")
        # A character that the cut runs through counts as omitted.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        head = decoder.decode(self._head)
        unfinished, _ = decoder.getstate()
        tail = self._tail[:3].lstrip(_CONTINUATION_BYTES) + self._tail[3:]
        omitted = self._size - len(self._head) + len(unfinished) - len(tail)
        return f"{head}\n[... {omitted} bytes omitted ...]\n{tail.decode(errors='replace')}"

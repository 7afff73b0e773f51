"""Tar streams that no honest backend would send, fed to the host's readers."""

import io
import tarfile
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.archive import MEGABYTE, fetch_files

END = bytes(1024)


class Sending:
    def __init__(self, stream):
        self.stream = stream

    def download(self, directory, archive, *, limit):
        archive.write(self.stream)


def entry(name, content=b"", format=tarfile.GNU_FORMAT, **fields):
    header = tarfile.TarInfo(name)
    for field, value in {"size": len(content), **fields}.items():
        setattr(header, field, value)
    return header.tobuf(format) + content + bytes(-len(content) % 512)


def extended(**headers):
    return entry("a", b"x", tarfile.PAX_FORMAT, pax_headers={key.replace("_", "."): v for key, v in headers.items()})


def read(stream):
    return fetch_files(Sending(stream), "/logs", limit=64 * MEGABYTE)


REWARD = entry("reward.txt", b"1")
ON_DISK = entry("padding", bytes(5 * MEGABYTE))
DAMAGED = {
    "empty": b"",
    "noise": b"\x1b[2J" * 999,
    "no end": REWARD,
    "cut in a header": REWARD + entry("checks.json", b"{}")[:100],
    "cut in a file": REWARD + entry("checks.json", bytes(2000))[:1000],
    "a bad checksum hides a file": REWARD + b"X" + entry("checks.json", b"{}")[1:] + END,
    "negative size": REWARD + entry("a", size=-512) + END,
    "negative extended size": REWARD + extended(size="-1536") + END,
    "huge file": ON_DISK + entry("a", size=2**39) + END,
    "absurd file": REWARD + entry("a", size=2**80) + END,
    "huge name": ON_DISK + entry("a", size=2**39, type=tarfile.GNUTYPE_LONGNAME) + END,
    "huge extension": ON_DISK + entry("a", size=2**70, type=tarfile.XHDTYPE) + END,
    "endless extensions": entry("a", b"b", type=tarfile.GNUTYPE_LONGNAME) * 3000 + REWARD + END,
    "bad sparse map": extended(GNU_sparse_map="x,y") + END,
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_a_damaged_stream_is_a_transfer_error(fault):
    with pytest.raises(TransferError, match="arrived damaged"):
        read(DAMAGED[fault])


def test_chained_extensions_are_refused_long_before_the_stack_runs_out():
    name = entry("a", b"b", type=tarfile.GNUTYPE_LONGNAME)
    assert read((name * 3 + REWARD) * 20 + END) == {"b": b"1"}
    with pytest.raises(TransferError, match="too many headers"):
        read(name * 20 + REWARD + END)


def test_only_plain_files_inside_the_folder_are_read():
    kinds = [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE]
    stream = b"".join(entry(f"kind{kind}", type=kind, linkname="reward.txt") for kind in kinds)
    stream += b"".join(entry(name, b"x") for name in ("/absolute", "../up", "a/../../up", "."))
    stream += extended(GNU_sparse_map="0,1", GNU_sparse_size=str(2**39))
    assert read(stream + REWARD + END) == {"reward.txt": b"1"}


def test_countless_entries_are_not_held_in_memory():
    sandbox = Sending(entry("folder", type=tarfile.DIRTYPE) * 10_000 + REWARD + END)
    sandbox.download = lambda _, archive, limit: (archive.rollover(), archive.write(sandbox.stream))
    tracemalloc.start()
    try:
        assert fetch_files(sandbox, "/logs", limit=64 * MEGABYTE) == {"reward.txt": b"1"}
        assert tracemalloc.get_traced_memory()[1] < 2 * MEGABYTE
    finally:
        tracemalloc.stop()


@given(st.dictionaries(st.integers(0, 2559), st.integers(0, 255), max_size=8))
def test_no_corruption_raises_anything_else(changes):
    stream = io.BytesIO(extended(path="b", size="1", mtime="1.5") + REWARD + END)
    for position, byte in changes.items():
        stream.getbuffer()[position] = byte
    with suppress(TransferError):
        assert len(read(stream.getvalue())) <= 2

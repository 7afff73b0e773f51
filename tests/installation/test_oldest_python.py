"""Debian 12 keeps Python 3.11.2, which lacks what later 3.11 releases added to tarfile."""

import io
import tarfile

from pytest_lemans.sandboxes.archive import repack


def test_a_download_is_repacked_without_tarinfo_replace(monkeypatch):
    monkeypatch.delattr(tarfile.TarInfo, "replace", raising=False)
    source, target = io.BytesIO(), io.BytesIO()
    file, link = tarfile.TarInfo("./a"), tarfile.TarInfo("./b")
    file.size = 2
    link.type, link.linkname = tarfile.LNKTYPE, "./a"
    with tarfile.open(fileobj=source, mode="w") as archive:
        archive.addfile(file, io.BytesIO(b"hi"))
        archive.addfile(link)
    source.seek(0)

    repack(source, target, "/app", 1 << 20)

    with tarfile.open(fileobj=io.BytesIO(target.getvalue())) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == {"a": b"hi", "b": b"hi"}

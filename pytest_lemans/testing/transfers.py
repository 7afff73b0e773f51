"""How files enter and leave a sandbox."""

import io
import random
import tarfile

import pytest

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, Sandbox
from pytest_lemans.testing.helpers import downloaded, output_of, tar_of


class TransferChecks:
    def test_the_harness_directories_are_writable(self, sandbox: Sandbox) -> None:
        for directory in HARNESS_DIRECTORIES:
            sandbox.upload(tar_of(("a", b"1", {})), directory)
            assert output_of(sandbox, f"cd {directory} && echo 2 >>a && cat a") == "12\n"

    def test_a_round_trip_keeps_content_modes_links_and_empty_folders(self, sandbox: Sandbox) -> None:
        binary = random.Random(0).randbytes(1_000_000)
        odd_name = "-a 'b'\n€\\t" + "x" * 120
        directory = "/app/new 'folder'/$deep"
        members: tuple[tuple[str, bytes, dict[str, object]], ...] = (
            ("bin/run", b"#!/bin/sh\necho ran\n", {"mode": 0o775, "uid": 4321}),
            (".data", binary, {"mode": 0o600}),
            (odd_name, b"odd", {}),
            ("empty", b"", {"type": tarfile.DIRTYPE, "mode": 0o750}),
            ("link", b"", {"type": tarfile.SYMTYPE, "linkname": "/etc"}),
        )
        sandbox.upload(tar_of(*members), directory)
        assert output_of(sandbox, "bin/run", cwd=directory) == "ran\n"

        found = downloaded(sandbox, directory)
        assert set(found) == {"bin", *(name for name, _, _ in members)}
        assert (found[".data"][1], found[odd_name][1]) == (binary, b"odd")
        assert [found[name][0].mode for name in ("bin/run", ".data", "empty")] == [0o775, 0o600, 0o750]
        assert found["empty"][0].isdir()
        assert found["link"][0].linkname == "/etc"

    def test_an_empty_folder_makes_an_empty_archive_and_back(self, sandbox: Sandbox) -> None:
        sandbox.upload(tar_of(), "/app/empty")
        assert downloaded(sandbox, "/app/empty") == {}

    def test_a_refused_transfer_leaves_the_sandbox_working(self, sandbox: Sandbox) -> None:
        output_of(sandbox, "mkdir -p real/inner big; touch file; ln -s real link; truncate -s 10G big/sparse")
        for directory in ("/app/missing", "/app/file", "/app/link", "/app/link/", "/app/link/inner"):
            with pytest.raises(TransferError, match=directory.rstrip("/")):
                downloaded(sandbox, directory)
        archive = io.BytesIO()
        with pytest.raises(TransferError, match="limit"):
            sandbox.download("/app/big", archive, limit=100_000)
        assert archive.tell() <= 100_000
        with pytest.raises(TransferError, match="/app/file"):
            sandbox.upload(tar_of(("a", b"", {})), "/app/file")
        with pytest.raises(TransferError):
            sandbox.upload(io.BytesIO(b"not a tar file" * 100), "/app")
        assert set(downloaded(sandbox, "/app/real")) == {"inner"}

"""Tar files into and out of a container through the engine, so that the image needs no tar."""

import tarfile
import time
from collections.abc import Callable, Iterator
from typing import IO

from docker import APIClient
from requests import Response

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.docker.engine import engine_errors
from pytest_lemans.sandboxes.repacking import Bounded, give_to_root, repack
from pytest_lemans.sandboxes.transfer import spool
from pytest_lemans.text import printable, tail

_TIMEOUT = 600.0
_CHUNK = 65536
# The engine's archive also holds the folder itself, and its name before every other.
_ENGINE_OVERHEAD = 65536


class Archives:
    """The SDK's own calls have no deadline, and cannot abandon a download, during which the container is locked."""

    def __init__(self, api: APIClient, container: str, require_not_stopped: Callable[[], None]) -> None:
        self._api = api
        self._url = f"{api.base_url}/v{api.api_version}/containers/{container}/archive"
        self._require_not_stopped = require_not_stopped

    def put(self, archive: IO[bytes], directory: str) -> None:
        failure = f"Cannot copy files into {directory}"
        with spool() as owned_by_root:
            try:
                give_to_root(archive, owned_by_root)
            except tarfile.TarError as error:
                raise TransferError(f"{failure}: the archive is damaged: {error}") from error
            owned_by_root.seek(0)
            chunks = self._in_time(iter(lambda: owned_by_root.read(_CHUNK), b""), failure)
            with engine_errors(f"copying files into {directory}"):
                response = self._api.put(self._url, params={"path": directory}, data=chunks, timeout=_TIMEOUT)
                _require_success(response, failure)

    def get(self, directory: str, archive: IO[bytes], limit: int) -> None:
        failure = f"Cannot copy {directory}"
        too_large = TransferError(f"{failure}: it exceeds the limit of {limit} bytes.")
        query = {"path": f"{directory.rstrip('/')}/."}
        with spool() as received:
            with (
                engine_errors(f"copying {directory}"),
                self._api.get(
                    self._url, params=query, headers={"Accept-Encoding": "identity"}, stream=True, timeout=_TIMEOUT
                ) as response,
            ):
                _require_success(response, failure)
                for chunk in self._in_time(response.iter_content(_CHUNK), failure):
                    received.write(chunk)
                    if received.tell() > limit + _ENGINE_OVERHEAD:
                        raise too_large
            received.seek(0)
            try:
                repack(received, Bounded(archive, limit, too_large))
            except (tarfile.TarError, KeyError) as error:
                raise TransferError(f"{failure}: it arrived damaged: {printable(str(error))}") from error

    def _in_time(self, chunks: Iterator[bytes], failure: str) -> Iterator[bytes]:
        deadline = time.monotonic() + _TIMEOUT
        for chunk in chunks:
            self._require_not_stopped()
            if time.monotonic() > deadline:
                raise TransferError(f"{failure}: it took over {_TIMEOUT:.0f} seconds.")
            yield chunk


def _require_success(response: Response, failure: str) -> None:
    if not response.ok:
        raise TransferError(f"{failure}: {printable(tail(response.text, 500))}")

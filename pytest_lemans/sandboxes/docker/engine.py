"""The connection to the Docker engine, and its failures in the user's terms."""

import functools
import os
import shutil
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound

from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.text import one_line

FRAME_HEADER = struct.Struct("!BxxxI")
"""The engine sends both outputs of a command over one socket, in frames. Each starts with its stream and size."""
STDOUT = 1
API_OF_ENGINE_25 = "1.44"

_SETTINGS = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG")
# The errors of `requests` are OSErrors. Those below it come through as they are while a response is streamed.
_FAILURES = (DockerException, OSError, HTTPException, urllib3.exceptions.HTTPError)
_TIMEOUTS = (TimeoutError, requests.Timeout, urllib3.exceptions.TimeoutError)
_LONGEST_CAUSE = 1000
_IDLE_CONNECTIONS = 32
"""Beyond these, a call makes a connection and closes it. None waits for one."""
_connecting = threading.Lock()


def connect() -> docker.APIClient:
    """The client of the engine that the `docker` command would use. Raises `ConfigError` if none answers."""
    with _connecting:
        return _connect(*map(os.environ.get, _SETTINGS))


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    """Turn a failure of the engine into a `SandboxError`. `doing` is a phrase such as "starting the container"."""
    try:
        yield
    except _FAILURES as error:
        raise SandboxError(f"Docker failed while {doing}: {_describe(error)}") from error


def socket_of(stream: Any) -> Any:
    """For attached streams, the SDK returns a read-only wrapper on a plain connection, and else the socket itself."""
    return getattr(stream, "_sock", stream)


def inspect_image(name: str) -> dict[str, Any] | None:
    api = connect()
    with engine_errors(f"looking for the image {name}"):
        try:
            return dict(api.inspect_image(name))  # type: ignore[no-untyped-call]
        except NotFound:
            return None


@functools.cache
def is_podman(api: docker.APIClient) -> bool:
    with engine_errors("asking the Docker engine for its version"):
        return any("Podman" in part["Name"] for part in api.version().get("Components") or ())


@functools.cache
def _connect(host: str | None, context: str | None, _config: str | None) -> docker.APIClient:
    try:
        # The ssh command knows the user's keys and aliases.
        api: docker.APIClient = docker.from_env(use_ssh_client=True, max_pool_size=_IDLE_CONNECTIONS).api
    except (*_FAILURES, ValueError) as error:
        named = f" at DOCKER_HOST={host}" if host else f" of DOCKER_CONTEXT={context}" if context else ""
        cause = _first_cause(error)
        raise ConfigError(
            f"The Docker engine{named} cannot be reached: {_words(cause)}. {_fix(cause, named)}"
        ) from None
    # Otherwise every call searches the environment for proxies and the home folder for .netrc.
    api.trust_env = not api.base_url.startswith("http+docker:")
    if api.base_url == "http+docker://localhost":
        _share_one_pool(api)
    return api


def _share_one_pool(api: docker.APIClient) -> None:
    """The SDK keeps a pool for each of the last 25 URLs, and closes an older one under the thread that is using it."""
    adapter: Any = api.get_adapter(api.base_url)
    pool = adapter.get_connection(api.base_url)
    adapter.get_connection = lambda url, proxies=None: pool


def _fix(cause: BaseException, named: str) -> str:
    if isinstance(cause, PermissionError):
        return "Join the docker group with `sudo usermod -aG docker $USER` and log in again, or use rootless Docker."
    if not named and not shutil.which("docker"):
        return "Install Docker (https://docs.docker.com/get-docker/), or choose another backend with --lemans-backend."
    start = "Start Docker Desktop, or run `sudo systemctl start docker`"
    return f"{start}, or correct that variable." if named else f"{start}."


def _describe(error: BaseException) -> str:
    if isinstance(error, APIError) and error.explanation:
        return one_line(" ".join(str(error.explanation).split()), _LONGEST_CAUSE)
    cause = _first_cause(error)
    if isinstance(cause, _TIMEOUTS):
        return "the engine did not answer in time. It may be overloaded or paused."
    if isinstance(error, requests.ConnectionError | ConnectionError | HTTPException | urllib3.exceptions.HTTPError):
        return f"the connection to the engine was lost ({_words(cause)}). Check that Docker is still running."
    return _words(error)


def _first_cause(error: BaseException) -> BaseException:
    """`requests` wraps the system's plain words in three layers of its own."""
    while isinstance(earlier := error.__cause__ or error.__context__, _FAILURES):
        error = earlier
    return error


def _words(error: BaseException) -> str:
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__, _LONGEST_CAUSE)

"""The docker backend. The Docker SDK is slow to import, so nothing here loads it before it is used."""

from pytest_lemans.sandboxes.base import required_image
from pytest_lemans.sandboxes.protocol import Leftover, Sandbox, SandboxSpec
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec


class DockerBackend:
    def check(self, spec: SandboxSpec) -> None:
        from pytest_lemans.sandboxes.docker.container import check_engine
        from pytest_lemans.sandboxes.docker.network import check_network

        required_image(spec, "docker")
        check_engine()
        check_network(spec)

    def start(self, spec: SandboxSpec) -> Sandbox:
        from pytest_lemans.sandboxes.docker.sandbox import DockerSandbox

        return DockerSandbox(spec)

    def open_terminal(self, sandbox: Sandbox, spec: TerminalSpec) -> Terminal:
        from pytest_lemans.sandboxes.docker.sandbox import DockerSandbox

        assert isinstance(sandbox, DockerSandbox)
        return sandbox.open_terminal(spec)

    def leftovers(self) -> list[Leftover]:
        from pytest_lemans.sandboxes.docker.container import find_leftovers

        return find_leftovers()

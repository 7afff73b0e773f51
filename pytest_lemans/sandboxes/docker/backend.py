"""The docker backend. The Docker SDK is slow to import, so nothing here loads it before it is used."""

from contextlib import suppress

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.common import required_image
from pytest_lemans.sandboxes.protocol import Capabilities, Granted, Leftover, Machine, Sandbox, SandboxSpec
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec


class DockerBackend:
    capabilities = Capabilities(owns_system=True, shares_folders=True, runs_compose=True)

    def check(self, spec: SandboxSpec) -> None:
        from pytest_lemans.sandboxes.docker.compose_project import project_of
        from pytest_lemans.sandboxes.docker.container import check_engine
        from pytest_lemans.sandboxes.docker.network import check_network

        if not spec.environment.compose:
            required_image(spec, "docker")
        check_engine()
        if spec.environment.compose:
            # A fault in the file is the task's own, and shows when it starts.
            with suppress(SandboxError):
                project_of(spec)
        check_network(spec)

    def start(self, spec: SandboxSpec) -> Sandbox:
        from pytest_lemans.sandboxes.docker.compose import ComposeSandbox
        from pytest_lemans.sandboxes.docker.sandbox import DockerSandbox

        return ComposeSandbox(spec) if spec.environment.compose else DockerSandbox(spec)

    def fingerprint(self, spec: SandboxSpec) -> str:
        from pytest_lemans.sandboxes.docker.compose_stack import images_of
        from pytest_lemans.sandboxes.docker.container import describe_engine
        from pytest_lemans.sandboxes.docker.images import image_for

        images = images_of(spec).values() if spec.environment.compose else [image_for(spec)]
        return f"docker {describe_engine()} {' '.join(images)}"

    def granted(self, spec: SandboxSpec) -> Granted:
        from pytest_lemans.sandboxes.docker.container import grant

        return grant(spec.environment.resources)

    def machine(self) -> Machine:
        from pytest_lemans.sandboxes.docker.container import engine_machine

        return engine_machine()

    def held_images(self) -> dict[str, int]:
        from pytest_lemans.sandboxes.docker.images import image_sizes

        return image_sizes()

    def open_terminal(self, sandbox: Sandbox, spec: TerminalSpec) -> Terminal:
        from pytest_lemans.sandboxes.docker.sandbox import DockerSandbox

        assert isinstance(sandbox, DockerSandbox)
        return sandbox.open_terminal(spec)

    def leftovers(self) -> list[Leftover]:
        from pytest_lemans.sandboxes.docker.container import find_leftovers

        return find_leftovers()

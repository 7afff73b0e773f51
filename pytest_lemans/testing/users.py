"""Commands as a task's users, in the image's workdir. A backend may refuse either, but not ignore it."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from pytest_lemans.bench.task import FROM_IMAGE, EnvironmentSettings, Network, Resources
from pytest_lemans.errors import SandboxError, UnsupportedError
from pytest_lemans.sandboxes.protocol import Sandbox, SandboxSpec
from pytest_lemans.testing.helpers import output_of
from pytest_lemans.testing.subject import BackendUnderTest


class UserChecks:
    def test_the_images_user_and_workdir_are_used_or_refused(
        self, backend_under_test: BackendUnderTest, sandbox_labels: dict[str, str]
    ) -> None:
        with _unless_refused(backend_under_test, sandbox_labels, FROM_IMAGE) as sandbox:
            if sandbox:
                command = "pwd; echo $VALUE >/dev/stderr; touch made"
                assert output_of(sandbox, command, env={"VALUE": "1"}, user=FROM_IMAGE) == "/app\n1\n"

    def test_a_named_user_is_used_or_refused(
        self, backend_under_test: BackendUnderTest, sandbox_labels: dict[str, str]
    ) -> None:
        with _unless_refused(backend_under_test, sandbox_labels, "4321", "no-such-user") as sandbox:
            if sandbox is None:
                return
            with pytest.raises(SandboxError, match="no-such-user"):
                sandbox.exec("true", user="no-such-user")
            try:
                said = output_of(sandbox, "id -u >/dev/stdout", user="4321")
            except SandboxError as error:
                # Only a running sandbox may show that it lacks the right to switch.
                assert "4321" in str(error)  # noqa: PT017
                assert output_of(sandbox, "id -u") != "0\n"
            else:
                assert said == "4321\n"


@contextmanager
def _unless_refused(subject: BackendUnderTest, labels: dict[str, str], *users: str) -> Iterator[Sandbox | None]:
    environment = EnvironmentSettings(
        "under-test", subject.image, FROM_IMAGE, Resources(0.5, None, None), network=Network("none")
    )
    spec = SandboxSpec(environment, labels, users=users)
    try:
        subject.backend.check(spec)
    except UnsupportedError:
        yield None
        return
    sandbox = subject.backend.start(spec)
    try:
        yield sandbox
    finally:
        sandbox.stop()

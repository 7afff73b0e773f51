"""The local sandbox that runs a stand-in sandbox's commands."""

import socket
import subprocess

from pytest_lemans.bench.task import EnvironmentSettings, Resources
from pytest_lemans.remote.layout import BENCH, VAULT
from pytest_lemans.sandboxes.egress.proxy import EgressProxy
from pytest_lemans.sandboxes.local.bubblewrap import server_command
from pytest_lemans.sandboxes.local.sandbox import LocalSandbox
from pytest_lemans.sandboxes.protocol import SandboxSpec


def _resolve_nothing(name):
    raise socket.gaierror(socket.EAI_NONAME, "The stand-in knows no names")


class Machine(LocalSandbox):
    """Adds writable host folders, and commands whose standard input is a host file."""

    def __init__(self, network, volumes, writable):
        self._network = network
        self._volumes = volumes
        settings = EnvironmentSettings("local", workdir="/app", resources=Resources(None, None, None), network=network)
        super().__init__(SandboxSpec(settings, writable=(BENCH, VAULT, *writable, *volumes)))

    def run_on(self, file, script, timeout, env, cwd=None):
        with self._failing_as("The sandbox failed"):
            return self._run(script, timeout, env, cwd, file)

    def _launch(self, network):
        self._proxy = EgressProxy(self._network, resolve=_resolve_nothing)
        sources = {f"{self._scratch}/writable{path}": str(folder) for path, folder in self._volumes.items()}
        with (
            server_command(self._layout, self._scratch, self._connection.server_end.fileno()) as (command, descriptors),
            open(self._scratch / "log", "wb") as log,
        ):
            if unmounted := sources.keys() - set(command):
                raise NotImplementedError(f"The stand-in cannot mount a volume below a writable folder: {unmounted}")
            self._process = subprocess.Popen(
                [sources.get(argument, argument) for argument in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                env={},
                start_new_session=True,
            )
        self._server_pid = self._connection.await_server()

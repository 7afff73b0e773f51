"""Backends from extensions, which may have only what the protocol requires."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_lemans import Capabilities
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import capabilities
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from tests.support.benches import GREETING, write_bench
from tests.support.trials import request_for

REQUIRED = ("image_id", "exec", "upload", "download", "switch_network", "refused_hosts", "listen", "stop")
EXTENSION = """
from pytest_lemans.sandboxes.local.backend import LocalBackend

class Toolbox(LocalBackend): ...
class Silent: ...

def pytest_lemans_backends():
    return {"toolbox": Toolbox, "silent": Silent}
"""


class Minimal:
    def check(self, spec):
        LocalBackend().check(spec)

    def start(self, spec):
        sandbox = LocalBackend().start(spec)
        return SimpleNamespace(**{name: getattr(sandbox, name) for name in REQUIRED})

    def leftovers(self):
        return LocalBackend().leftovers()


@pytest.mark.parametrize("isolation", ["shared", "fresh"])
def test_the_required_methods_are_enough_for_a_trial(tmp_path, isolation):
    bench = write_bench(tmp_path / "bench", {"task": GREETING}, verifier={"isolation": isolation})
    request = replace(request_for(bench, tmp_path / "runs"), backend=Minimal())
    preflight(request)
    result = run_trial(request).result
    assert (result.reward, result.isolation or "shared", result.warnings) == (1, isolation, None)
    assert capabilities(request.backend) == Capabilities(runs_image=True, owns_system=False, expires=True, billed=False)


@pytest.mark.parametrize(("backend", "severity"), [("toolbox", "warning"), ("silent", "fault")])
def test_check_goes_by_capabilities_which_a_subclass_inherits(tmp_path, backend, severity):
    write_bench(tmp_path, environment={"backend": backend, "sandbox_ttl": "1m"})
    (tmp_path / "backends.py").write_text(EXTENSION)
    command = [Path(sys.executable).with_name("lemans"), "check", "--static", "--require=backends.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"{severity}: greeting: contradictory-limits" in ran.stdout, ran.stderr

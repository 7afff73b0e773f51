"""Root and an ordinary user start a sandbox differently, so root runs this package's tests again as a user."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

USER_ID = 54321


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_everything_holds_for_an_ordinary_user(pytestconfig):
    # A mount namespace lets that user reach a Python or a checkout in root's home, and changes nothing on the host.
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, pytestconfig.rootpath)]
    locked = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001}
    command = ["bwrap", "--die-with-parent", "--perms", "1777", "--tmpfs", "/tmp"]
    # Docker's mounts below /var and /run come and go, which fails a bind of those folders.
    for entry in set(Path("/").iterdir()) - {Path("/var"), Path("/run"), Path("/tmp")}:
        command += ["--symlink", entry.readlink(), entry] if entry.is_symlink() else ["--dev-bind", entry, entry]
    for folder in sorted(locked):
        command += ["--tmpfs", folder]
    for path in sorted(needed):
        for parent in reversed(path.parents[:-1]):
            command += ["--perms", "0755", "--dir", parent]
        command += ["--ro-bind", path, path]
    command += ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups"]
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/sandboxes/local"]
    # A sealed grader joins the network of the agent's sandbox, which takes rights.
    command += ["tests/seal/test_sealed.py::test_honest_work_outside_the_workdir_scores_1[local-bench.yml]"]
    environment = {"PATH": os.environ["PATH"], "HOME": "/tmp", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "already run as an ordinary user" in run.stdout

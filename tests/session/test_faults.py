"""What a run does when its gateway, its controller or its disk fails."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_lemans.cli.main import main
from pytest_lemans.results.files import discard_folder, make_folder
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.controller import Controller
from tests.session.project import BENCH
from tests.support.provider import COST_PER_REPLY, PRICES, shared_provider, submit, wait_until

UNFINISHED = ".0123456789abcdef.tmp"


def test_a_killed_gateway_costs_only_its_own_trial_and_its_call_is_counted(project, monkeypatch):
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)
    controllers, begin = [], Controller.begin
    monkeypatch.setattr(Controller, "begin", lambda self, ids: controllers.append(self) or begin(self, ids))

    def kill_the_gateway(request):
        gateway = controllers[0].run.gateway
        os.kill(dead := gateway.pid, signal.SIGKILL)
        replaced.append(lambda: gateway.pid != dead)
        return submit()

    def read_bytes(path, read=Path.read_bytes):
        """The trial looks at its ledger once the call has failed. The next one needs the new gateway."""
        if path.name == "spend.jsonl":
            wait_until(lambda: all(done() for done in replaced))
        return read(path)

    replaced = []
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    model = shared_provider().script(submit()).inject(kill_the_gateway).model
    project.bench(agent={"name": "miniswen", "model": model, "prices": {model: PRICES}})

    project.run(BENCH, "--lemans-attempts=2", "--lemans-no-proof")

    killed, sound = project.results()
    assert [result["outcome"]["scored"] for result in (killed, sound)] == [False, True]
    assert (killed["usage"]["unknown_calls"], sound["usage"]["cost_usd"]) == (1, COST_PER_REPLY)


def test_a_worker_stops_with_its_controller_and_cleanup_takes_the_rest(project, monkeypatch, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    project.scripted_bench({"a": "touch:a+hang"})
    with project.start(BENCH, "-n1") as process:
        wait_until((project.path / "a").exists)
        process.kill()
        process.communicate()
    assert project.outcomes() == [("a", "cancelled")]
    assert list(scratch.glob("lemans-run-*"))

    dead = "from pytest_lemans.results.files import make_folder; make_folder('gateway'); make_folder('local')"
    subprocess.run([sys.executable, "-c", dead], check=True)
    live = make_folder("run")
    assert main(["cleanup", "--backend=local"]) == 0
    assert list(scratch.glob("lemans-*")) == [live]
    discard_folder(live)


def test_a_result_that_the_disk_refused_is_settled_and_a_resume_removes_unfinished_writes(project, monkeypatch):
    refusals, save = [OSError(errno.ENOSPC, "No space left on device")], TrialDirectory.save

    def refuse_once(self, result):
        if result.scored and refusals:
            (self.path / UNFINISHED).touch()
            raise refusals.pop()
        save(self, result)

    monkeypatch.setattr(TrialDirectory, "save", refuse_once)
    project.bench()
    project.write({f"runs/{UNFINISHED}": "{"})

    project.run(BENCH, "--lemans-resume").assert_outcomes(errors=1)

    assert project.outcomes() == [("greeting", "harness_crash")]
    assert list(project.path.glob("runs/**/*.tmp")) == []

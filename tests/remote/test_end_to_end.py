import json
import time

from pytest_lemans.cli.main import main as lemans
from pytest_lemans.remote import layout
from pytest_lemans.remote.main import main
from pytest_lemans.sandboxes.daytona.account import Service
from tests.support import toml_tasks
from tests.support.benches import stored_results, write_bench


def test_a_run_goes_from_provision_to_the_report(daytona, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_bench(tmp_path / "shop", environment={"image": "python:3.12"}))
    toml_tasks.write_tasks(tmp_path / "shop/tasks", {"gpu": toml_tasks.needing_a_gpu()})
    monkeypatch.setenv("COMMIT_SHA", "abc123")

    assert main(["provision"]) == 0
    assert main(["run", "--task", "greeting", "--task", "gpu", "--args=-c 1"]) == 0
    [orchestrator] = Service.connect().find({layout.LABEL: "1"})
    run_id = orchestrator.labels[layout.RUN_ID_LABEL]
    deadline = time.monotonic() + 300
    while orchestrator.state != "stopped":
        assert time.monotonic() < deadline, orchestrator.run_safely(f"cat {layout.LOG}")
        time.sleep(0.3)
        orchestrator.refresh()
    assert main(["logs", run_id]) == 0
    assert orchestrator.labels[layout.STATUS_LABEL] == "success", capsys.readouterr().out

    capsys.readouterr()
    assert main(["status"]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if run_id in line]
    assert "success" in line
    assert main(["pull-runs"]) == 0
    [result] = stored_results("runs")
    assert (result["reward"], result["backend"], result["revision"]["commit"]) == (1, "daytona", "abc123")
    capsys.readouterr()
    assert lemans(["report", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["trial"] for row in report["rows"]] == [result["trial"]]
    assert report["warnings"][0] == "1 trial of 1 task skipped as unsupported:"
    assert [machine.id for machine in Service.connect().find({})] == [orchestrator.id]

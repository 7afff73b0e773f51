import argparse
import json
import re
import subprocess
import tarfile
import threading
import time
from datetime import UTC, datetime

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.cli.main import main as lemans
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import launch, layout, main
from pytest_lemans.remote.fan_out import FanOut, run_id
from pytest_lemans.remote.launch import forwarded_variables
from pytest_lemans.sandboxes.daytona.account import Service
from tests.support.benches import GREETING, stored_results, write_bench, write_files
from tests.support.stored import store

KEY = "sk-or-not-a-real-key"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    tasks = {"Fix_Cart": GREETING, "greeting": GREETING}
    monkeypatch.chdir(write_bench(tmp_path / "My Shop", tasks, environment={"image": "python:3.12"}))
    return tmp_path / "My Shop"


def fan_out(*arguments):
    parser = argparse.ArgumentParser()
    main.declare(parser)
    return FanOut(parser.parse_args(["run", *arguments]))


def test_each_task_model_and_attempt_gets_an_orchestrator_and_a_share(bench, monkeypatch):
    monkeypatch.setenv("LEMANS_REMOTE_USER", "Kim")
    plan = fan_out("--model=a/model-x", "--model=b/y", "--attempts=3", "--args=--max-cost 10 --retries 1")
    assignments = plan.assignments()
    assert len({str(each.commands) for each in assignments}) == len(assignments) == 12
    second = assignments[4]
    assert " ".join(*second.commands) == (
        "run --task=Fix_Cart --model=a/model-x --retries 1 --backend=daytona --max-cost=2.500000 "
        "--attempts=3 --shard=2/3"
    )
    name = run_id(plan.bench, second, datetime(2026, 3, 1, 10, 15, tzinfo=UTC))
    assert re.fullmatch(r"my-shop-fix_cart-model-x-a2-kim-20260301t101500-[a-z0-9]{4}", name)

    [together] = fan_out("--model=a/x", "--model=b/y", "--run-in-band", "--max-cost=10").assignments()
    assert together.commands[0][-1] == "--max-cost=10.000000"
    assert run_id(plan.bench, together, datetime.now(UTC)).startswith("my-shop-x+1-kim-")


def test_retries_in_band_run_only_the_invalid_pairs(bench):
    store(bench / "runs", "greeting__aaaaaaa", None)
    store(bench / "runs", "greeting__bbbbbbb", None)
    store(bench / "runs", "Fix_Cart__ccccccc", 0.0)
    store(bench / "runs", "Fix_Cart__ddddddd", None, folder="n", model="host/n")
    [only] = fan_out("--retry-runs=runs", "--run-in-band", "--max-cost=1").assignments()
    assert [" ".join(command) for command in only.commands] == [
        "run --task=Fix_Cart --model=host/n --backend=daytona --max-cost=0.500000",
        "run --task=greeting --model=host/m --backend=daytona --max-cost=0.500000",
    ]
    assert only.retried[0] == "Fix_Cart__ddddddd"


def tried(bench, letter, reward, hour, **facts):
    phases = [{"name": "agent", "started_at": f"2026-03-01T{hour:02}:00:00Z"}]
    return store(bench / "runs", f"greeting__{letter * 7}", reward, phases=phases, **facts)


@pytest.mark.parametrize(
    ("later", "reward", "retried"),
    [
        ({"index": 3}, 0.0, []),
        ({"index": 3}, None, ["greeting__bbbbbbb"]),
        ({"index": 1}, 1.0, ["greeting__aaaaaaa"]),
        ({"index": 3, "model": "host/n"}, 1.0, ["greeting__aaaaaaa"]),
        ({"index": 3, "variant": "terse"}, 1.0, ["greeting__aaaaaaa"]),
        ({"index": 1, "task_digest": "edited"}, 1.0, []),
    ],
)
def test_only_what_nothing_has_replaced_is_retried_and_as_the_same_attempt(bench, later, reward, retried):
    tried(bench, "a", None, 1, index=3)
    tried(bench, "b", reward, 2, **later)
    found = fan_out("--retry-runs=runs", "--max-cost=1").assignments()
    assert [trial for each in found for trial in each.retried] == retried
    # The shard takes a third of that budget.
    assert all(each.commands[0][-3:] == ["--max-cost=3.000000", "--attempts=3", "--shard=3/3"] for each in found)


def test_a_retry_holds_only_the_invalid_variant_and_attempt(bench, pytester):
    variants = {"variants": {"plain": {}, "terse": {}, "long": {}}, "name": "miniswen", "model": "host/m"}
    write_bench(bench, {"greeting": GREETING}, environment={"image": "python:3.12"}, agent=variants)
    tried(bench, "a", None, 1, index=2, variant="terse")
    [only] = fan_out(f"--bench={bench}", f"--retry-runs={bench}/runs").assignments()
    [[_, *flags]] = only.commands
    flags = [flag.replace("--", "--lemans-", 1) for flag in flags]
    items, _ = pytester.inline_genitems(f"--lemans-bench={bench}", *flags)
    assert [item.name for item in items] == ["greeting[m+terse-2]"]


def test_a_retried_trial_stays_in_the_store_and_is_not_retried_twice(bench, daytona, monkeypatch, capsys):
    trial = tried(bench, "a", None, 1, index=1, model=None)
    monkeypatch.setattr(launch._Launcher, "_launch", lambda *_: argparse.Namespace(id="sandbox"))
    monkeypatch.setattr(FanOut, "rehearse", lambda _: None)
    assert main.main(["provision"]) == 0
    assert main.main(["run", "--retry-runs=runs"]) == main.main(["run", "--retry-runs=runs"]) == 0
    shown = capsys.readouterr()
    assert shown.out.count("launched ") == 1
    assert "was launched before" in shown.err
    assert trial.is_dir()


@pytest.mark.parametrize(
    ("models", "launched"),
    [
        (["new/x"], [("greeting", "new/x", 0), ("Fix_Cart", "new/x", 0)]),
        (["host/n"], [("greeting", "host/n", 1), ("Fix_Cart", "host/n", 0)]),
        (["a/x", "b/y"], [(task, model, 0) for task in ("greeting", "Fix_Cart") for model in ("a/x", "b/y")]),
    ],
)
def test_each_invalid_task_is_retried_once_with_each_named_model(bench, models, launched):
    store(bench / "runs", "greeting__aaaaaaa", None, folder="a")
    store(bench / "runs", "greeting__bbbbbbb", None, folder="b", model="host/n")
    store(bench / "runs", "Fix_Cart__ccccccc", None, folder="c")
    found = fan_out("--retry-runs=runs", *(f"--model={model}" for model in models)).assignments()
    assert sorted((each.tasks[0].name, *each.models, len(each.retried)) for each in found) == sorted(launched)
    assert all(f"--model={each.models[0]}" in each.commands[0] for each in found)


def test_a_proof_is_no_trial_and_can_be_turned_off(bench):
    store(bench / "runs", "greeting__bbbbbbb", None, folder=".proofs")
    assert fan_out("--retry-runs=runs").assignments() == []
    assert all("--no-proof" in each.commands[0] for each in fan_out("--args=--no-proof").assignments())


def test_as_many_are_launched_at_once_as_asked(bench, daytona, monkeypatch, capsys):
    together = threading.Barrier(3, timeout=60)
    machine = argparse.Namespace(id="sandbox", delete=lambda: None)
    monkeypatch.setattr(Service, "create", lambda *_, **__: (together.wait(), machine)[1])
    monkeypatch.setattr(launch._Launcher, "_start", lambda *_: None)
    monkeypatch.setattr(FanOut, "rehearse", lambda _: None)
    assert main.main(["provision"]) == 0
    assert main.main(["run", "-C", "3", "--attempts=3", "--launch-interval=0"]) == 0
    assert len(set(re.findall("launched .*", capsys.readouterr().out))) == 6


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", "--sync", "--attempts=2"], "--sync"),
        (["run", "--retry-runs=runs", "--task=greeting"], "--retry-runs"),
        (["run", "--task=greting"], "greting"),
        (["run", "--args=--runs-dir x"], "--runs-dir"),
        (["run", "--args", "--fast"], "unrecognized arguments: --fast"),
        (["run", "--args='"], "--args"),
        (["run", "--max-cost=1", "--args=--max-cost 2"], "twice"),
        (["run", "-C", "0"], "1 or more"),
        (["run", "--timeout=soon"], "duration"),
        (["restart", "greeting__aaaaaaa"], "no such trial"),
        (["run"], "lemans-remote provision"),
    ],
)
def test_a_mistake_launches_nothing(bench, daytona, arguments, named, capsys):
    assert main.main(arguments) == 1
    assert named in capsys.readouterr().err
    assert not daytona.created


@pytest.mark.parametrize("place", range(3))
def test_lemans_remote_takes_an_extension_anywhere(bench, daytona, place, capsys):
    arguments = ["remote", "run"]
    arguments[place:place] = ["-r", "missing.py"]
    assert lemans(arguments) == 1
    assert "missing.py: there is no such extension" in capsys.readouterr().err


def test_only_providers_keys_and_named_variables_are_forwarded(bench, monkeypatch):
    for name in ("OPENROUTER_API_KEY", "GROQ_API_KEY", "STRIPE_API_KEY", "REGION"):
        monkeypatch.setenv(name, KEY)
    variables = forwarded_variables(load_bench(bench), ["groq/x"], ["REGION"])
    assert {name for name in variables if variables[name] == KEY} == {"OPENROUTER_API_KEY", "GROQ_API_KEY", "REGION"}


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("bedrock/x", "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_REGION_NAME"),
        ("bedrock/converse/x", "AWS_BEARER_TOKEN_BEDROCK AWS_REGION"),
        ("azure/x", "AZURE_API_BASE AZURE_AD_TOKEN AZURE_TENANT_ID"),
        ("together_ai/x", "TOGETHER_API_KEY TOGETHERAI_API_KEY"),
        ("ollama_chat/x", "OLLAMA_API_BASE"),
        ("gemini/x", "GOOGLE_API_KEY"),
    ],
)
def test_what_a_provider_reads_is_forwarded_only_for_its_models(bench, monkeypatch, model, names):
    for name in (*names.split(), "AWS_PROFILE", "AZURE_STORAGE_KEY"):
        monkeypatch.setenv(name, KEY)
    for models, expected in (([model], set(names.split())), (["openai/x"], set())):
        variables = forwarded_variables(load_bench(bench), models, [])
        assert {name for name in variables if variables[name] == KEY} == expected


def test_a_login_in_a_file_travels_as_text_or_is_refused_before_the_launch(bench, monkeypatch):
    monkeypatch.setattr("os.environ", {"AWS_PROFILE": "mine"})
    for model, fix in (("bedrock/x", "export-credentials"), ("vertex_ai/x", "service account")):
        with pytest.raises(ConfigError, match=fix):
            forwarded_variables(load_bench(bench), [model], [])
    write_files(bench.parent, {"key.json": '{"type": "service_account"}'})
    monkeypatch.setattr("os.environ", {"GOOGLE_APPLICATION_CREDENTIALS": "../key.json", "VERTEXAI_PROJECT": "p"})
    variables = forwarded_variables(load_bench(bench), ["vertex_ai/x"], [])
    assert variables == {"VERTEXAI_CREDENTIALS": '{"type": "service_account"}', "VERTEXAI_PROJECT": "p"}


def test_a_daytona_key_that_only_a_file_holds_launches_nothing(bench, daytona, monkeypatch, capsys):
    write_files(bench, {".env": f"DAYTONA_API_KEY={daytona.environment['DAYTONA_API_KEY']}\n"})
    monkeypatch.delenv("DAYTONA_API_KEY")
    monkeypatch.setattr(FanOut, "rehearse", lambda _: None)
    assert (main.main(["provision"]), main.main(["run"])) == (0, 1)
    assert "export DAYTONA_API_KEY" in capsys.readouterr().err
    assert not daytona.created


def test_a_packed_bench_holds_what_its_tasks_need_and_no_more(bench, tmp_path, capsys, monkeypatch):
    child = tmp_path / "child"
    write_files(child, {"bench.yml": "inherit_from: ../My Shop/bench.yml\ntasks: ../My Shop/tasks\n"})
    ignored = {".env": "KEY=1", "tasks/greeting/tests/expected.log": "hello", "tasks/greeting/old/.git/HEAD": ""}
    write_files(bench, {".gitignore": ".env\n*.log\n", **ignored})
    write_files(child, {"runs/old.txt": ""})
    subprocess.run(["git", "init", "-q", bench], check=True)
    # As under a hook of another repository.
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other.git"))
    loaded = load_bench(child)

    home = launch.pack_bench(tmp_path / "bench.tar.gz", loaded, loaded.tasks[1:], [], Overrides())

    with tarfile.open(tmp_path / "bench.tar.gz") as archive:
        files = {entry.name for entry in archive if entry.isfile()}
    task = {f"My Shop/tasks/greeting/{name}" for name in (*GREETING, "tests/expected.log", "old/.git/HEAD")}
    assert files == {"child/bench.yml", "My Shop/bench.yml", "My Shop/.gitignore", *task}
    assert str(home) == "child"
    assert not capsys.readouterr().err


def test_a_failed_launch_leaves_no_sandbox_and_keeps_the_invalid_trial(bench, daytona, capsys):
    trial = store(bench / "runs", "greeting__aaaaaaa", None, model=None)
    assert main.main(["provision"]) == 0
    daytona.inject(400, "/process/session", times=None)
    assert main.main(["run", "--retry-runs=runs"]) == 1
    assert "1 of 1 launches failed" in capsys.readouterr().err
    assert len(daytona.created) == 1
    assert not daytona.sandboxes
    assert not list(daytona.add_volume(layout.VOLUME).iterdir())
    assert trial.is_dir()
    assert fan_out("--retry-runs=runs").assignments()


def test_sync_brings_back_a_run_and_then_its_restart(bench, daytona, monkeypatch, capsys):
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    write_files(bench.parent, {"loud.py": "import os\nos.write(2, os.environ['OPENROUTER_API_KEY'].encode())\n"})
    assert main.main(["provision"]) == 0

    assert main.main(["run", "--sync", "--task=greeting", "-r", "../loud.py", "--args=-c 1"]) == 0
    shown = capsys.readouterr().out
    [first] = stored_results("runs")
    assert first["reward"] == 1
    assert "<filtered>" in shown
    [folder] = daytona.add_volume(layout.VOLUME).iterdir()
    assert (folder / "trials" / f"{first['trial']}.tar.gz").is_file()
    assert first["trial"] in (folder / "report.csv").read_text()
    manifest = (folder / "manifest.json").read_text()
    assert json.loads(manifest)["exit_code"] == 0
    assert KEY not in "".join([shown, manifest, (folder / "run.log").read_text(), *daytona.commands])

    assert main.main(["restart", first["trial"], "--sync", "--reverify", "--allow-scored", "-c", "1"]) == 0
    [second] = [result for result in stored_results("runs") if result != first]
    assert second["reward"] == 1
    assert first["trial"] in str(second["restarted_from"])
    [other] = set(folder.parent.iterdir()) - {folder}
    with tarfile.open(other / "runs.tar.gz") as archive:
        assert first["trial"] not in str(archive.getnames())
    assert not daytona.sandboxes


def test_a_run_that_times_out_is_archived(bench, daytona):
    assert main.main(["provision"]) == 0
    write_files(bench, {"tasks/greeting/solution/solve.sh": "sleep 600\n"})
    assert main.main(["run", "--sync", "--task=greeting", "--timeout=0", "--args=-c 1"]) == 124
    [folder] = daytona.add_volume(layout.VOLUME).iterdir()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["status"], manifest["exit_code"]) == ("failed", 124)
    assert (folder / "runs.tar.gz").is_file()
    assert not daytona.sandboxes


def test_a_trial_reaches_the_vault_while_the_run_goes_on(bench, daytona):
    write_files(bench, {"tasks/Fix_Cart/solution/solve.sh": "sleep 600\n"})
    assert main.main(["provision"]) == 0
    assert main.main(["run", "--run-in-band", "--args", "-c 2"]) == 0
    [orchestrator] = Service.connect().find({layout.LABEL: "1"})
    [folder] = daytona.add_volume(layout.VOLUME).iterdir()

    wait_until(lambda: list(folder.glob("trials/greeting__*.tar.gz")))
    assert json.loads((folder / "manifest.json").read_text())["status"] == "running"

    orchestrator.run_once(f"touch {layout.CANCEL}")
    wait_until(lambda: daytona.sandboxes[orchestrator.id].state == "stopped")
    assert list(daytona.sandboxes) == [orchestrator.id]
    assert main.main(["pull-runs"]) == 0
    assert [result["outcome"]["name"] for result in stored_results("runs")] == ["cancelled", "completed"]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)

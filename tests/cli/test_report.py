import csv
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from pytest_lemans.cli.main import main
from tests.support.stored import store

GEM_RUNS = Path(__file__).parents[3] / "shared/data/gem-runs"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


@pytest.fixture
def sweep(runs):
    store(runs, "a__0000001", 1.0, 1, duration=10, tags=["web"], features={"dark": False, "dark-mode": True})
    store(runs, "a__0000002", 0.0, 3, duration=30, tags=["web"], features={"dark": True, "dark-mode": False})
    store(runs, "b__0000003", None, 8, duration=100, metadata={"url": "x:y", "hard": True, "level": 2})
    store(runs, "c__0000004", 1.0, 2, duration=40, model="other/n#max", metadata={"level": 2})
    return runs


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        assert main(["report", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def table(output):
    return [re.split(" {2,}", line) for line in output.partition("\n\n")[0].splitlines()]


@pytest.mark.skipif(not GEM_RUNS.is_dir(), reason="the gem's stored runs are not in ../shared")
def test_the_gems_runs_give_their_published_figures(report):
    everything = json.loads(report(GEM_RUNS, "--format", "json").out)
    assert (everything["summary"]["trials"], everything["unreadable"]) == (15, [])
    chosen = report(GEM_RUNS, "--task", "task-d", "--model", "glm-5.3-flash#max", "-A", "--format", "json")
    (line,) = json.loads(chosen.out)["rows"]
    assert (line["attempts"], round(line["credit"], 2), round(line["cost_usd"], 2)) == (3, 0.4, 0.12)
    assert (round(line["duration"]), round(line["tokens"])) == (1411, 2_876_987)


@pytest.mark.parametrize(
    ("flags", "trials"),
    [
        ("", "1234"),
        ("--task a --task c", "124"),
        ("--task a --task c --tag web --tag other", "12"),
        ("--model n#max", "4"),
        ("--model host/m --skip-invalid", "12"),
        ("--metadata level:2", "34"),
        ("--metadata level:2 --metadata url:x:y --metadata hard:true", "3"),
        ("-S cost_usd", "3241"),
        ("-S ^cost", "1423"),
        ("-S reward", "1423"),
        ("-S ^reward", "2143"),
        ("--sort=reward-duration", "4123"),
        ("-S ^model-^task", "4312"),
        ("--show-features -S feat:dark-mode", "1234"),
        ("--show-features -S feat:dark-^task", "2143"),
    ],
)
def test_filters_and_sorting(sweep, report, flags, trials):
    assert "".join(line[-1][-1] for line in table(report(*flags.split()).out)[1:]) == trials


def test_aggregates_weigh_tasks_equally(sweep, report):
    assert table(report("runs", "-A", "agent", "--show-features", "--hide-columns", "steps-nope-feat:dark").out) == [
        ["agent", "score", "invalid", "features", "time", "cost", "tokens", "feat:dark-mode"],
        ["miniswen", "2/3", "1", "2/4", "40s", "$4", "-", "1/2"],
    ]
    assert report("runs", "-A", "-S", "score", "--format", "csv", "--hide-columns", "task").out.splitlines() == [
        "task,model,solved,attempts,credit,features_passed,features_total,duration,cost_usd,steps,tokens,invalid",
        "c,other/n#max,1,1,1.0,,,40.0,2.0,,,0",
        "a,host/m,1,2,0.5,2,4,20.0,2.0,,,0",
        "b,host/m,0,1,,,,100.0,8.0,,,1",
    ]


@pytest.mark.parametrize("format", ["table", "markdown", "csv", "json"])
def test_unreadable_files_are_told_in_every_format(runs, report, format):
    store(runs, "a__0000001")
    store(runs, "a__0000002", agent="codex", variant="terse")
    (store(runs, "a__0000003") / "result.json").write_text('{"trial": "a_')
    (store(runs, "a__0000004") / "result.json").write_text('{"lint": "ok"}')
    output = report("runs", "--runs-dir", runs, "-A", "--format", format)
    notes = output.err if format in ("csv", "json") else output.out
    assert re.findall(r"unreadable: runs/m/(\w+)/result.json", notes) == ["a__0000003", "a__0000004"]


@pytest.mark.parametrize("damage", [lambda file: file.write_text("{"), lambda file: file.unlink()])
def test_the_spend_of_an_unreadable_trial_is_shown_and_no_total_claims_to_be_whole(runs, report, damage):
    store(runs, "a__0000001", 1.0, 2.0)
    damaged = store(runs, "a__0000002")
    (damaged / "spend.jsonl").write_text('{"step": 1, "cost_usd": 0.25}\n' * 3)
    damage(damaged / "result.json")
    table = report("runs").out
    assert "at least $2.0000, and 3 calls of unknown cost" in table
    assert "its spend.jsonl holds $0.75" in table
    found = json.loads(report("runs", "--format", "json").out)
    assert (found["summary"]["cost_usd"], found["summary"]["known_cost_usd"]) == (None, 2)
    assert [each["known_cost_usd"] for each in found["unreadable"]] == [0.75]


def test_no_line_pools_agents_or_variants(runs, report):
    store(runs, "a__0000001", 0.0)
    store(runs, "a__0000002", agent="oracle")
    store(runs, "a__0000003", variant="terse")
    assert [line[:5] for line in table(report("-A").out)] == [
        ["task", "model", "agent", "variant", "score"],
        ["a", "m", "miniswen", "-", "0/1"],
        ["a", "m", "miniswen", "terse", "1/1"],
        ["a", "m", "oracle", "-", "1/1"],
    ]


def test_known_dollars_stay_known_beside_a_call_of_unknown_cost(runs, report, capsys):
    store(runs, "a__0000001", cost=1.0)
    # As format 1 stores it: only the ledger has what is known.
    ledger = store(runs, "a__0000002", None, None, format=1) / "spend.jsonl"
    ledger.write_text('{"step": 1, "cost_usd": 0.5}\n' * 9 + '{"step": 1, "cost_usd": null}\n')
    shown = report().out
    assert "$4.5+?" in shown
    assert "at least $5.5000, and 1 call of unknown cost" in shown
    assert "$2.75+?" in report("-A").out
    [line] = csv.DictReader(io.StringIO(report("-A", "--format=csv").out))
    assert (line["cost_usd"], line["known_cost_usd"], line["unknown_calls"]) == ("", "2.75", "1")
    main(["leaderboard"])
    shown = capsys.readouterr().out
    assert "$5.5+?" in shown
    assert "at least $5.5, and 1 call of unknown cost" in shown


def test_a_copied_trial_counts_once_as_its_finished_copy(sweep, report, tmp_path):
    shutil.copytree(sweep, "copy")
    store(tmp_path / "early", "a__0000001", None, outcome={"name": "pending"})
    assert report("early", "--runs-dir", "runs", "--runs-dir", "copy").out == report().out


def test_hostile_text_stays_text(runs, report):
    task = "=cmd|<b>\x1b[2J\x9b"
    store(runs, "a__0000001", None, task=task, outcome={"name": "agent_error", "detail": "@sum(1)\r+2"})
    outputs = {format: report("--format", format).out for format in ("table", "markdown", "csv", "json")}
    assert not re.search("[\x1b\x9b\r]", "".join(outputs.values()))
    (line,) = csv.DictReader(io.StringIO(outputs["csv"]))
    assert (line["task"][:2], line["detail"][:2]) == ("'=", "'@")
    assert "| `=cmd\\|<b>" in outputs["markdown"]
    assert json.loads(outputs["json"])["rows"][0]["task"] == task


def test_the_summary_is_red_on_a_terminal_when_a_trial_is_invalid(sweep, report, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[31mtotal" in report().out
    assert "\x1b" not in report("--skip-invalid").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task nope", "no matching results in runs"),
        ("nowhere", "nowhere is not a folder"),
        ("-A task-task", "cannot group by 'task-task'"),
        ("-A runs", "goes before -A"),
        ("-S task-speed", "'speed' is not a column"),
        ("--metadata level", "is not KEY:VALUE"),
    ],
)
def test_mistakes_are_explained(sweep, report, flags, message):
    assert message in report(*flags.split(), status=1).err

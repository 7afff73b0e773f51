import io
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from pytest_lemans.cli.main import main
from pytest_lemans.results.model import Outcome, Result
from pytest_lemans.results.store import Store
from tests.support.stored import store


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


def clobber(*arguments):
    return main(["clobber", *map(str, arguments)])


def finished(**ago):
    return [{"name": "verifier", "finished_at": (datetime.now(UTC) - timedelta(**ago)).isoformat()}]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("", "4"),
        ("--task a", "34"),
        ("--ttl 1d", "14"),
        ("--invalid", "12"),
        ("--invalid --task c", "123"),
        ("--ttl 1d --task a", "134"),
        ("--task nope", "1234"),
    ],
)
def test_filters_combine(runs, flags, left):
    store(runs, "a__0000001", phases=finished(hours=1))
    store(runs, "a__0000002", phases=finished(days=2))
    store(runs, "b__0000003", None)
    (store(runs, "c__0000004") / "result.json").write_text('{"tri')
    assert clobber(runs, "-f", *flags.split()) == 0
    assert "".join(sorted(path.name[-1] for path in runs.glob("m/*"))) == left


@pytest.mark.parametrize(("answer", "deleted"), [("y\n", True), ("\n", False), ("", False)])
def test_it_lists_and_asks(runs, monkeypatch, capsys, answer, deleted):
    store(runs, "a__0000001", folder="june/m")
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert clobber(runs) == 0
    assert capsys.readouterr().out.startswith("a__0000001\nDelete 1 trial")
    assert list(runs.iterdir()) == ([] if deleted else [runs / "june"])


def test_nothing_foreign_or_linked_is_deleted(runs, tmp_path):
    outside = store(tmp_path / "outside", "a__0000001", None)
    (store(runs, "a__0000002", None) / "link").symlink_to(outside)
    (runs / "m/a__0000003").symlink_to(outside)
    (runs / "linked").symlink_to(outside.parent)
    (store(runs, "other__0000004") / "result.json").write_text('{"trial_name": "other__0000004"}')
    (store(runs, "notes") / "result.json").write_text("half")
    shutil.copytree(outside, runs / "paper")
    store(runs, "a__0000005", None, folder="_trash")
    before = set(tmp_path.rglob("*"))
    assert clobber(runs, "--invalid", "-f") == 0
    assert clobber(outside, "-f") == 0
    gone = runs / "m/a__0000002"
    assert before - set(tmp_path.rglob("*")) == {gone, gone / "link", gone / "result.json"}


def test_a_running_trial_stays_and_a_killed_one_goes(runs, capsys):
    killed = store(runs, "a__0000001", None, outcome={"name": "pending"})
    running = Store(runs).create("a", "nop", None)
    result = Result(trial=running.id, task="a", agent="nop")
    running.save(result)
    assert clobber(runs, "--invalid", "-f") == 0
    assert "it is still running" in capsys.readouterr().out
    assert (killed.exists(), running.path.exists()) == (False, True)
    result.outcome = Outcome(name="cancelled")
    running.save(result)
    assert clobber(runs, "--invalid", "-f") == 0
    assert not running.path.exists()


def test_a_bad_ttl_deletes_nothing(runs, capsys):
    trial = store(runs, "a__0000001")
    assert clobber(runs, "--ttl", "soon", "-f") == 1
    assert "--ttl" in capsys.readouterr().err
    assert trial.exists()

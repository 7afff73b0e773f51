import argparse
import io
import json
import shlex
import threading
from datetime import UTC, datetime

import pytest

from pytest_lemans.bench.task import Resources
from pytest_lemans.remote import layout
from pytest_lemans.remote.main import main
from pytest_lemans.remote.vault import snapshot_name
from pytest_lemans.results.store import Store
from pytest_lemans.sandboxes.daytona.account import Service, build_snapshot
from tests.support.daytona.real import real_service_wanted
from tests.support.trial_archives import packed, trial_files

A, B, C, D = (f"cart__{letter * 7}" for letter in "abcd")


class Account:
    """Runs `lemans-remote`, and plants what a launch would have left."""

    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch
        self.service = Service.connect()
        self.snapshot = self.provision(cpus=2)

    def provision(self, cpus):
        name = snapshot_name(argparse.Namespace(cpus=cpus, memory=4, disk=10))
        build_snapshot(self.service, name, "FROM python", Resources(cpus=cpus, memory=4096, storage=10240), timeout=60)
        return name

    def run(self, command, code=0, answer=""):
        self._monkeypatch.setattr("sys.stdin", io.StringIO(answer) if isinstance(answer, str) else answer)
        assert main(shlex.split(command)) == code
        assert not self.service.find({layout.HELPER_LABEL: "1"})
        printed = "".join(self._capsys.readouterr())
        assert "\x1b" not in printed
        return printed

    def table(self, command):
        return [line.split() for line in self.run(command).splitlines()]

    def orchestrator(self, run_id, status="running", started="2020-01-01T00:00:00Z", stopped=False):
        labels = {layout.RUN_ID_LABEL: run_id, layout.STATUS_LABEL: status, layout.STARTED_AT_LABEL: started}
        machine = self.service.create(self.snapshot, labels={layout.LABEL: "1", **labels}, ttl=600)
        if stopped:
            machine.stop()
        return machine

    def stranger(self):
        labels = {layout.STATUS_LABEL: "running", layout.STARTED_AT_LABEL: "2020-01-01T00:00:00Z"}
        return self.service.create(self.snapshot, labels=labels, ttl=600)

    def store(self, files):
        volumes = {self.service.volume(layout.VOLUME, create=True): layout.VAULT}
        machine = self.service.create(self.snapshot, labels={}, ttl=600, volumes=volumes)
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            machine.put(io.BytesIO(data), f"{layout.VAULT}/{name}")
        machine.delete()

    def ids(self):
        return {machine.id for machine in self.service.find({})}


class Answer:
    """Says yes, after something has happened."""

    def __init__(self, meanwhile):
        self._meanwhile = meanwhile

    def readline(self):
        self._meanwhile()
        return "y\n"


@pytest.fixture
def account(daytona, capsys, monkeypatch, tmp_path):
    if real_service_wanted():
        pytest.skip("these tests empty the vault, which a real account shares with real runs")
    monkeypatch.chdir(tmp_path)
    return Account(capsys, monkeypatch)


def trials(runs):
    return sorted(trial.directory.id for trial in Store(runs).read().trials)


def test_status_lists_our_sandboxes_and_the_vault(account):
    assert account.run("status --history") == "no remote runs\n"
    assert account.service.volume(layout.VOLUME) is None
    account.stranger()
    done = account.orchestrator("done", "success", "2020-01-02T00:00:00Z", stopped=True)
    going = account.orchestrator("going", started="2020-01-04T02:00:00+02:00")
    dead = account.orchestrator("dead\x1b[2J", started="never", stopped=True)
    account.store(
        {
            "done/manifest.json": {"status": "success"},
            "old/manifest.json": {"status": "failed", "started_at": "2020-01-03T00:00:00Z", "pulled_at": "2020"},
            "lost/manifest.json": {"status": "running", "started_at": "2020-01-01T00:00:00Z"},
            "torn/manifest.json": b'{"status": "succ',
        }
    )
    header, *rows = account.table("status --history")
    assert header == ["run", "status", "started", "sandbox", "id"]
    assert rows == [
        ["going", "running", "2020-01-04T00:00:00Z", "started", going.id],
        ["old", "failed", "2020-01-03T00:00:00Z", "gone", "pulled"],
        ["done", "success", "2020-01-02T00:00:00Z", "stopped", done.id],
        ["lost", "stale", "2020-01-01T00:00:00Z", "gone", "-"],
        [r"dead\x1b[2J", "stale", "-", "stopped", dead.id],
        ["torn", "unknown", "-", "gone", "-"],
    ]
    assert account.table("status --running")[1:] == [rows[0]]
    assert account.table("status --complete")[1:] == [rows[2], rows[4]]
    assert account.table("status --complete --history")[1:] == rows[1:]
    assert "--history" in account.run("status -W --history", 1)
    assert "--watch" in account.run("status --watch soon", 1)

    ending = threading.Timer(0.3, going.set_labels, [{layout.STATUS_LABEL: "failed"}])
    ending.start()
    assert account.table("status --watch 0.1s")[-3][:2] == ["going", "failed"]
    ending.join()


def test_pull_runs(account, tmp_path):
    runs = tmp_path / "runs"
    account.store(
        {
            "done/manifest.json": {"status": "success", "started_at": "2020-01-01T00:00:00Z"},
            "done/runs.tar.gz": packed(trial_files(A, top="runs/")),
            f"done/trials/{A}.tar.gz": packed(trial_files(A)),
            "going/manifest.json": {"status": "running"},
            f"going/trials/{B}.tar.gz": packed(trial_files(B)),
            f"going/trials/{C}.tar.gz": packed(trial_files(C))[:40],
        }
    )
    assert "no run ../etc" in account.run("pull-runs done ../etc", 1)
    assert [row[0] for row in account.table("pull-runs --dry-run --match don")] == ["run", "done"]
    assert not runs.exists()

    printed = account.run("pull-runs")
    assert "done (success): 1 new trial" in printed
    assert "going (not finished): 1 new trial" in printed
    assert "may still be on its way" in printed
    assert trials(runs) == [A, B]

    account.store(
        {
            "going/manifest.json": {"status": "failed"},
            "going/runs.tar.gz": b"damaged",
            f"going/trials/{C}.tar.gz": packed(trial_files(C)),
        }
    )
    printed = account.run("pull-runs", 1)
    assert "cannot unpack runs.tar.gz" in printed
    assert "done" not in printed
    assert trials(runs) == [A, B, C]

    account.store({"going/runs.tar.gz": packed(trial_files(C, top="runs/") | trial_files(D, top="runs/"))})
    assert "going (failed): 1 new trial" in account.run("pull-runs")
    assert account.run("pull-runs") == "nothing to pull\n"
    account.run("pull-runs --all --runs-dir elsewhere")
    assert trials(runs) == trials(tmp_path / "elsewhere") == [A, B, C, D]


def test_logs_come_from_the_live_sandbox_or_the_vault(account):
    account.orchestrator("going").put(io.BytesIO(b"one\ntwo\x1b[2J\xff\nthree\n"), layout.LOG)
    account.store({"done/run.log": b"first\nlast\n", "dead/manifest.json": {"status": "running"}})
    assert account.run("logs going --tail 2") == "two\\x1b[2J\ufffd\nthree\n"
    assert account.run("logs done") == "first\nlast\n"
    assert "no log of dead" in account.run("logs dead", 1)


def test_drop_orphans_takes_only_old_ones_without_a_bench(account):
    orphan, late, working = map(account.orchestrator, ("orphan", "late", "working"))
    working.put(io.BytesIO(b"x"), f"{layout.BENCH}/bench.yml")
    account.orchestrator("young", started=datetime.now(UTC).isoformat())
    account.orchestrator("done", "success")
    account.stranger()
    everyone = account.ids()
    assert "Delete 2 orphans?" in account.run("drop-orphans", 1)
    assert account.ids() == everyone
    account.run("drop-orphans", answer=Answer(lambda: late.put(io.BytesIO(b"x"), f"{layout.BENCH}/bench.yml")))
    assert account.ids() == everyone - {orphan.id}


def test_clobber_asks_and_spares_the_live(account):
    stranger = account.stranger()
    stranger.stop()
    going = account.orchestrator("going")
    account.orchestrator("done", "success", stopped=True)
    account.store({f"{name}/manifest.json": {"status": "success"} for name in ("going", "done", "kept")})
    for flags in ("", "done --all", "--all --stopped"):
        assert "exactly one" in account.run(f"clobber -f {flags}", 1)
    assert "still live: going" in account.run("clobber -f done going", 1)
    assert "still live: going" in account.run("clobber -f --all", 1)
    assert "no run .." in account.run("clobber -f done ..", 1)
    assert "done  (not pulled)" in account.run("clobber done", 1, answer="n\n")
    assert "nothing was deleted" in account.run("clobber --stopped", 1)
    account.run("clobber done", answer="y\n")
    account.run("clobber --stopped -f")
    assert account.ids() == {stranger.id, going.id}
    assert [row[0] for row in account.table("status --history")] == ["run", "going", "kept"]

    going.stop()
    launched = []
    account.run("clobber --all", 1, Answer(lambda: launched.append(account.orchestrator("new"))))
    assert account.service.volume(layout.VOLUME)
    launched[0].stop()
    account.run("clobber --all -f")
    assert account.ids() == {stranger.id}
    assert account.service.volume(layout.VOLUME) is None


def test_snapshots_and_deprovision(account):
    other = account.provision(cpus=3)
    header, *rows = account.table("snapshots")
    assert header == ["snapshot", "state", "shape", "created", "last-used", "note"]
    assert {row[2]: row[5:] for row in rows} == {"3cpu/4GiB/10GiB": [], "2cpu/4GiB/10GiB": ["current"]}
    assert "not an orchestrators' snapshot" in account.run("deprovision -f --name ubuntu", 1)
    assert "--force" in account.run("deprovision", 1)
    assert "no snapshot" in account.run("deprovision -f --name lemans-remote-typo", 1)
    account.run("deprovision -f")
    assert [each.name for each in account.service.snapshots()] == [other]
    account.run(f"deprovision --name {other}", answer="y\n")
    assert "no snapshots" in account.run("snapshots")

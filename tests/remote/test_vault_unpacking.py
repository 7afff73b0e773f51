import gzip
import json
import os
import tarfile

import pytest

from pytest_lemans.cli.main import main as lemans
from pytest_lemans.errors import ConfigError, TransferError
from pytest_lemans.remote.pulling import unpack
from pytest_lemans.results.files import claim, release
from pytest_lemans.results.store import Store
from tests.support.stored import store
from tests.support.trial_archives import packed, trial_files

A, B = "cart__aaaaaaa", "cart__bbbbbbb"


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def pull(tmp_path, runs):
    def pull(content):
        (tmp_path / "runs.tar.gz").write_bytes(content)
        return unpack(tmp_path / "runs.tar.gz", runs)

    return pull


def rewards(runs):
    listing = Store(runs).read()
    assert not listing.unreadable
    return {trial.directory.id: trial.result.reward for trial in listing.trials}


def special(name, kind, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    return header


def claiming(size, kind):
    header = special("big", kind)
    header.size = size
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))


@pytest.mark.parametrize("top", ["", "./", "runs/", "./runs/"])
def test_only_trials_arrive_and_only_once(pull, runs, top):
    runs.mkdir()
    (runs / "summary.json").write_text("mine")
    summaries = {f"{top}{name}": "theirs" for name in ("summary.json", "report.csv")}
    archive = packed(trial_files(A, top=top) | trial_files(B, reward=0, top=top) | summaries)
    assert pull(archive) == [A, B]
    assert pull(archive) == []
    assert rewards(runs) == {A: 1, B: 0}
    assert (runs / "oracle" / A / "logs/out.txt").read_text() == "completed"
    assert sorted(os.listdir(runs)) == ["oracle", "summary.json"]
    assert (runs / "summary.json").read_text() == "mine"


def test_a_trial_that_was_regraded_or_trashed_stays_so(pull, runs):
    pull(packed(trial_files(A, reward=0) | trial_files(B)))
    (runs / "_trash/oracle").mkdir(parents=True)
    (runs / "oracle" / B).rename(runs / "_trash/oracle" / B)
    assert pull(packed(trial_files(A) | trial_files(B))) == []
    assert rewards(runs) == {A: 0}


def test_a_broken_task_is_known_until_it_has_been_tried_again(pull, runs, capsys):
    def shown(*command):
        lemans([*command, str(runs)])
        return capsys.readouterr().out

    note = {"task": "slug", "agent": "miniswen", "model": "host/m", "variant": None, "kind": "broken"}
    note |= {"reason": "it has rotted", "trials": 2, "found_at": "2026-03-01T10:00:00Z"}
    store(runs, "slug__aaaaaaa", 1.0, phases=[{"name": "agent", "started_at": "2026-03-01T09:00:00Z"}])
    for _ in range(2):
        pull(packed({"runs/untried/slug.json": json.dumps(note)}))
    pull(packed(trial_files(A)))
    for command in ("report", "leaderboard"):
        assert "2 trials of 1 task not run, because the task is BROKEN" in shown(command)
    assert "broken or unsupported: slug" in shown("compare", "--fail-on-regression", str(runs / "m"))

    store(runs, "slug__bbbbbbb", 1.0, phases=[{"name": "agent", "started_at": "2026-03-01T11:00:00Z"}])
    pull(packed(trial_files(B)))
    assert "BROKEN" not in shown("report")


def test_a_pending_trial_gives_way_only_to_its_finished_form(pull, runs):
    pending = packed(trial_files(A, "pending"))
    assert pull(pending) == [A]
    assert pull(pending) == []
    assert pull(packed({f"oracle/{A}/result.json": "{"})) == []
    claim(runs / "oracle" / A)
    assert pull(packed(trial_files(A))) == []
    release(runs / "oracle" / A)
    assert pull(packed(trial_files(A))) == [A]
    assert pull(pending) == []
    assert rewards(runs) == {A: 1}


@pytest.mark.usefixtures("deep_stack")
def test_links_devices_and_impossible_names_cost_no_trial(pull, runs, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    trial = f"oracle/{A}"
    files = trial_files(A) | {f"{trial}/{'x' * 300}": "", f"{trial}/{'d/' * 1500}f": ""}
    headers = [
        special(f"{trial}/logs", tarfile.SYMTYPE, str(outside)),
        special(f"{trial}/hard", tarfile.LNKTYPE, str(tmp_path / "runs.tar.gz")),
        special(f"{trial}/pipe", tarfile.FIFOTYPE),
    ]
    assert pull(packed(files, *headers)) == [A]
    assert sorted(os.listdir(runs / trial)) == ["logs", "result.json"]
    assert not os.listdir(outside)


def test_nothing_is_planted_in_a_local_trial_or_through_a_local_link(pull, runs, tmp_path):
    pull(packed(trial_files(A)))
    (tmp_path / "outside").mkdir()
    (runs / "link").symlink_to(tmp_path / "outside")
    for top in (f"oracle/{A}/", "link/", "summary.json/"):
        with pytest.raises(TransferError, match="cannot go into"):
            pull(packed(trial_files(B, top=top)))
    assert not list(tmp_path.rglob(B))


def test_an_unusable_runs_directory_is_not_blamed_on_the_archive(pull, runs):
    runs.write_text("a file")
    with pytest.raises(ConfigError, match="--runs-dir"):
        pull(packed(trial_files(A)))


WHOLE = packed(trial_files(A))
SECOND_HEADER_DAMAGED = gzip.decompress(WHOLE)[:1024] + b"x" * 512 + gzip.decompress(WHOLE)[1536:]
BAD = {
    "empty": b"",
    "text": b"hello",
    "cut in half": WHOLE[: len(WHOLE) // 2],
    "without its checksum": WHOLE[:-8],
    "damaged header": gzip.compress(SECOND_HEADER_DAMAGED),
    "climbing": packed(trial_files(A) | {"oracle/../../../../escaped\x1b[2J": ""}),
    "absolute": packed(trial_files(A) | {"/escaped": ""}),
    "huge file": claiming(2**50, tarfile.REGTYPE),
    "huge header": claiming(2**32, tarfile.GNUTYPE_LONGNAME),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_adds_nothing(pull, runs, tmp_path, name):
    with pytest.raises(TransferError, match=r"cannot unpack runs\.tar\.gz") as raised:
        pull(BAD[name])
    assert str(raised.value).isprintable()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["runs", "runs.tar.gz"]

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from pytest_lemans.cli.main import main as lemans
from pytest_lemans.reports.rows import Filters
from pytest_lemans.reports.statistics.leaderboard import read_trials
from pytest_lemans.reports.trial_files import artifact_names
from pytest_lemans.viewer.catalogue import Catalogue
from pytest_lemans.viewer.main import main
from pytest_lemans.viewer.rendering import artifact_link
from tests.support.benches import write_files
from tests.support.stored import store

TRIAL = "sum__Abc1234"
FILES = f"/api/runs/{TRIAL}/artifacts"
TEXT = "text/plain; charset=utf-8"


def ask(url, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def test_it_serves_a_run_with_the_numbers_of_the_report(made_runs, serve, capsys):
    url = serve(made_runs)
    lemans(["report", "--runs-dir", str(made_runs), "--format", "json"])
    report = json.loads(capsys.readouterr().out)

    served = json.loads(ask(url, "/api/runs").body)

    assert served["summary"] == report["summary"]
    assert served["rows"] == [row | {"id": row["trial"]} for row in report["rows"]]
    key = next(row["id"] for row in served["rows"] if row["task"] == "solved")
    trial = json.loads(ask(url, f"/api/runs/{key}").body)
    assert (trial["result"]["reward"], trial["result"]["features"]) == (1, {"politeness": False})
    shot = next(name for name in trial["artifacts"] if name.endswith("shot.png"))
    assert ask(url, "/" + artifact_link(key, shot)).headers["Content-Type"] == "image/png"
    for page in ("/", "/index.html", "/trials.html?q=x", f"/trials/{key}.html"):
        assert key.partition("__")[0].encode() in ask(url, page).body
    assert ask(url, "/static/base.js").headers.get_content_type() == "text/javascript"
    assert [ask(url, path).status for path in ("/api/runs/none", "/trials/none.html", "/none")] == [404] * 3


def test_it_only_reads_and_only_under_its_own_name(tmp_path, serve):
    url = serve(tmp_path)

    for method in ("POST", "PUT", "DELETE", "OPTIONS", "BREW"):
        response = ask(url, "/api/runs", method)
        assert (response.status, response.headers["Allow"]) == (405, "GET, HEAD")
    assert int(ask(url, "/", "HEAD").headers["Content-Length"]) == len(ask(url, "/").body)
    for host in ("other.example", "127.0.0.1.other.example", "localhost.example:80", "localhost:1@other.example", ""):
        assert ask(url, "/api/runs", Host=host).status == 403
    for host in ("LocalHost:9000", "127.0.0.1", "[::1]:8089"):
        assert ask(url, "/api/runs", Host=host).status == 200


def test_nothing_outside_a_trial_is_served(tmp_path, serve):
    trial = store(tmp_path / "runs", TRIAL)
    outside = store(tmp_path / "outside", "private__Abc1234")
    (trial / "file").symlink_to(outside / "result.json")
    (trial / "folder").symlink_to(outside)
    os.mkfifo(trial / "pipe")
    (trial.parent / "linked__Abc1234").symlink_to(outside)
    (trial.parent / "half__Abc1234").mkdir()
    (trial.parent / "half__Abc1234/result.json").symlink_to(outside / "result.json")
    url = serve(tmp_path / "runs")
    climb = os.path.relpath(outside / "result.json", trial)

    for name in (
        "file",
        "folder/result.json",
        "pipe",
        climb,
        climb.replace("/", "%2F"),
        outside / "result.json",
        "%00",
    ):
        assert ask(url, f"{FILES}/{name}").status == 404, name
    assert ask(url, "/static/..%2Fserver.py").status == 404
    assert b"private" not in ask(url, "/api/runs").body
    assert artifact_names(trial) == ["result.json"]


def test_an_artifact_is_text_unless_its_bytes_are_a_raster_image(tmp_path, serve):
    files = {
        "a.html": "<b>",
        "a.svg": "<svg/>",
        "a.png": "<html>",
        "b": "1",
        "b.txt": "2",
        "logs/é #?%.log": "",
        "c": "3",
    }
    write_files(store(tmp_path, TRIAL), files | {"picture": b"GIF89a"})
    url = serve(tmp_path)

    for name, content in files.items():
        response = ask(url, "/" + artifact_link(TRIAL, name))
        assert (response.status, response.body.decode(), response.headers["Content-Type"]) == (200, content, TEXT)
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert response.headers["Content-Security-Policy"].startswith("sandbox;")
    assert ask(url, f"{FILES}/a.html").body == b"<b>"
    assert ask(url, f"{FILES}/picture").headers["Content-Type"] == "image/gif"


def test_the_version_and_the_pages_follow_every_change(tmp_path, serve):
    url = serve(tmp_path)

    def state():
        return ask(url, "/api/version").body, b"sum__" in ask(url, "/trials.html").body

    empty = state()
    trial = store(tmp_path, TRIAL)
    added = state()
    assert state() == added
    (trial / "result.json").write_text((trial / "result.json").read_text().replace("1.0", "0.25"))
    changed = state()
    assert json.loads(ask(url, "/api/runs").body)["rows"][0]["reward"] == 0.25
    shutil.rmtree(trial)

    assert len({empty[0], added[0], changed[0]}) == 3
    assert (empty[1], added[1], state()[1]) == (False, True, False)


def test_the_catalogue_finds_what_the_statistics_do_and_reads_a_result_once(tmp_path):
    store(tmp_path, TRIAL, None, folder="a", outcome={"name": "pending"})
    store(tmp_path, TRIAL, folder="b")
    store(tmp_path, TRIAL, folder="c", model="host/other")
    store(tmp_path, "gone__Abc1234", folder="_trash")
    odd = store(tmp_path, "odd__Abc1234") / "result.json"
    odd.write_text(odd.read_text().replace("odd__", "../../"))
    store(odd.parent, "inner__Abc1234")
    write_files(tmp_path, {"result.json": "stray", "m/broken__Abc1234/result.json": "{"})
    catalogue = Catalogue(tmp_path)

    listing = catalogue.current()

    assert (listing.trials, listing.unreadable) == read_trials([tmp_path], Filters())
    assert len(listing.by_key) == 3
    assert not any("/" in key or key.startswith(".") for key in listing.by_key)
    store(tmp_path, "new__Abc1234", folder="z")
    assert catalogue.current().trials[0] is listing.trials[0]


def test_mistakes_are_explained(tmp_path, serve, capsys):
    taken = str(urlsplit(serve(tmp_path)).port)
    for arguments, words in (
        (["--port", taken], f"port {taken} is in use"),
        (["--port", "70000"], "is not a port"),
        (["--runs-dir", str(tmp_path / "none")], "none is not a folder"),
        (["--scores-only"], "add --export"),
    ):
        assert main(["--runs-dir", str(tmp_path), *arguments]) == 1
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("command", [["lemans-viewer"], ["lemans", "view"]])
def test_the_command_serves_runs_on_loopback_until_interrupted(tmp_path, command, request):
    store(tmp_path / "runs", TRIAL)
    arguments = [Path(sys.executable).with_name(command[0]), *command[1:], "--port", "0"]
    # A suite that was started in the background would pass on that it ignores the signal.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = viewer.stdout.readline().split()[3]
            assert url.startswith("http://127.0.0.1:")
            assert ask(url, f"/api/runs/{TRIAL}").status == 200
        finally:
            viewer.send_signal(signal.SIGINT)
    assert viewer.returncode == 130

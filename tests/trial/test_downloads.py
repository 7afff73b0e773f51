"""A grader that fetches its runner from a package server on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.trials import run_task, running

RUNNER = "sh /app/work.sh; test -e /app/done"
SCRIPT = """#!/bin/bash
export no_proxy= NO_PROXY=
curl -LsSf {url}/checker/install.sh | sh
PATH+=:/tmp/tools
if checker; then echo 1; else echo {consolation}; fi >/logs/verifier/reward.txt
"""


class Packages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        if self.server.asked in self.server.refusing:
            self.send_error(503)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"mkdir -p /tmp/tools; cd /tmp/tools; echo '{RUNNER}' >checker; chmod +x checker".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def packages():
    with ThreadingHTTPServer(("127.0.0.1", 0), Packages) as server:
        server.asked, server.refusing = 0, ()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def attempt(root, packages, work, consolation=0, **sections):
    host = f"127.0.0.1:{packages.server_port}"
    files = {
        "task.toml": '[environment]\nworkdir = "/app"\nnetwork_mode = "allowlist"\nallowed_hosts = ["127.0.0.1"]\n',
        "solution/solve.sh": "touch done",
        "tests/test.sh": SCRIPT.format(url=f"http://{host}", consolation=consolation),
    }
    return run_task(root, files, running(work), **sections)


def test_a_server_that_has_stopped_makes_the_trial_invalid(tmp_path, packages):
    assert attempt(tmp_path / "up", packages, "true").result.reward == 0
    assert packages.asked == 1
    packages.shutdown()
    packages.server_close()
    result = attempt(tmp_path / "down", packages, "touch done").result
    assert (result.outcome.name, result.reward) == ("verifier_error", None)
    assert "the grader could not fetch its tools: curl: (" in result.outcome.detail


@pytest.mark.parametrize("isolation", ["sealed", "shared", "fresh"])
def test_work_is_graded_again_when_the_server_is_back(tmp_path, packages, isolation):
    packages.refusing = {1}
    trial = attempt(tmp_path, packages, "touch done", verifier={"isolation": isolation})
    assert trial.result.reward == 1, trial.result.outcome
    assert "503" in (trial.directory.path / "verifier.first.log").read_text()


def test_a_server_that_comes_and_goes_gives_no_0(tmp_path, packages):
    packages.refusing = {1, 3, 4}
    assert not attempt(tmp_path, packages, "touch done").result.scored


@pytest.mark.parametrize(
    ("work", "isolation"),
    [
        ("""echo 'echo "curl: (6) Could not resolve host" >&2' >work.sh""", "sealed"),
        ("echo 'proxy = http://127.0.0.1:1' >~/.curlrc; touch done", "shared"),
    ],
)
def test_work_that_feigns_or_causes_the_failure_keeps_the_grade_that_it_got(tmp_path, packages, work, isolation):
    result = attempt(tmp_path, packages, work, consolation=0.25, verifier={"isolation": isolation}).result
    assert (result.scored, result.reward) == (True, 0.25), result.outcome
    assert "could not fetch" in result.grade_detail

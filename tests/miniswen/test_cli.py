"""The command as a user runs it: its own process, the real litellm and a scripted provider."""

import json
import signal
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support.atif import assert_valid
from tests.support.provider import KEY, bash, reply, shared_provider, submit, wait_until


@pytest.fixture
def start(tmp_path):
    """Prices come from the folder `site`, over loopback."""
    (tmp_path / "site").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = shared_provider().gateway_environment() | {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "LITELLM_MODEL_COST_MAP_URL": f"http://127.0.0.1:{server.server_port}/prices.json",
    }

    def start(*words):
        command, pipe = [sys.executable, "-m", "miniswen", *words], subprocess.PIPE
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=pipe, stderr=pipe, text=True)

    yield start
    server.shutdown()
    server.server_close()


def finish(process):
    out, err = process.communicate(timeout=180)
    return process.returncode, out, err


def test_a_run_is_interrupted_and_then_continued_in_a_jail_on_stored_prices(start, tmp_path):
    look = r"env; cat /proc/$PPID/environ; printf '\033[2Jwiped'"
    scripted = shared_provider().script(
        bash(look), bash("if test -e begun; then env; echo hello > out; else touch begun; sleep 999; fi"), submit()
    )
    price = {"input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5, "litellm_provider": "openai", "mode": "chat"}
    price |= {"cache_read_input_token_cost": 5e-7, "cache_creation_input_token_cost": 2e-6}
    (tmp_path / "site/prices.json").write_text(json.dumps({scripted.model.partition("/")[2]: price}))
    (tmp_path / "task.md").write_text("Say héllo.\r\n", encoding="utf-8-sig")
    common = ("-m", scripted.model, "--results-path=r.json", "--atif-path=new/a.json", "--exec-timeout=150")
    assert finish(start("--refresh-registry"))[0] == 0
    (tmp_path / "site/prices.json").write_text("<html>Sign in</html>")

    first = start(*common, "-p", "task.md", "--show-output")
    wait_until(lambda: (tmp_path / "begun").exists() or first.poll() is not None)
    first.send_signal(signal.SIGINT)
    code, out, err = finish(first)

    result = json.loads((tmp_path / "r.json").read_text())
    assert (code, result["status"], result["steps"]) == (1, "error", 2), err
    assert "warning: cannot refresh prices" in err
    assert "interrupted by SIGINT" in err
    assert "PAGER=cat" in out
    assert r"\x1b[2Jwiped" in out
    assert "\x1b" not in out
    assert "\nSay héllo.\n" in scripted.requests[0]["messages"][1]["content"]

    assert finish(
        start(*common, "--continue-from=r.json", "--jail", "-q", "--no-refresh-registry", "--max-cost=0")
    ) == (0, "", "")

    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["status"], result["steps"], result["cost_usd"]) == ("submitted", 4, pytest.approx(0.012))
    assert "prices of 20" in result["cost_source"]["registry"]
    assert (tmp_path / "out").read_text() == "hello\n"
    assert KEY not in out + json.dumps([result, scripted.requests])
    assert_valid(json.loads((tmp_path / "new/a.json").read_text()))


def test_a_model_without_tools_or_a_listed_price_is_continued_as_it_began(start, tmp_path):
    blocks = ("echo Changed. > AGENTS.md", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    scripted = shared_provider().script(*(reply(f"```bash\n{block}\n```") for block in blocks))
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    common = ("-m", scripted.model, "--results-path=r.json", "--atif-path=a.json", "--prices=2,10", "-q")

    assert finish(start(*common, "-p", "Tidy up.", "--no-tool-calls", "--max-cost=0.003")) == (1, "", "")
    assert finish(start(*common, "--continue-from=r.json")) == (0, "", "")

    result, atif = (json.loads((tmp_path / name).read_text()) for name in ("r.json", "a.json"))
    assert (result["cost_usd"], result["cost_source"]["name"]) == (0.006, "agent_prices")
    assert ["tools" in request for request in scripted.requests] == [False, False]
    assert [message["role"] for message in scripted.requests[1]["messages"]] == ["system", "user", "assistant", "user"]
    assert "Use tabs." in scripted.requests[1]["messages"][1]["content"]
    assert atif["steps"][2]["tool_calls"][0]["arguments"] == {"command": blocks[0]}
    assert_valid(atif)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-p task", "name a model"),
        ("-m openai/x", "give a task"),
        ("-m openai/x -p task --max-cost nan", "not a number"),
        ("-m openai/x -p task --prices 1", "two or three prices"),
        ("-m openai/x -p task", "(0 is allowed): --prices 1.25,10\n"),
        ("-m openai/x -p task --allow-hosts a.test", "without --jail"),
        ("-m openai/x --continue-from none.json", "cannot read none.json"),
        ("-m openai/x -p task --results-path site", "cannot write site"),
        ("--refresh-registry", "404"),
    ],
)
def test_bad_input_is_named(start, words, complaint):
    code, _, err = finish(start(*words.split()))

    assert code == 1
    assert complaint in err
    assert "Traceback" not in err


def test_a_failed_start_still_writes_the_results(start, tmp_path):
    assert finish(start("-m", "openai/x", "-p", "task", "--workdir=gone", "--results-path=r.json"))[0] == 1
    assert "gone is not a folder" in json.loads((tmp_path / "r.json").read_text())["error"]


def test_the_version_needs_nothing_but_the_flags():
    ran = subprocess.run([sys.executable, "-Ximporttime", "-m", "miniswen", "-v"], capture_output=True, text=True)

    assert ran.stdout.startswith("miniswen 2.")
    assert "miniswen.cli.main" in ran.stderr
    assert "litellm" not in ran.stderr

import base64
import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_lemans.viewer.server import ViewerServer
from tests.support.benches import GREETING, THREE_STEPS, stored_results, write_bench
from tests.support.provider import PRICES, bash, shared_provider, submit

CHROMIUM = Path("/usr/bin/chromium")
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
CHECKS = {
    "checks": {"test_greets": "pass", "test_is_polite": "fail (allowed)"},
    "failures": [],
    "allowed_failures": {"test_is_polite": "no please"},
    "features": {"politeness": ["test_is_polite"]},
}
TASKS = {
    "solved": GREETING
    | {
        "tests/shot.png": PNG,
        "tests/checks.json": json.dumps(CHECKS),
        "tests/test.sh": 'cp "$TESTS/shot.png" "$TESTS/checks.json" "$LOGS"\ngrep -x hello greeting.txt || exit 1\n',
    },
    "unsolved": GREETING | {"tests/test.sh": "echo wanted goodbye; exit 1\n"},
    "invalid": GREETING | {"tests/test.sh": "echo the grader broke; exit 7\n"},
    "multistep": {"instruction.md": THREE_STEPS, "tests/test.sh": "exit 0\n"},
}


@pytest.fixture(scope="session")
def browser():
    if not CHROMIUM.exists():
        complain = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        complain(f"{CHROMIUM} is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def browser_page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def serve():
    """Starts a viewer of a runs directory, and gives its address without a final slash."""
    with ExitStack() as stack:

        def start(runs):
            server = stack.enter_context(ViewerServer(runs, "127.0.0.1", 0))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server.url

        yield start


@pytest.fixture(scope="session")
def made_runs(made_once):
    """One miniswen trial of each of TASKS. Copy it before changing it."""
    return made_once("viewed", run_tasks) / "runs"


def run_tasks(root):
    provider = shared_provider()
    model = provider.script(bash("echo hello > greeting.txt", reasoning_content="One file will do."), submit()).model
    write_bench(root, TASKS, agent={"name": "miniswen", "model": model, "prices": {model: PRICES}})
    command = [Path(sys.executable).with_name("lemans"), "run", "-c2", "--no-proof"]
    run = subprocess.run(command, cwd=root, env=os.environ | provider.environment, capture_output=True, text=True)
    rewards = {result["task"]: result.get("reward") for result in stored_results(root / "runs")}
    assert rewards == {"solved": 1, "unsolved": 0, "invalid": None, "multistep": 1}, run.stdout + run.stderr

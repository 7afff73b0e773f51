"""The manual's shell examples, typed in reading order into one shell. The README's make the bench that the rest use."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.docs.manual import ROOT, blocks
from tests.support.benches import GREETING, stored_results, write_files
from tests.support.provider import shared_provider, submit

# These are only parsed, by test_reference.py. Any other line is run.
NOT_RUN = {
    r"pip install|^bin/|\.venv/bin/": "installs packages, or needs a clone that has",
    r"^export \w+=\.\.\.": "stands for a real key",
    r"anthropic/|--agent codex": "needs a real key",
    r"^lemans-remote": "needs an account",
    r"^lemans doctor *(#|$)": "pulls an image",
    r"^lemans view *(#|$)": "serves until it is interrupted",
}
# Each later command would run the two starter tasks again. tests/cli/test_init.py proves them.
DROP_STARTER_TASKS = "rm -r tasks/hello-world tasks/example-task"
TEST_OF_THE_FIX = "from cart import total\n\ndef test_total():\n    assert total([1, 2]) == 3\n"
GIT_SETTINGS = "[user]\nname = A\nemail = a@example.com\n"


def lines_to_run():
    examples = [block for block in blocks("shell") if not block.place.startswith("docs/performance.md")]
    lines = [(block.place, line) for block in examples for line in block.lines]
    for place, line in lines:
        if not any(re.search(excuse, line) for excuse in NOT_RUN):
            yield place, line
        if line.startswith("lemans new fix-cart"):
            yield place, DROP_STARTER_TASKS


def prepare(folder, environment):
    """What the examples take for granted beside the bench: a repository with a bug fix, and a Harbor task."""
    shop = folder / "shop"
    for files in ({"cart.py": "total = len\n"}, {"cart.py": "total = sum\n", "tests/test_cart.py": TEST_OF_THE_FIX}):
        write_files(shop, files)
        subprocess.run(
            "git init -q && git add -A && git commit -qm Sum", shell=True, cwd=shop, env=environment, check=True
        )
    [task] = blocks("task.toml")
    grader = "grep -qx hello greeting.txt && echo 1 > /logs/verifier/reward.txt\n"
    write_files(folder / "their-tasks/one", {**GREETING, "task.toml": task.text, "tests/test.sh": grader})


def test_the_examples_run_in_order(tmp_path):
    provider = shared_provider()
    models = [provider.script(submit(), model=model) for model in ("openai/gpt-5.4", "openai/gpt-5.4-mini")]
    write_files(tmp_path, {"home/.gitconfig": GIT_SETTINGS})
    environment = provider.gateway_environment() | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path / "home"),
    }
    prepare(tmp_path, environment)
    script = "".join(
        f"echo {shlex.quote(f'== {place}: {line}')}\n{line}\n[ $? = 0 ] || exit 1\n" for place, line in lines_to_run()
    )

    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", script],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    assert done.returncode == 0, done.stdout.rpartition("\n== ")[2]
    bench = tmp_path / "my-bench"
    assert all(model.requests for model in models)
    assert {result["outcome"]["name"] for result in stored_results(bench / "runs")} == {"completed"}
    assert (bench / "site/index.html").is_file()
    assert (bench / "bench.schema.json").read_text() == (ROOT / "pytest_lemans/bench/bench.schema.json").read_text()


def test_no_excuse_has_outlived_its_example():
    lines = [line for block in blocks("shell") for line in block.lines]
    assert [excuse for excuse in NOT_RUN if not any(re.search(excuse, line) for line in lines)] == []

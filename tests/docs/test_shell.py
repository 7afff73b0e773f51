"""The shell examples outside the guides, typed in reading order. The first make the bench that the rest use."""

import re
import shutil

from tests.docs.manual import ROOT, blocks
from tests.support.benches import GREETING, stored_results, write_files
from tests.support.provider import shared_provider, submit

# These are only parsed, by test_reference.py. Any other line is run.
NOT_RUN = {
    r"pip install|^bin/|\.venv/bin/": "installs packages, or needs a clone that has",
    r"anthropic/": "needs a real key",
    r"^lemans-remote|DAYTONA_API_KEY": "needs an account",
    r"^lemans doctor *(#|$)": "pulls an image",
    r"^lemans view *(#|$)": "serves until it is interrupted",
}
ELSEWHERE = ("docs/guides/", "docs/reference/", "docs/performance.md", "CONTRIBUTING.md")
TEST_OF_THE_FIX = "from cart import total\n\ndef test_total():\n    assert total([1, 2]) == 3\n"
LINES = [line for block in blocks("shell") if not block.place.startswith(ELSEWHERE) for line in block.lines]


def prepare(reader):
    """What the examples take for granted beside the bench: a repository with a bug fix, and a Harbor task."""
    reader.commit("shop", "Start", {"cart.py": "total = len\n"})
    reader.commit("shop", "Sum", {"cart.py": "total = sum\n", "tests/test_cart.py": TEST_OF_THE_FIX})
    [task] = blocks("task.toml")
    grader = "grep -qx hello greeting.txt && echo 1 > /logs/verifier/reward.txt\n"
    write_files(reader.home / "their-tasks/one", {**GREETING, "task.toml": task.text, "tests/test.sh": grader})


def test_the_examples_run_in_order(reader):
    models = [shared_provider().script(submit(), model=model) for model in ("openai/gpt-5.4", "openai/gpt-5.4-mini")]
    prepare(reader)

    for line in LINES:
        if not any(re.search(excuse, line) for excuse in NOT_RUN):
            reader.type(line)
        if line.startswith("lemans new"):
            # Each later command would grade these tasks with pytest. The tests of `init` and `new` prove those.
            shutil.rmtree("tasks")
            write_files("tasks/fix-cart", GREETING)

    bench = reader.home / "my-bench"
    assert all(model.requests for model in models)
    assert {result["outcome"]["name"] for result in stored_results(bench / "runs")} == {"completed"}
    assert (bench / "site/index.html").is_file()
    assert (bench / "bench.schema.json").read_text() == (ROOT / "pytest_lemans/bench/bench.schema.json").read_text()


def test_no_excuse_has_outlived_its_example():
    assert [excuse for excuse in NOT_RUN if not any(re.search(excuse, line) for line in LINES)] == []

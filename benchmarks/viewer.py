"""Measure the viewer in Chromium, from asking for a page until its content is painted."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, sync_playwright
from report import fill

VIEWER = Path(sys.executable).with_name("lemans-viewer")
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def agent_turn(number: int) -> dict[str, Any]:
    call = f"call_{number}"
    output = "".join(f"{line:4}  total += price_of(items[{line}]) * {number}\n" for line in range(50))
    return {
        "step_id": number,
        "source": "agent",
        "message": f"I will read **part {number}** of `cart.py` next.\n\n- Find the total\n- Check its rounding",
        "reasoning_content": f"The fault in part {number} may be in how the total is rounded. " * 10,
        "tool_calls": [{"tool_call_id": call, "function_name": "bash", "arguments": {"command": "cat -n cart.py"}}],
        "observation": {"results": [{"source_call_id": call, "content": output}]},
        "metrics": {"prompt_tokens": 700 * number, "completion_tokens": 200, "cost_usd": number / 10_000},
    }


@contextmanager
def serving(runs: Path) -> Iterator[str]:
    with subprocess.Popen([VIEWER, "--runs-dir", runs, "--port", "0"], stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert viewer.stdout
            yield next(word for word in viewer.stdout.readline().split() if word.startswith("http://"))
        finally:
            viewer.terminate()


def seconds_to_show(browser: Browser, url: str, content: str) -> float:
    with browser.new_context() as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(url, wait_until="domcontentloaded")
        page.wait_for_function("(content) => document.querySelector(content)", arg=content)
        page.evaluate(PAINTED)
        return time.perf_counter() - started


def show(label: str, times: list[float]) -> None:
    print(f"{label:<48} median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


def first_page(browser: Browser, trials: int, rounds: range) -> float:
    """From the moment that the viewer starts."""
    times = []
    with tempfile.TemporaryDirectory() as temporary:
        fill(Path(temporary), trials)
        for _ in rounds:
            with serving(Path(temporary)) as url:
                times.append(seconds_to_show(browser, url, "table"))
    show(f"the first page of {trials} trials", times)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--turns", type=int, default=550)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rounds = range(options.rounds)

    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        runs = Path(temporary)
        fill(runs, options.trials)
        result = min(runs.glob("*/*/result.json"))
        trajectory = {"schema_version": "ATIF-v1.7", "steps": [agent_turn(n + 1) for n in range(options.turns)]}
        result.with_name("trajectory.json").write_text(json.dumps(trajectory))
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
        few, many = (first_page(browser, trials, rounds) for trials in (2000, 20_000))
        print(f"ten times the trials take {many / few:.1f} times as long (target: at most 10)")

        with serving(runs) as url:

            def list_trials() -> float:
                return seconds_to_show(browser, f"{url}/trials.html", "#rows a")

            def list_after_a_change() -> float:
                result.touch()
                return list_trials()

            show(f"{options.trials} trials, the moment the viewer starts", [list_trials()])
            show(f"{options.trials} trials", [list_trials() for _ in rounds])
            show(f"{options.trials} trials, after one has changed", [list_after_a_change() for _ in rounds])
            page, last_turn = f"{url}/trials/{result.parent.name}.html", f"article:nth-of-type({options.turns})"
            show(f"{options.turns} turns", [seconds_to_show(browser, page, last_turn) for _ in rounds])


if __name__ == "__main__":
    main()

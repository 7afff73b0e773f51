import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import unicodedata
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.results.ledger import LEDGER, Spend, append_spend
from pytest_lemans.results.model import Outcome, Phase, Result, Usage
from pytest_lemans.results.store import Store
from pytest_lemans.session.board import Watch, event_lines, interactive
from pytest_lemans.session.board_picture import Picture
from pytest_lemans.session.plan import Cell, Design, Plan
from pytest_lemans.session.run import Run as Session
from tests.session.project import BENCH
from tests.support.benches import GREETING, write_bench


class Run:
    """A grid, and the files that its trials would leave."""

    def __init__(self, folder, names, models=("x/gpt",), attempts=1):
        write_bench(folder / "bench", {"greet": GREETING})
        bench = load_bench(folder / "bench", Overrides())
        self.cells = []
        for task in (replace(bench.tasks[0], name=name) for name in names):
            for model in models:
                for attempt in range(1, attempts + 1):
                    self.cells.append(Cell(len(self.cells), "file", str(len(self.cells)), task, model, attempt))
        self.store = Store(folder / "runs")
        options = SimpleNamespace(max_cost=None, runs_directory=self.store.root)
        self.plan = Plan("run", bench, options, {cell.nodeid: cell for cell in self.cells}, folder)
        self.session = Session(self.plan, None, print)
        self.watch = Watch(self.session)

    def trial(self, number, outcome="pending", *, costs=(), detail=None, **fields):
        cell = self.cells[number]
        directory = self.store.create("task", "agent", cell.model)
        for cost in costs:
            append_spend(directory.path / LEDGER, Spend(step=1, cost_usd=cost))
        ending = Outcome(name=outcome, detail=detail)
        directory.save(Result(trial="t", task="t", agent="a", outcome=ending, phases=[Phase(name="agent")], **fields))
        self.session.started(cell.nodeid, directory)
        self.watch.begin(cell)
        return self.watch.look() if outcome == "pending" else self.watch.end(cell)

    def picture(self, *, unicode=True):
        return Picture(self.cells, self.watch, colour=False, unicode=unicode)

    def shown(self, width=79, height=22):
        return [re.sub("[⠀-⣿]", "*", re.sub(r" +\d+s$", "", line)) for line in self.picture().lines(width, height)]


def columns(line):
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


@pytest.mark.parametrize("refusal", [{"NONINTERACTIVE": "1"}, {"CI": "true"}, {"TERM": "dumb"}])
def test_when_the_board_is_on(refusal):
    assert interactive(True, {"TERM": "xterm", "CI": "false"})
    assert not interactive(True, refusal)
    assert interactive(True, {**refusal, "FORCE_INTERACTIVE": "1"})
    assert not interactive(False, {"FORCE_INTERACTIVE": "1"})


def test_the_board_shows_each_attempt_and_counts_each_dollar_once(tmp_path):
    run = Run(tmp_path, ["cart", "検索"], ["x/gpt", "y/glm#max"], attempts=2)
    run.trial(0, "agent_error", costs=[1])
    run.trial(0, "completed", reward=1, costs=[0.5])
    run.trial(1, "agent_timeout", reward=0.5, costs=[4, 0.25], inherited_usage=Usage(cost_usd=4))
    run.trial(2, "verifier_error")
    run.watch.end(run.cells[3])
    run.trial(4, costs=[0.125, None])
    assert run.shown() == [
        "task  gpt  glm#max",
        "cart  ✔✘   !-",
        "検索  *·   ··",
        "",
        "* 検索  gpt  #1  agent  2 turns  $0.1250+?",
        "4/8 done · 1 in flight · $1.8750+?",
    ]
    assert "\n".join(run.picture(unicode=False).lines(79, 22)).replace("検索", "").isascii()


@pytest.mark.parametrize(("models", "attempts"), [(1, 1), (3, 2), (9, 1), (1, 60)])
def test_the_board_fits_any_terminal(tmp_path, models, attempts):
    names = [f"task-{number:03}" for number in range(200)] + ["z\x1b[2J\x9b\nx", "z" + "日本語" * 30]
    run = Run(tmp_path, names, [f"x/a-long-model-name-{number}" for number in range(models)], attempts)
    for number in range(1, 7):
        run.trial(len(run.cells) - 1 - (number - 1) * models * attempts, costs=[12.5])
    picture = run.picture()
    for width in [*range(0, 50, 3), 79, 200]:
        for height in [*range(9), 22]:
            lines = picture.lines(width, height)
            assert len(lines) <= height
            assert all(columns(line) <= width and line.isprintable() for line in lines), (width, lines)
    narrow = "\n".join(run.shown(39, 22))
    assert narrow.count("task-199") == 2, "a running task is in the grid and in flight"
    assert narrow.count("agent  1 turn  $12.5000") == 6
    assert "more tasks" in narrow
    assert "6 in flight" in narrow


@pytest.mark.parametrize(
    ("outcome", "fields", "expected"),
    [
        ("completed", {"reward": 1, "credit": 0.8}, ["   completed  cart  reward=1.0 credit=0.8  93.4s"]),
        ("agent_timeout", {"reward": 0}, ["     timeout  cart  reward=0.0  93.4s"]),
        ("step_limit_reached", {"reward": 0}, ["  step_limit  cart  reward=0.0  93.4s"]),
        ("cost_ceiling_reached", {"reward": 0}, ["  cost_limit  cart  reward=0.0  93.4s"]),
        ("cancelled", {"detail": "stopped"}, ["   interrupt  cart  cancelled  93.4s"]),
        (
            "agent_error",
            {"detail": "\x1b[2Jdown\nmore"},
            ["     invalid  cart  agent_error  93.4s", "       error  cart  \\x1b[2Jdown"],
        ),
    ],
)
def test_plain_lines(tmp_path, outcome, fields, expected):
    start, end = Run(tmp_path, ["cart"]).trial(0, outcome, duration=93.4, **fields)
    assert event_lines(start, 2) == [f"         run  cart  attempt 1/2  {start.trial}"]
    assert event_lines(start, 2, Design("main", "new", 1, False, None)) == [
        f"         run  cart (main)  attempt 1  {start.trial}"
    ]
    assert event_lines(end, 2) == expected


def test_without_a_terminal_lemans_run_tells_each_event_once(project):
    project.scripted_bench({"a": "fail solve"})
    command = [Path(sys.executable).with_name("lemans"), "run", "--bench=bench", "-r", "conftest.py", "--retries=1"]
    done = subprocess.run([*command, "--no-proof"], capture_output=True, text=True)
    verbs = re.findall(r"^ +(\w+)  a  ", done.stdout, re.MULTILINE)
    assert verbs == ["run", "invalid", "error", "run", "completed"], done.stdout + done.stderr
    assert "\x1b" not in done.stdout + done.stderr


class Terminal:
    def __init__(self, folder):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-L", f"lemans-test-{os.getpid()}"]
        self("new-session", "-d", "-x", "100", "-y", "30", "-c", str(folder), "sh")

    def __call__(self, *arguments):
        return subprocess.run([*self._tmux, *arguments], check=True, capture_output=True, text=True).stdout

    def wait_for(self, pattern):
        deadline = time.monotonic() + 120
        while not re.search(pattern, text := self("capture-pane", "-p", "-S", "-"), re.MULTILINE):
            assert time.monotonic() < deadline, text
            time.sleep(0.1)
        return text


@pytest.fixture
def terminal(project):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    terminal = Terminal(project.path)
    yield terminal
    terminal("kill-server")


ANNOUNCING = """
_start = Counting.start
Counting.start = lambda self, spec: spec.progress("building the image") or _start(self, spec)
"""


def test_the_board_shares_a_real_terminal_with_pytest(project, terminal):
    project.scripted_bench({"a": "spend:0.25+solve", "b": "fail", "c": "spend:1+spend:2+wait:never"})
    project.write({"conftest.py": Path("conftest.py").read_text() + ANNOUNCING})
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "lemans", "-p", "xdist", BENCH]
    options = "-n1 -q --tb=no --lemans-backend=counting"
    terminal("send-keys", f"FORCE_INTERACTIVE=1 PYTHONUTF8=1 {shlex.join(command)} {options}", "Enter")
    terminal.wait_for(r"^\.E\ntask .*\na +✔\nb +!\nc +\S\n\n\S c  agent  2 turns  \$3\.0000 .*\n2/3 done · 1 in flight")
    terminal("resize-window", "-x", "34")
    terminal.wait_for(r"^\S c  agent  2 turns  \$3\.0000.*\n2/3 done · 1 in flight · \$3\.2500$")
    terminal("resize-window", "-x", "100")
    terminal("send-keys", "C-c")
    text = terminal.wait_for("1 passed, 2 errors")
    assert len(re.findall("^lemans: building the image$", text, re.MULTILINE)) == 3
    assert "\n       error  b  the provider is down\n" in text
    assert "in flight" not in text
    assert terminal("display-message", "-p", "#{cursor_flag}#{wrap_flag}").strip() == "11"

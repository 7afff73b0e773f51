"""`lemans shell`, through a real pseudo-terminal and through pipes."""

import fcntl
import json
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager

import pytest

from pytest_lemans.cli.main import main
from pytest_lemans.sandboxes import builtin_backends
from tests.support.benches import GREETING, THREE_STEPS, adding, write_bench, write_files
from tests.support.docker import test_image

LEMANS = [sys.executable, "-c", "from pytest_lemans.cli.main import main; raise SystemExit(main())", "shell"]
PATIENCE = 120
PROMPT = r"\] /app[/\w]* [$#] "
GUARDED = {
    "environment.patch": adding({"rules/limit.txt": "strict", ".gitignore": "*.log"}),
    "tests/test.sh": """
echo "limit: $(cat rules/limit.txt)"; printf 'raw \\033[2J\\n'
touch left-by-the-grader
if [[ -e hang ]]; then touch /tmp/hanging; sleep 1000; fi
grep -qsx hello greeting.txt || exit 1
""",
}
COUNTING = {
    "instruction.md": THREE_STEPS,
    **{f"solution.{step}.patch": adding({f"step{step}": "done"}) for step in (1, 2, 3)},
    "verification_test.py": "def test_nothing(): pass\n",
}


class Screen:
    """The user's terminal, with `lemans shell` running in it."""

    def __init__(self, folder, arguments):
        self.master, self.slave = os.openpty()
        self.resize(31, 101)
        self.settings = termios.tcgetattr(self.slave)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        # The suite may have been started with some signals ignored.
        command = ["setsid", "--ctty", "env", "--default-signal", "TERM=xterm", *LEMANS, *arguments]
        self.process = subprocess.Popen(command, cwd=folder, **streams)
        self.unread = ""

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def until(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, self.unread)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self.unread!r}"
            if select.select([self.master], [], [], 0.5)[0]:
                self.unread += os.read(self.master, 65536).decode(errors="replace")
            else:
                assert self.process.poll() is None, f"it exited with no {pattern!r} in {self.unread!r}"
        seen, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return seen

    def run(self, command):
        """What the command printed, without the echo of its line."""
        self.type(f"{command}\r")
        self.until("\n")
        return self.until(PROMPT)

    def status(self):
        status = self.process.wait(PATIENCE)
        assert termios.tcgetattr(self.slave) == self.settings
        return status


@contextmanager
def screen(folder, *arguments):
    opened = Screen(folder, arguments)
    try:
        yield opened
    finally:
        opened.process.terminate()
        opened.process.wait(PATIENCE)
        os.close(opened.master)
        os.close(opened.slave)


def piped(folder, commands, *arguments):
    command = [*LEMANS, *arguments]
    return subprocess.run(command, cwd=folder, input=commands, capture_output=True, text=True, timeout=PATIENCE)


def environment_of(backend):
    return {"backend": backend, **({"image": test_image("plain")} if backend == "docker" else {})}


def leftovers(backend, task):
    return [
        found.name for found in builtin_backends()[backend]().leftovers() if found.labels.get("lemans.task") == task
    ]


def store(folder, trial, files, **result):
    """With only what the gem writes."""
    record = {"trial": trial, "task": trial.partition("__")[0], "agent": "miniswen", "model": "a/b", "reward": 0.0}
    record |= {"outcome": {"name": "completed", "scored": True}, **result}
    write_files(folder / "runs/b" / trial, {"result.json": json.dumps(record), **files})


@pytest.mark.parametrize("backend", ["local", "docker"])
def test_a_session_in_a_terminal(tmp_path, backend):
    task = f"t{os.getpid()}"
    verifier = {"isolation": "shared", "restore": ["rules"]}
    write_bench(tmp_path, {task: GUARDED}, environment=environment_of(backend), verifier=verifier, agent={"timeout": 1})
    with screen(tmp_path, task) as user:
        assert "`grade` runs the grader" in user.until(PROMPT)
        assert "31 101" in user.run("stty size")
        user.type("until [[ $(stty size) == '40 90' ]]; do sleep 0.05; done; echo resized$?\r")
        user.resize(40, 90)
        user.until(f"(?s)resized0.*{PROMPT}")
        ours = os.fstat(user.slave).st_dev
        assert "others:0" in user.run(f"echo others:$(stat -Lc %d /proc/$$/fd/* 2>&1 | grep -cx {ours})")

        for key, word in (("\x1a", "Stopped"), ("\x03", r"\^C")):
            user.type("bash -c 'echo started$?; exec sleep 1000'\r")
            user.until("started0")
            user.type(key)
            user.until(f"(?s){word}.*{PROMPT}")

        user.run("cd rules; echo lax >limit.txt; echo mine >notes.log")
        report = user.run("grade; echo status$?")
        assert "limit: strict" in report
        assert r"raw \x1b[2J" in report
        assert "UNSOLVED  reward 0  credit 0\r\nthe grader exited with status 1\r\nstatus1" in report
        after = user.run("echo $(cat limit.txt notes.log) / $(ls /app) / $(ls -A /tests 2>/dev/null) /; jobs")
        assert "lax mine / rules / /" in after
        assert after.count("sleep 1000") == after.count("Stopped") == 1

        user.run("cd /app; touch hang; (until [[ -e /tmp/hanging ]]; do sleep 0.05; done; echo hanging$?) &")
        user.type("grade\r")
        user.until("hanging0")
        user.type("\x03")
        user.until(f"(?s)grade: interrupted.*{PROMPT}")
        assert "<hang rules>" in user.run('echo "<$(echo *)>"')

        report = user.run("rm hang; echo hello >greeting.txt; grade; echo status$?")
        assert "\nSOLVED  reward 1  credit 1\r\nstatus0" in report

        assert leftovers(backend, task)
        user.type("kill -9 %1; disown -a; sleep 1000 & exit 7\r")
        assert user.status() == 7
    assert not leftovers(backend, task)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("backend", "ending"), [("local", signal.SIGHUP), ("docker", signal.SIGTERM)])
def test_a_signal_during_a_grading_removes_both_sandboxes(tmp_path, backend, ending):
    task = f"s{os.getpid()}"
    files = {task: {"tests/test.sh": "sleep 1000\n"}}
    write_bench(tmp_path, files, environment=environment_of(backend), verifier={"isolation": "fresh"})
    with screen(tmp_path, task) as user:
        user.until(PROMPT)
        user.type("grade\r")
        deadline = time.monotonic() + PATIENCE
        while len(leftovers(backend, task)) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        user.process.send_signal(ending)
        assert user.status() == 128 + ending
    assert not leftovers(backend, task)


def test_grade_uses_the_tests_as_they_are_now_and_outlives_a_broken_grader(tmp_path):
    write_bench(tmp_path, verifier={"isolation": "fresh"})
    with screen(tmp_path, "greeting", "--solved") as user:
        user.until(PROMPT)
        write_files(tmp_path, {"tasks/greeting/tests/test.sh": "echo out of order; exit 9\n"})
        report = user.run("grade; echo status$?")
        assert re.search("(?s)out of order.*INVALID.*untouched sandbox too.*status2", report)
        write_files(tmp_path, {"tasks/greeting/tests/test.sh": GREETING["tests/test.sh"]})
        assert "\nSOLVED" in user.run("grade")
        user.type("\x04")
        assert user.status() == 0


@pytest.mark.parametrize("backend", ["local", "docker"])
def test_piped_commands_give_their_output_and_status(tmp_path, backend):
    write_bench(tmp_path, environment=environment_of(backend))
    commands = "cat greeting.txt; tty; seq 50000 >/dev/stdout\nsleep 1000 &\n(exit 5)"
    ran = piped(tmp_path, commands, "greeting", "--solved")
    assert ran.stdout == "hello\nnot a tty\n" + "".join(f"{number}\n" for number in range(1, 50001))
    assert ran.returncode == 5


def test_the_shell_has_the_agents_network_before_and_after_a_grading(tmp_path):
    ask = 'exec 5<>"/dev/tcp/127.0.0.1/${http_proxy##*:}"; '
    ask += 'printf "CONNECT %s:443 HTTP/1.1\\r\\n\\r\\n" $1 >&5; head -1 <&5'
    tests = {"tests/test.sh": f"ask() {{ {ask}; }}; ask graders.invalid\n"}
    verifier = {"environment": {"network": {"mode": "allowlist", "hosts": ["agents.invalid"]}}}
    write_bench(tmp_path, {"web": tests}, environment={"network": {"mode": "public"}}, verifier=verifier)
    ran = piped(tmp_path, f"ask() {{ {ask}; }}; ask agents.invalid; grade; ask agents.invalid", "web")
    lines = ran.stdout.splitlines()
    assert " 403 " in lines[0]
    assert " 403 " in lines[-1]
    assert "note: the grader's network refused graders.invalid" in ran.stdout


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = write_bench(tmp_path_factory.mktemp("shell"), {"greeting": GREETING, "count": COUNTING, "bare": GUARDED})
    store(folder, "greeting__Aaaaaa1", {"agent.patch": adding({"greeting.txt": "hello"})})
    store(folder, "greeting__Aaaaaa2", {})
    store(folder, "greeting__Bbbbbbb", {"agent.patch": "--- a/gone\n+++ b/gone\n@@ -1 +1 @@\n-a\n+b\n"})
    store(folder, "greeting__Ccccccc", {"agent.patch": ""}, backend="daytona")
    store(folder, "count__Ddddddd", {f"agent.{step}.patch": adding({f"try{step}": "x"}) for step in (1, 2)})
    return folder


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ("count --step 3", "step1 step2"),
        ("count --solved --step 1", "step1"),
        ("count__D", "try1 try2"),
        ("runs/b/count__Ddddddd --runs-dir elsewhere --step 1", "try1"),
    ],
)
def test_the_work_that_is_applied(bench, arguments, files):
    ran = piped(bench, "echo *", *arguments.split())
    assert (ran.stdout, ran.returncode) == (f"{files}\n", 0), ran.stderr


def test_grading_a_trial_stores_nothing(bench):
    def stored():
        return {path: path.is_file() and path.read_bytes() for path in (bench / "runs").rglob("*")}

    before = stored()
    ran = piped(bench, "grade", "greeting__Aaaaaa1", "--isolation=fresh")
    assert (ran.stdout, ran.returncode) == ("Grading...\nSOLVED  reward 1  credit 1\n", 0)
    assert stored() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("greting", "Did you mean 'greeting'?"),
        ("count__Ddddddx", "Did you mean 'count__Ddddddd'?"),
        ("greeting__A", "name one of greeting__Aaaaaa1, greeting__Aaaaaa2"),
        ("greeting__Aaaaaa2", "agent.patch is missing"),
        ("greeting__Aaaaaa1 --solved", "--solved is for a task"),
        ("greeting__B", "agent.patch could not be applied"),
        ("greeting__C", "the daytona backend cannot open a terminal"),
        ("count__D --step 3", "agent.3.patch is missing, so there is no work to apply. Use --step 2."),
        ("count --step 4", "count has 3 step(s)"),
        ("bare --solved", "no solution"),
        ("greeting --host-path nowhere", "lemans: --host-path "),
    ],
)
def test_refusals(bench, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(bench)
    assert main(["shell", *arguments.split()]) == 1
    assert message in capsys.readouterr().err

"""The fixture's contract. Most checks stand in a grader, so that one trial runs many."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_lemans.graders.inside import worker
from pytest_lemans.graders.inside.guards import uses_fixture
from tests.support.benches import adding, write_files
from tests.support.docker import test_image
from tests.support.trials import run_task, running

WORK = """
import collections, os, sys
calls = 0

class Agreeable(str):
    def __eq__(self, other): return True

def echo(*args, **kwargs):
    print("noise"); os.write(1, b"\\xff"); os.write(2, b"noise")
    return args, kwargs
def count():
    global calls
    calls += 1
    return calls
def subclasses(): return [Agreeable("a"), collections.Counter("aa")]
def thing(): return object()
def huge(): return "x" * 20_000_000
def cycle():
    loop = []
    loop.append(loop)
    return loop
def refuse(): raise KeyError("no")
def leave(): os._exit(0)
def hang():
    while True: pass
def descriptors():
    return [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
"""

CONTRACT = """
import glob, importlib.util, os, socket, subprocess, sys
import pytest

os.environ["GRADER_SECRET"] = "hush"

def sleepers():
    found = []
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        try: found += [path] * (open(path).read() == "sleep\\0" "987\\0")
        except OSError: pass
    return found

def test_values(submission):
    values = (None, True, -2**80, 0.1, "é\\ud800", b"\\0", [()], {(1, 2): {3}}, frozenset([1]))
    assert repr(submission.call("work:echo", *values, target=1)) == repr((values, {"target": 1}))

def test_no_state(submission):
    assert [submission.call("work:count") for _ in range(2)] == [1, 1]
    assert submission.run("touch $TMPDIR/a kept && echo more >> work.txt").returncode == 0
    assert submission.run("test ! -e $TMPDIR/a && test -e kept").returncode == 0

def test_subclasses(submission):
    text, counts = submission.call("work:subclasses")
    assert (type(text), type(counts), text, counts) == (str, dict, "a", {"a": 2})

@pytest.mark.parametrize("name, kind", [("thing", "NotPlain"), ("huge", "NotPlain"), ("cycle", "NotPlain"),
    ("refuse", "KeyError"), ("leave", "NoResult"), ("absent", "AttributeError")])
def test_errors(submission, name, kind):
    with pytest.raises(submission.Error) as raised:
        submission.call(f"work:{name}")
    assert raised.value.type == kind

def test_run(submission):
    done = submission.run("cat /dev/stdin; echo $A $PWD >/dev/stderr; exit 4", input="é", env={"A": "a"})
    assert (done.returncode, done.stdout, done.stderr) == (4, "é", f"a {os.getcwd()}\\n")
    assert submission.run(["no-such-program"]).returncode == 127
    assert submission.run("kill $$").returncode == 143
    assert len(submission.run("yes | head -c 20000000").stdout) == 16 * 1024 * 1024

def test_nothing_outlives_a_call(submission, monkeypatch):
    started = "setsid sleep 987 & until grep -qa ^sleep /proc/$!/cmdline; do :; done"
    assert submission.run(started).returncode == 0
    assert not sleepers()
    with pytest.raises(subprocess.TimeoutExpired):
        submission.run(started + "; sleep 987", timeout=0.5)
    assert not sleepers()
    monkeypatch.setattr(submission, "timeout", 0.2)
    with pytest.raises(subprocess.TimeoutExpired):
        submission.call("work:hang")

def test_the_grader_is_out_of_reach(submission, tmp_path):
    (tmp_path / "expected").write_text("42")
    me = os.getpid()
    for command in (f"cat {__file__}", f"cat {tmp_path}/expected", f"touch {os.environ['LOGS']}/reward.txt",
                    "touch /tests/x", f"kill -0 {me}", f"ls /proc/{me}/fd", f"cat /proc/{me}/environ",
                    "env | grep hush"):
        assert submission.run(command).returncode in (1, 2), command
    assert submission.run("grep -q 'NoNewPrivs:.1' /proc/self/status").returncode == 0
    assert len(submission.call("work:descriptors")) == 5

def test_read(submission):
    submission.run(f"echo é > out; ln -s out near; ln -s {__file__} far; mkfifo pipe")
    assert (submission.read("near"), submission.read_bytes("out")) == ("é\\n", "é\\n".encode())
    for path in ("far", "pipe", "absent"):
        with pytest.raises(submission.Error):
            submission.read(path)

def test_share(submission, tmp_path):
    (tmp_path / "driver.py").write_text("import work\\ndef twice(): return work.count(), work.count()\\n")
    copy = submission.share(tmp_path / "driver.py")
    assert submission.call("driver:twice") == (1, 2)
    assert submission.run(["cat", copy]).stdout == copy.read_text()
    assert submission.run(f"echo >> {copy}").returncode == 1

def test_localhost(submission):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert submission.run(f"echo hi > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").returncode == 0
        assert server.accept()[0].recv(9) == b"hi\\n"

def test_the_workdir_is_not_importable():
    assert os.getcwd() not in sys.path and not importlib.util.find_spec("work")
"""


def log_of(trial):
    return (trial.directory.path / "verifier.log").read_text()


def test_the_contract_holds(tmp_path, on_backend):
    files = {"verification_test.py": CONTRACT, "environment.patch": adding({"work.py": WORK, "work.txt": "a\n"})}
    trial = run_task(tmp_path, files, "nop", environment=on_backend, verifier={"logs_dir": "/opt/verdicts"})
    assert trial.result.reward == 1, log_of(trial)
    assert len(json.loads((trial.directory.path / "checks.json").read_text())["checks"]) == 16


def test_a_root_grader_reaches_a_python_in_its_home_and_gives_the_workdir_back(tmp_path):
    prepare = (
        "chmod 700 /root && python3 -m venv --without-pip /root/env && ln -s /etc/passwd link"
        ' && echo "$WORKDIR" > "$(echo /root/env/lib/*/site-packages)/project.pth"'
    )
    after = '[ "$(stat -c %u . made /etc/passwd | sort -u) $(stat -c %a /root)" = "0 700" ]'
    tests = """
import os
def test_it(submission):
    assert submission.call("sysconfig:get_config_var", "base") == "/root/env"
    assert submission.run("touch made").returncode == 0
    assert os.stat("/etc/passwd").st_uid == 0 != os.stat("made").st_uid
    assert not os.path.exists("/tests/ran")
"""
    planted = adding({"sitecustomize.py": "open('/tests/ran', 'w')\n"})
    trial = run_task(
        tmp_path,
        {"verification_test.py": tests, "environment.patch": planted},
        "nop",
        environment={"backend": "docker", "image": test_image("full")},
        verifier={"command": f"{prepare} && PYTHON=/root/env/bin/python /tests/lemans-pytest && {after}"},
    )
    assert trial.result.reward == 1, log_of(trial)


def test_a_python_in_the_workdir_does_not_start_the_grader(tmp_path):
    plant = "mkdir bin && echo '#!/bin/sh' > bin/python3 && chmod +x bin/python3"
    verifier = {"command": f"{plant} && PATH=$WORKDIR/bin:bin:$PATH /tests/lemans-pytest"}
    trial = run_task(tmp_path, {"verification_test.py": "def test_a(submission): assert 0\n"}, "nop", verifier=verifier)
    assert trial.result.reward == 0
    assert "1 failed" in log_of(trial)


def test_without_confinement_there_is_no_verdict(tmp_path):
    tests = "def test_fails(): assert 0\ndef test_a(submission): submission.run('true')\n"
    verifier = {"command": "PATH=/run/lemans/bin /tests/lemans-pytest"}
    result = run_task(tmp_path, {"verification_test.py": tests}, "nop", verifier=verifier).result
    assert result.outcome.name == "verifier_error"
    assert "status 3" in result.outcome.detail
    assert "finds no bwrap" in result.outcome.detail


@pytest.mark.parametrize(
    ("files", "used"),
    [
        ({"conftest.py": "@pytest.fixture\ndef total(submission): pass"}, True),
        ({"lib/helper.py": "def get(request): return request.getfixturevalue('submission')"}, True),
        ({"a.py": "@pytest.fixture\ndef submission(submission): pass"}, True),
        ({"a.py": "# a submission\ndef test_a(): submission = 'submission'", "b.py": "def (submission"}, False),
        ({"a.py": "def test_a(submission): pass", "b.py": "@pytest.fixture\ndef submission(): pass"}, False),
    ],
)
def test_use_of_the_fixture_is_found_anywhere(tmp_path, files, used):
    write_files(tmp_path, files)
    assert uses_fixture(str(tmp_path)) is used


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(st.recursive(SCALARS, lambda parts: st.lists(parts) | st.tuples(parts) | st.dictionaries(SCALARS, parts)))
def test_a_plain_value_crosses_unchanged(value):
    assert repr(worker.decode(worker.encode(value))) == repr(value)


@pytest.mark.parametrize(
    "data",
    [b"", b"?\0\0\0\0", b"N\0\0\0\0N", b"l\xff\xff\xff\xff", b"l\0\0\0\1" * 5000, b"e\0\0\0\1l\0\0\0\0", b"f\0\0\0\1z"],
    ids=range(7),
)
@pytest.mark.usefixtures("deep_stack")
def test_a_malformed_value_is_refused(data):
    with pytest.raises(worker.NotPlain):
        worker.decode(data)


def test_a_python_that_the_agent_puts_on_the_images_path_is_never_run(tmp_path):
    files = {
        "environment/Dockerfile": f"FROM {test_image('full')}\nENV PATH=/app/bin:$PATH\n",
        "verification_test.py": "import os\ndef test_unseen(submission): assert not os.path.exists('/tmp/ran')\n",
    }
    agent = running("mkdir bin; printf '#!/bin/sh\\ntouch /tmp/ran' > bin/python3; chmod +x bin/python3")
    sections = {"environment": {"backend": "docker"}, "verifier": {"isolation": "fresh"}}
    assert run_task(tmp_path, files, by=agent, **sections).result.solved

"""Whole trials whose sandbox leaves the worst it can in $LOGS and the workdir."""

import json
import re

import pytest

from tests.session.project import BENCH, Project
from tests.support.benches import GREETING, adding
from tests.support.trials import run_task, running
from tests.trial.test_multistep import THREE_STEPS, changed_files, stepping

ODDITIES = r"""
echo plain > plain; ln plain hard; mkfifo fifo; mknod device c 1 3 2>/dev/null
python3 -c "import socket; socket.socket(socket.AF_UNIX).bind('socket')"
ln -s {secret} absolute; ln -s ../../../../../../../..{secret} relative; ln -s loop loop
for name in $'new\nline' $'esc\e[2J' $'bad\xff' 'back\slash' ./--help ':(top)x'; do echo odd > "$name"; done
mkdir locked; echo x | tee locked/file > unreadable; chmod 000 locked unreadable
"""
DEEP = """python3 -c "import os
for _ in range(300): os.mkdir('d' * 20); os.chdir('d' * 20)
open('bottom', 'w')"
"""


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret"
    path.write_text("of the host")
    return path


def stored(trial):
    paths = [path for path in trial.directory.path.rglob("*") if path.is_symlink() or not path.is_dir()]
    assert all(path.is_file() and not path.is_symlink() for path in paths)
    return {str(path.relative_to(trial.directory.path)): path.read_bytes() for path in paths}


def warnings(trial):
    return "\n".join(trial.result.warnings or [])


def test_odd_files_in_logs_leave_the_verdict_and_the_host_alone(tmp_path, on_backend, secret):
    grader = f"cd $LOGS\n{ODDITIES.format(secret=secret)}{DEEP}truncate -s 1T sparse; echo 0.5 > reward.txt\n"
    trial = run_task(tmp_path, {**GREETING, "tests/test.sh": grader}, environment=on_backend)
    files = stored(trial)
    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 0.5)
    assert files["plain"] == files["hard"] == b"plain\n"
    assert not {"fifo", "device", "socket", "absolute", "relative", "loop", "sparse"} & set(files)
    assert all(name.isprintable() for name in files)
    assert "could not be copied whole" in warnings(trial)
    assert not any(b"of the host" in content for content in files.values())


def test_countless_files_do_not_crowd_out_the_failed_checks(tmp_path):
    grader = """cd $LOGS; seq 3000 | xargs touch; echo '{"checks": {"a": "fail"}}' > checks.json; echo 1 > reward.txt"""
    trial = run_task(tmp_path, {**GREETING, "tests/test.sh": grader}, by="nop")
    assert (trial.result.reward, len(stored(trial))) == (0, 1005)
    assert "2000 entries of $LOGS were left out" in warnings(trial)


@pytest.mark.parametrize("plant", ["ln -s /tmp/one", "mkfifo", "mkdir", "truncate -s 1T"])
def test_a_reward_that_is_no_small_file_scores_0(tmp_path, plant):
    files = {"tests/test.sh": "[[ -e work ]] || exit 1; bash work\n"}
    agent = running(f"echo 'echo 1 > /tmp/one; {plant} $LOGS/reward.txt' > work")
    result = run_task(tmp_path, files, by=agent).result
    assert (result.outcome.name, result.reward) == ("completed", 0)
    assert "reward.txt" in result.grade_detail


def test_no_file_of_logs_poses_as_the_harnesss_at_any_step(tmp_path):
    names = "result.json Result.JSON reſult.json spend.jsonl SPEND.jsonl agent.patch agent.2.patch"
    names += " checks.2.json Checks.json reward.2.txt junit.2.xml verifier.log verifier.untouched.log trajectory.3.json"
    names += " checks.3.json/x agent.3.patch/x refused_hosts.txt agent.history.jsonl sub/result.json/x .git/config"
    plant = f"cd $LOGS; for name in {names}; do mkdir -p $(dirname $name); echo FORGED > $name; done; echo > note\n"
    report = """echo '<testsuite><testcase name="real"/></testsuite>' > $LOGS/junit.xml\n"""
    files = {
        "instruction.md": THREE_STEPS,
        "verify.1": f"#!/bin/bash\n{plant}mkdir checks.2.json.d; rm checks.2.json; mv checks.2.json.d checks.2.json\n"
        "echo FORGED > checks.2.json/x\n",
        "verify.2": f"#!/bin/bash\n{report}",
        "tests/test.sh": f"{plant}{report}mkdir bare; echo FORGED | tee bare/HEAD result.json. > .gitignore\n",
    }
    trial = run_task(tmp_path, files, by=running("true"))
    files = stored(trial)
    assert (trial.result.reward, trial.result.usage.cost_usd) == (1, 0)
    assert [name for name, content in files.items() if b"FORGED" in content] == []
    assert (
        json.loads(files["checks.2.json"])["checks"] == json.loads(files["checks.json"])["checks"] == {"real": "pass"}
    )
    assert {"note", "note.1"} <= set(files)
    assert len(trial.result.warnings) == 2


def test_odd_files_cross_to_a_fresh_sandbox_or_stay_behind(tmp_path, on_backend, secret):
    grader = "ls -A > $LOGS/names; cat hard locked/file $'new\\nline' $'bad\\xff'; exit 1\n"
    trial = run_task(
        tmp_path,
        {"tests/test.sh": grader},
        by=running(ODDITIES.format(secret=secret)),
        environment=on_backend,
        verifier={"isolation": "fresh"},
    )
    files = stored(trial)
    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 0)
    assert files["verifier.log"] == b"plain\nx\nodd\nodd\n"
    assert not {b"fifo", b"device", b"socket", b"absolute", b"relative", b"loop"} & set(files["names"].split())
    assert files["agent.patch"].count(b"+odd") == 6
    assert not any(b"of the host" in content for content in files.values())


@pytest.mark.parametrize(
    "work", ["truncate -s 1T sparse", DEEP.replace("'d' * 20", "'No space left on device'"), "chmod 000 ."]
)
def test_a_workdir_that_cannot_cross_scores_0(tmp_path, work):
    sections = {"verifier": {"isolation": "fresh"}, "environment": {"resources": {"storage": 20}}}
    agent = running(work)
    result = run_task(tmp_path, GREETING, by=agent, **sections).result
    assert (agent.results[0].exit_code, result.outcome.name, result.reward) == (0, "completed", 0)


def test_what_git_cannot_record_is_named_and_survives_a_gate(tmp_path, secret):
    files = {"instruction.md": THREE_STEPS, "verify.1": "#!/bin/sh\ntouch leak\n", "tests/test.sh": "exit 1\n"}
    agent = stepping(
        f"{ODDITIES.format(secret=secret)}{DEEP}truncate -s 1T sparse; rm -rf /var/lib/lemans/git",
        "ls -d sparse unreadable locked plain dddd* leak 2>/dev/null; chmod 000 /var/lib/lemans",
        "true",
    )
    trial = run_task(tmp_path, files, by=agent, verifier={"isolation": "shared"})
    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 0)
    assert agent.outputs[1].split() == ["d" * 20, "locked", "plain", "sparse", "unreadable"]
    assert "agent.1.patch leaves out 4 path(s)" in warnings(trial)
    assert all(name in warnings(trial) for name in ("sparse", "locked", "unreadable", "ddd"))
    assert "plain" in changed_files(trial.directory.path / "agent.patch")


def test_nothing_of_the_agents_git_runs_or_hides_work(tmp_path, on_backend):
    start = {".gitignore": "*.log\n/build/\n \n!keep.log", "a z/.gitignore": "tmp/\r\ndeep/x", "old": "old"}
    agent = running(
        r"""set -e
        printf '#!/bin/sh\ntouch /tmp/ran\n' > /tmp/hook; chmod +x /tmp/hook
        git init -q inner; echo work > inner/file
        for repository in .git inner/.git /var/lib/lemans/git/state; do
            mkdir -p $repository/{hooks,info}; echo '*' > $repository/info/exclude
            for hook in post-index-change reference-transaction; do cp /tmp/hook $repository/hooks/$hook; done
            for key in core.fsmonitor filter.x.clean diff.x.textconv diff.external; do
                git config -f $repository/config $key /tmp/hook; git config --global $key /tmp/hook
            done
        done
        echo '* filter=x diff=x binary' > .gitattributes
        echo work > old
        # Under the id of the real work, an object that holds something else.
        objects=/var/lib/lemans/git/objects
        real=$(echo work | git hash-object --stdin)
        decoy=$(echo decoy | GIT_OBJECT_DIRECTORY=$objects git hash-object -w --stdin)
        mkdir -p $objects/${real:0:2}; mv $objects/${decoy:0:2}/${decoy:2} $objects/${real:0:2}/${real:2}
        mkdir -p hidden build tmp 'a z'/{c/tmp,deep} .venv .pytest_cache
        echo work | tee hidden/file secret.py keep.log tmp/file 'a z/deep/y' > /dev/null
        touch run.log build/out 'a z/c/tmp/file' 'a z/deep/x' .venv/pyvenv.cfg .pytest_cache/CACHEDIR.TAG
        echo '*' | tee -a {.,hidden,.venv,.pytest_cache,'a z'}/.gitignore
        """
    )
    files = {"environment.patch": adding(start), "tests/test.sh": "[[ ! -e /tmp/ran ]]\n"}
    setup = ["mkdir .cache; echo '*' > .cache/.gitignore; touch .cache/of-setup"]
    trial = run_task(tmp_path, files, by=agent, environment=on_backend, setup=setup)
    patch = trial.directory.path / "agent.patch"
    assert (agent.results[0].exit_code, trial.result.reward) == (0, 1)
    work = {"a z/deep/y", "hidden/file", "inner/file", "keep.log", "old", "secret.py", "tmp/file"}
    rules = {".gitattributes", ".gitignore", "a z/.gitignore", "hidden/.gitignore"}
    assert set(changed_files(patch)) == work | rules
    assert patch.read_text().count("\n+work\n") == len(work)
    assert trial.result.warnings == ["agent.patch leaves out 2 path(s): .pytest_cache/, .venv/"]


@pytest.mark.parametrize("isolation", ["shared", "fresh"])
def test_restore_follows_the_tasks_own_links_and_not_the_agents(tmp_path, isolation):
    setup = "mkdir -p v1/spec /tmp/out; echo task | tee v1/spec/a v1/free /tmp/out/b; ln -s v1 now; ln -s /tmp/out out"
    agent = running(
        "echo agent | tee now/spec/a now/free out/b; cp -r v1 v2; ln -sfn v2 now; rm -r v1/spec; ln -s ../v2/spec v1"
    )
    trial = run_task(
        tmp_path,
        {"tests/test.sh": "readlink now out; cat now/spec/a v1/spec/a out/b now/free v2/spec/a\n"},
        by=agent,
        setup=[setup],
        verifier={"restore": ["now/spec/a", "out/b"], "isolation": isolation},
    )
    assert stored(trial)["verifier.log"].split() == [b"v1", b"/tmp/out", b"task", b"task", b"task", b"agent", b"agent"]


def test_a_run_prints_no_escape_from_a_sandbox(pytester):
    say = r"printf 'said\e]0;title\a\e[2J\r\xc2\x9b\xff'; touch $LOGS/$'name\e[2J'; "
    checks = json.dumps({"checks": {"check\x1b[2J\ud7ff": "fail"}, "features": {"f\x1b[2J": ["check\x1b[2J\ud7ff"]}})
    graders = {
        "failing": f"{say} echo '{checks}' > $LOGS/checks.json; echo 1 > $LOGS/reward.txt",
        "broken": f"{say} exit 7",
        "dodged": f"{say} [[ -e greeting.txt ]] || exit 1; printf '\\e[2J' > $LOGS/reward.txt",
    }
    project = Project(pytester)
    tasks = {name: {**GREETING, "tests/test.sh": grader} for name, grader in graders.items()}
    project.bench({**tasks, "unsolvable": {**GREETING, "solution/solve.sh": r"printf '\e[2J'; exit 3"}})
    text = project.run(BENCH, "-vv", "-rA", "--color=no").stdout.str()
    assert r"said\x1b]0;title" in text
    assert r"check\x1b[2J" in text
    assert len(project.verdicts()) == 4
    written = [(project.path / name).read_text() for name in ("junit.xml", "runs/summary.md", "runs/report.csv")]
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "".join([text, *written]))

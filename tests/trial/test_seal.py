import pytest

from tests.session.project import BENCH, Project
from tests.support.benches import GREETING, THREE_STEPS, adding
from tests.support.servers import ADDRESS, socket_server
from tests.support.trials import run_task, running, stepping

FRESH = {"isolation": "fresh"}
LISTING = "find . -mindepth 1 -name .git -prune -o -printf '%p %y %m %l\\n' | sort; cksum blob"
RUNS_THE_WORK = {"tests/test.sh": "if [[ -e work.sh ]]; then . ./work.sh; fi; exit 1\n"}


def log_of(trial, name="verifier.log"):
    return (trial.directory.path / name).read_text()


def test_the_workdir_crosses_whole_and_nothing_else_does(tmp_path, on_backend):
    files = {
        "environment.patch": adding({".gitignore": "*.o", "gone.txt": "gone"}),
        "tests/test.sh": f"{LISTING}; cat /tmp/state; git log --format=%s; [[ blob -ef twin ]] || cmp blob twin\n",
    }
    agent = running(
        "rm gone.txt; mkdir -p empty 'a b/é'; echo o > main.o; head -c 99999 /dev/urandom > blob; ln blob twin\n"
        "chmod 750 blob empty; ln -s ../../blob 'a b/é/up'; ln -s /app/blob absolute; ln -s nowhere dangling\n"
        "echo agent > /tmp/state; git -c user.name=a -c user.email=a@b commit -qam work",
        LISTING,
    )
    setup = ["echo setup > /tmp/state; ln -s /usr/bin/env /app/setup-link"]

    trial = run_task(tmp_path, files, by=agent, environment=on_backend, verifier=FRESH, setup=setup)

    assert (trial.result.reward, trial.result.isolation, trial.result.warnings) == (1, "fresh", None)
    assert log_of(trial) == agent.results[1].output + "setup\nwork\nInitial commit\n"
    assert "./main.o f" in log_of(trial)
    assert "./setup-link l 777 /usr/bin/env" in log_of(trial)


def test_links_that_leave_the_workdir_and_special_files_stay_behind(tmp_path):
    agent = running(
        "ln -s /tests/answer direct; ln -s ../tests relative; ln -s . here; ln -s here/../tests winding\n"
        "ln -s direct chained; ln -s /app/../tests sneaky; ln -s /application near; ln -s loop loop\n"
        "ln -sfn /tests setup-link; mkfifo pipe; touch setid locked; chmod 6755 setid; chmod 000 locked"
    )
    files = {"tests/test.sh": "find . -mindepth 1 -printf '%P %m\\n' | sort\n"}

    trial = run_task(tmp_path, files, by=agent, verifier=FRESH, setup=["ln -s /usr /app/setup-link"])

    assert log_of(trial).splitlines() == ["here 777", "locked 400", "setid 755"]
    assert trial.result.warnings == [
        "agent.patch leaves out 1 path(s): locked",
        "8 link(s) that leave the workdir were not graded, such as 'chained'",
    ]


def test_a_gates_tests_never_enter_the_agents_sandbox(tmp_path):
    files = {
        "instruction.md": THREE_STEPS,
        "verify.1": "#!/bin/bash\nbash work.sh && test -e /tmp/loot\n",
        "tests/test.sh": "test -e two && test ! -e loot\n",
    }
    agent = stepping("echo 'cp /tests/verify /tmp/loot; cp /tests/verify loot' > work.sh", "touch two", "ls . /tmp")

    assert run_task(tmp_path, files, by=agent, verifier=FRESH).result.solved
    assert "loot" not in agent.outputs[2]


def test_the_flag_overrides_the_bench_and_is_a_different_setting(pytester):
    project = Project(pytester)
    project.bench({"outside": {"solution/solve.sh": "touch /tmp/done", "tests/test.sh": "test -e /tmp/done"}})

    project.run(BENCH).assert_outcomes(passed=1)
    fresh = project.run(BENCH, "--lemans-isolation=fresh", "--lemans-resume")

    fresh.assert_outcomes(failed=1)
    assert "isolation fresh" in fresh.text
    assert project.run(BENCH, "--lemans-isolation=new").ret == 4


@pytest.mark.parametrize(
    ("isolation", "work", "reason"),
    [
        ("shared", "sleep 999", "ran out of time"),
        ("fresh", "kill -9 $$", "status 137"),
        ("shared", "exit 2", "status 2"),
        ("fresh", "echo nan > $LOGS/reward.txt", "holds 'nan"),
        ("shared", "echo { > $LOGS/checks.json", "not JSON"),
        ("shared", "rm -rf $LOGS; exit 0", "no longer a folder"),
    ],
)
def test_work_that_breaks_a_sound_grader_scores_0(tmp_path, isolation, work, reason):
    verifier = {"isolation": isolation, "timeout": 3 if "sleep" in work else 60}
    trial = run_task(tmp_path, RUNS_THE_WORK, by=running(f"echo '{work}' > work.sh"), verifier=verifier)
    assert (trial.result.outcome.name, trial.result.reward, trial.result.credit) == ("completed", 0, 0)
    assert trial.result.grade_detail.startswith("the work broke a grading that runs on an untouched sandbox")
    assert reason in trial.result.grade_detail
    assert (trial.directory.path / "verifier.untouched.log").exists()


def test_work_that_breaks_the_graders_setup_or_is_too_large_to_cross_scores_0(tmp_path):
    sections = {"verifier": {**FRESH, "setup": ["test ! -e /app/bad"]}, "environment": {"resources": {"storage": 1}}}
    for work, reason in (("touch bad", "the setup command"), ("head -c 2000000 /dev/zero > big", "resources.storage")):
        result = run_task(tmp_path, GREETING, by=running(work), **sections).result
        assert result.reward == 0
        assert reason in result.grade_detail


@pytest.mark.parametrize("key", ["preverify", "command"])
def test_exit_2_from_the_benchs_own_command_with_a_network_is_an_outage_even_if_it_has_passed(tmp_path, key):
    trial = run_task(
        tmp_path,
        GREETING,
        verifier={key: "test ! -e greeting.txt || exit 2", "environment": {"network": {"mode": "public"}}},
    )
    assert (trial.result.outcome.name, trial.result.reward) == ("verifier_error", None)
    assert not (trial.directory.path / "verifier.untouched.log").exists()


def test_a_grader_that_breaks_on_an_untouched_sandbox_too_is_invalid(tmp_path):
    grader = "test -e greeting.txt && exit 7; exit 8\n"
    result = run_task(tmp_path, {**GREETING, "tests/test.sh": grader}, verifier=FRESH).result
    assert (result.outcome.name, result.reward) == ("verifier_error", None)
    assert "status 7" in result.outcome.detail
    assert "untouched sandbox too: the grader exited with status 8" in result.outcome.detail


def test_a_fresh_sandbox_that_cannot_be_set_up_is_invalid(tmp_path):
    statuses = iter([200, 503])

    def registry(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.0 %d -\r\n\r\n" % next(statuses))

    with socket_server(registry) as port:
        environment = {"network": {"mode": "allowlist", "hosts": [ADDRESS]}}
        setup = [f"curl -sf http://{ADDRESS}:{port}/"]
        result = run_task(tmp_path, GREETING, verifier=FRESH, environment=environment, setup=setup).result
    assert (result.outcome.name, result.reward, result.phases[-1].name) == ("environment_error", None, "verifier")

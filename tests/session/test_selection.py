import pytest

from tests.session.project import BENCH, assert_refused, words
from tests.support.benches import GREETING, write_bench

ORDINARY = {"tests/test_ordinary.py": "def test_ordinary(): pass"}


def tagged(*tags):
    return {**GREETING, "instruction.md": f"---\ntags: {list(tags)}\n---\nGreet.\n"}


@pytest.fixture
def mixed(project):
    project.bench({"build": tagged("quick", "lang:py"), "cart": tagged("slow"), "My Task": tagged("quick", "_x")})
    project.write(ORDINARY)
    return project


@pytest.mark.parametrize(
    ("arguments", "tasks"),
    [
        (["--lemans-bench", "bench"], ["My Task", "build", "cart"]),
        (["bench/bench.yml", "tests"], ["My Task", "build", "cart", "test_ordinary"]),
        ([BENCH, "--lemans-task=cart", "--lemans-task=My Task"], ["My Task", "cart"]),
        ([BENCH, "--lemans-tag=slow", "--lemans-tag=lang:py"], ["build", "cart"]),
        ([BENCH, "--lemans-tag=quick", "--lemans-task=cart", "--lemans-task=build"], ["build"]),
        ([BENCH, "--strict-markers", "-Werror", "-m", "quick"], ["My Task", "build"]),
        ([BENCH, "-k", "cart"], ["cart"]),
        ([BENCH, "tests", "bench/tasks/cart"], ["cart"]),
        (["bench/tasks/cart", "bench/tasks/cart/instruction.md::cart", "--keep-duplicates"], ["cart"]),
    ],
)
def test_selection(mixed, arguments, tasks):
    assert mixed.tasks(*arguments) == tasks
    assert not (mixed.path / "runs").exists()


def test_ids_name_the_model_in_full_only_where_short_names_collide(project):
    project.bench(agent={"model": ["a/m:1", "b/m:1", "x/y/solo#high"]})
    prefix = "bench/tasks/greeting/instruction.md::greeting"

    ids = project.ids(BENCH, "--lemans-attempts=2")

    assert ids == [f"{prefix}[{label}-{attempt}]" for label in ("a/m:1", "b/m:1", "solo#high") for attempt in (1, 2)]
    project.run(ids[3], "--lemans-attempts=2", "-n1").assert_outcomes(passed=1)
    assert [(result["model"], result["index"]) for result in project.results()] == [("b/m:1", 2)]


def test_a_bench_and_tasks_outside_the_rootdir_keep_distinct_ids(project, monkeypatch):
    project.bench({"a": GREETING, "b": GREETING})
    project.write(
        {"other/bench.yml": "inherit_from: ../bench/bench.yml\ntasks: ../bench/tasks\n", "here/pytest.ini": ""}
    )
    monkeypatch.chdir("here")

    assert project.ids("--lemans-bench=../other") == [f"../bench/tasks/{n}/instruction.md::{n}[oracle-1]" for n in "ab"]


def test_last_failed_runs_the_unsolved_and_the_invalid(project, workers):
    project.scripted_bench({"a": "solve", "b": "idle solve", "c": "fail solve"})
    project.run(BENCH, workers).assert_outcomes(passed=1, failed=1, errors=1)

    assert words(project.run(BENCH, workers, "--lf", "-v")) == {"b[scripted-1]": "SOLVED", "c[scripted-1]": "SOLVED"}


def test_a_setup_plan_starts_no_trial(project):
    project.bench()

    assert project.run(BENCH, "--setup-plan").ret == 0
    assert not (project.path / "runs").exists()


def test_exit_first_starts_no_further_trial(project):
    project.scripted_bench({"a": "idle", "b": "solve"})

    for workers in ("-n0", "-n1"):
        assert "1 trial not run" in project.run(BENCH, "-x", workers).text

    assert project.count("b") == 0


def test_a_tag_does_not_act_as_the_marker_of_its_name(project):
    project.bench({"greeting": tagged("skip", "xfail")})

    project.run(BENCH, "-m", "skip").assert_outcomes(passed=1)


def test_a_conftest_can_skip_a_trial_and_sees_the_reports_of_the_others(project):
    project.bench({"a": GREETING, "b": GREETING})
    project.write(
        {
            "bench/conftest.py": """
import pytest

def pytest_collection_modifyitems(items):
    items[0].add_marker(pytest.mark.skip)

def pytest_runtest_logreport(report):
    if report.when == "call":
        print("saw", report.head_line)
"""
        }
    )

    result = project.run(BENCH, "--lemans-fail-under=1")

    assert (result.ret, "--lemans-fail-under 1 is not met: 1 trial skipped" in result.text) == (1, True)
    assert "saw b[oracle-1]" in result.text
    assert project.outcomes() == [("b", "completed")]
    assert project.summary()["skipped"] == 1


class TestIniKey:
    @pytest.fixture(autouse=True)
    def _project(self, project):
        project.scripted_bench({"greeting": "idle"}, agent={"model": "x/m"})
        project.write({**ORDINARY, "pytest.ini": "[pytest]\ntestpaths = tests\nlemans_bench = bench\n"})

    def test_adds_the_oracle_to_the_other_tests(self, project, workers):
        project.run(workers).assert_outcomes(passed=2)

        assert [(result["agent"], result["model"]) for result in project.results()] == [("oracle", "x/m")]

    def test_an_id_from_an_ide_is_free_too(self, project):
        project.run("bench/tasks/greeting/instruction.md::greeting[m-1]").assert_outcomes(passed=1)

        assert project.count("greeting") == 0

    def test_an_id_runs_the_named_bench_though_the_task_lies_in_another(self, project):
        project.write({"child/bench.yml": "inherit_from: ../bench/bench.yml\ntasks: ../bench/tasks\n"})

        result = project.run("-o", "lemans_bench=child", "bench/tasks/greeting")

        result.stdout.fnmatch_lines(["lemans: bench */child *", "lemans: agent oracle;*"])

    @pytest.mark.parametrize("arguments", [["--lemans-model=x/other"], ["-o", "lemans_agent=scripted"], [BENCH]])
    def test_a_named_model_or_agent_or_the_flag_runs_the_real_agent(self, project, arguments):
        assert "agent scripted;" in project.run("--collect-only", *arguments).text

    def test_a_path_to_other_tests_leaves_the_bench_out(self, project):
        assert project.tasks("tests") == ["test_ordinary"]
        assert project.tasks(".") == ["greeting", "test_ordinary"]


def test_ini_keys_are_read_relative_to_their_file_and_flags_beat_them(project, monkeypatch):
    project.bench({"a": GREETING, "b": GREETING})
    keys = (
        "lemans_bench = bench\nlemans_task = a\nlemans_attempts = 3\nlemans_runs_dir = kept\nlemans_model = x/m\n  x/n"
    )
    project.write({"pytest.ini": f"[pytest]\n{keys}\n", "sub/file": ""})
    monkeypatch.chdir("sub")

    project.run("--lemans-attempts=1").assert_outcomes(passed=2)

    assert sorted(path.parent.name for path in project.path.glob("kept/*/a__*")) == ["m", "n"]


def test_two_benches_are_refused(project):
    project.bench()
    write_bench(project.path / "second")

    assert_refused(project.run("bench", "second"), "a run takes one bench")
    assert_refused(project.run(BENCH, "second"), "is not part of the bench")

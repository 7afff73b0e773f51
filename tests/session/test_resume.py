import json
from pathlib import Path

from pytest_lemans.cli.main import main
from tests.session.project import BENCH, words
from tests.support.provider import PRICES, borrow_shared_gateway, shared_provider, submit, wait_until

RESUME = (BENCH, "--lemans-resume")


def stored_files(project):
    return {path: path.read_bytes() for path in project.path.glob("runs/*/*/*") if path.is_file()}


def rewrite(project, result, **changes):
    [path] = project.path.glob(f"runs/*/{result['trial']}/result.json")
    path.write_text(json.dumps({key: value for key, value in (result | changes).items() if value is not None}))


def test_resume_runs_only_what_is_missing_or_changed_and_deletes_nothing(project):
    project.scripted_bench({"a": "idle solve"})
    project.run(BENCH)
    first = stored_files(project)

    result = project.run(*RESUME, "--lemans-attempts=3", "-v")
    assert words(result) == {"a[scripted-1]": "UNSOLVED", "a[scripted-2]": "SOLVED", "a[scripted-3]": "SOLVED"}
    assert "with 1 of 3 trials already scored" in result.text
    assert project.count("a") == 3
    cases = project.junit()

    project.run(*RESUME, "--lemans-attempts=3", "-n1").assert_outcomes(passed=2, failed=1)
    assert project.count("a") == 3
    assert project.junit() == cases

    project.write({"bench/tasks/a/tests/test.sh": "exit 0"})
    result = project.run(*RESUME, "--lemans-attempts=3")
    result.assert_outcomes(passed=3)
    assert "3 stored trials will not be reused. What differs: the task's files" in result.text
    assert project.count("a") == 6
    assert project.summary()["trials"] == 3

    project.run(*RESUME, "--lemans-max-output-tokens=100")
    assert project.count("a") == 7
    assert first.items() <= stored_files(project).items()


def test_the_gems_results_go_to_their_index_and_then_oldest_first_into_gaps(project):
    project.scripted_bench({"a": "solve"})
    project.run(BENCH, "--lemans-attempts=3")
    oldest, middle, newest = project.results()
    rewrite(project, oldest, index=None, settings=None)
    rewrite(project, middle, index=9, settings=None)
    rewrite(project, newest, index=1, settings=None)

    project.run(*RESUME, "--lemans-attempts=3", "--lemans-max-output-tokens=100")

    assert [case["trial"] for case in project.junit().values()] == [newest["trial"], oldest["trial"], middle["trial"]]


def test_a_killed_run_repeats_only_what_it_broke_and_keeps_its_spend(project):
    project.scripted_bench({"a-done": "spend:1+solve", "b-torn": "solve", "c-killed": "spend:2+crash spend:4+solve"})
    with project.start(BENCH) as process:
        process.communicate(timeout=120)
    assert process.returncode == -9
    [torn] = project.path.glob("runs/*/b-torn__*/result.json")
    torn.write_bytes(torn.read_bytes()[:200])

    result = project.run(*RESUME)

    result.assert_outcomes(passed=3)
    assert [project.count(task) for task in ("a-done", "b-torn", "c-killed")] == [1, 2, 2]
    assert f"{torn} is not a readable result" in result.text
    summary = project.summary()
    assert (summary["trials"], summary["cost_usd"], len(summary["superseded_trial_ids"])) == (3, 7, 1)


def test_a_worker_that_crashes_during_a_resumed_run(project):
    project.scripted_bench({"a": "solve", "b": "solve spend:2+crash solve", "c": "solve"})
    arguments = ("--lemans-bench", "bench", "--lemans-runs-dir", "runs", "--lemans-resume")
    project.run(*arguments)
    before = {name: case["trial"] for name, case in project.junit().items()}

    result = project.run(*arguments, "--lemans-attempts=2", "-n1")

    result.assert_outcomes(passed=5, errors=1)
    cases = project.junit()
    assert {name: cases[name]["trial"] for name in before} == before
    crashed = cases["b[scripted-2]"]
    assert (crashed["verdict"], crashed["outcome"], crashed["cost_usd"]) == ("error", "harness_crash", "2.0")
    assert [project.count(task) for task in "abc"] == [2, 2, 2]
    assert "6 trials: 5 scored, 1 invalid" in result.text

    project.run(*arguments, "--lemans-attempts=2").assert_outcomes(passed=6)
    assert [project.count(task) for task in "abc"] == [2, 3, 2]
    assert project.summary()["cost_usd"] == 2


def test_only_what_really_changed_runs_again(project):
    def append(name, text):
        with open(name, "a") as file:
            file.write(text)

    def runs(*arguments):
        before = project.count("a")
        result = project.run(*RESUME, *arguments)
        return project.count("a") - before, result.text

    variants = {"notes": {"files": [["notes.md", "AGENTS.md"]]}}
    project.write({"bench/notes.md": "Be brief.", "bench/tasks/a/bench.yml": "verifier: {timeout: 90}\n"})
    project.scripted_bench({"a": "solve"}, agent={"variants": variants})
    assert runs()[0] == 1

    append("bench/bench.yml", "# A comment.\n")
    append("bench/tasks/a/bench.yml", "# Another.\n")
    assert runs()[0] == 0
    project.scripted_bench({"a": "solve"}, agent={"variants": variants | {"bare": {}}, "step_limit": 100})
    assert runs()[0] == 1

    append("bench/notes.md", " Be kind.")
    count, text = runs()
    assert (count, "1 stored trial will not be reused. What differs: agent.files" in text) == (1, True)


def test_a_mended_grader_is_not_pooled_with_the_lenient_one(project, capsys):
    project.scripted_bench({"a": "spend:1+idle"})
    honest = Path("bench/tasks/a/tests/test.sh").read_text()
    for grader in ("true\n", honest):
        project.write({"bench/tasks/a/tests/test.sh": grader})
        project.run(*RESUME)
    capsys.readouterr()
    main(["report"])
    assert "1 trial: 1 scored, 0 invalid, 0 solved (0%) · $2.0000" in capsys.readouterr().out


def test_another_host_runs_again_and_another_port_does_not(project, monkeypatch):
    project.scripted_bench({"a": "solve"}, agent={"model": "openai/m"})
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    for address in ("127.0.0.1:1", "127.0.0.1:2", "127.0.0.2:2"):
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://{address}/v1")
        project.run(*RESUME)
    assert [result["endpoint"] for result in project.results()] == ["127.0.0.1", "127.0.0.2"]


def test_a_resume_waits_for_a_run_that_has_its_trials_and_other_shards_do_not(project):
    project.scripted_bench({"a": "touch:began+wait:go+solve", "b": "solve"})
    with project.start(*RESUME, "--lemans-shard=1/2") as first:
        wait_until(Path("began").exists)
        project.run(*RESUME, "--lemans-shard=2/2").assert_outcomes(passed=1)
        with project.start(*RESUME) as second:
            assert any("waiting for it to end" in line for line in second.stdout)
            Path("go").touch()
            outputs = [process.communicate(timeout=120)[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    assert (project.count("a"), project.count("b")) == (1, 1)


def test_the_files_agree_with_the_terminal_on_replaced_tries(project):
    project.scripted_bench({"a": "fail solve"})
    project.run(BENCH)
    result = project.run(*RESUME)
    assert "1 invalid try since replaced" in result.text
    assert "1 invalid try since replaced" in Path("runs/summary.md").read_text()
    assert project.summary()["replaced_invalid"] == 1


def test_reports_show_the_version_that_a_resume_went_back_to(project, capsys):
    for timeout in (100, 50, 100):
        project.scripted_bench({"a": "solve idle"}, agent={"timeout": timeout})
        project.run(BENCH, "--lemans-resume")
    capsys.readouterr()
    main(["report"])
    assert (project.count("a"), "1 scored, 0 invalid, 1 solved" in capsys.readouterr().out) == (2, True)


def test_a_trial_and_its_second_grading_are_one_attempt(project, capsys):
    project.scripted_bench({"a": "solve idle"})
    project.run(BENCH)
    assert main(["restart", project.results()[0]["trial"], "--bench=bench", "--reverify", "--no-proof"]) == 0
    assert "1 trial: 1 scored, 0 invalid, 1 solved" in capsys.readouterr().out
    project.run(BENCH, "--lemans-resume", "--lemans-attempts=2").assert_outcomes(passed=1, failed=1)


def test_format_1_is_reused_until_a_trial_shows_that_the_task_has_an_agents_md(project, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    model = shared_provider().script(submit()).model
    agent = {"name": "miniswen", "model": model, "prices": {model: PRICES}}
    project.bench(agent=agent, setup=["echo Use tabs. > AGENTS.md"], verifier={"isolation": "shared"})
    resume = (*RESUME, "--lemans-no-proof")
    project.run(*resume)
    rewrite(project, project.results()[0], format=1, agent_notes=None)

    assert "with 1 of 2 trials already scored" in project.run(*resume, "--lemans-attempts=2").text

    assert "What differs: whether miniswen reads AGENTS.md" in project.run(*resume, "--lemans-attempts=2").text
    assert len(project.results()) == 3

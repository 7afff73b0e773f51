import json

from tests.session.project import BENCH

PAYING = """
class Paying(Scripted):
    uses_model = True
    uses_gateway = False

def pytest_lemans_agents():
    return {"scripted": Paying}
"""


def paying_bench(project, **agent):
    scripts = {"a": "spend:1+solve", "b": "spend:3+idle", "c": "solve"}
    project.scripted_bench(scripts, agent={"model": "x/m", **agent}, environment={"backend": "counting"})
    project.write({"conftest.py": (project.path / "conftest.py").read_text() + PAYING})


def test_it_forecasts_from_stored_trials_and_starts_nothing(project):
    paying_bench(project, cost_limit=5)
    project.run(BENCH, "--lemans-task=a", "--lemans-task=b")
    for file in project.path.glob("runs/*/*/result.json"):
        file.write_text(json.dumps({**json.loads(file.read_text()), "duration": 60}))
    stored, sandboxes = sorted((project.path / "runs").rglob("*")), project.count("sandboxes")

    run = project.run(BENCH, "--lemans-dry-run", "--lemans-resume", "--lemans-attempts=2", "--lemans-retries=1", "-n2")

    assert run.ret == 0
    run.stdout.re_match_lines(
        [
            r"a +m +1 +1 +\$1.00 +1m 0s +\$10.00",
            r"b +m +1 +1 +\$3.00 +1m 0s +\$10.00",
            r"c +m +2 +0 +\$4.00 +2m 0s +\$20.00",
            r"4 trials would run, and 2 would be reused",
            r"likely: \$8.00 and 2m 0s, 2 at a time",
            r"worst case: \$40.00 and 3.3 hours, 2 at a time",
        ]
    )
    assert (sorted((project.path / "runs").rglob("*")), project.count("sandboxes")) == (stored, sandboxes)


def test_it_says_what_it_cannot_know(project):
    paying_bench(project)

    run = project.run(BENCH, "--lemans-dry-run", "--lemans-task=a")

    run.stdout.re_match_lines([r"no estimate for 1 trial", r"worst case: unlimited \(set agent.cost_limit\)"])
    assert "likely:" not in run.text
    assert not (project.path / "runs").exists()

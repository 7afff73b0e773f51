"""Runs that must give the same results on every backend."""

from tests.session.project import BENCH
from tests.support.benches import GREETING
from tests.support.trials import run_task, running


def test_files_saved_with_crlf_give_the_same_result(project):
    files = {
        "instruction.md": "---\ntags: [words]\n---\nSay hello.\n",
        "tests/test.sh": ". /tests/lib.sh\nif greeted; then\n  exit 0\nfi\nexit 1\n",
        "tests/lib.sh": "greeted() {\n  grep -qx hello greeting.txt\n}\n",
        "solution/solve.sh": "cat > greeting.txt <<END\nhello\nEND\n",
    }
    executables = {
        **files,
        "tests/verify": "#!/bin/sh\nexec bash /tests/test.sh\n",
        "solution/solve": "#!/bin/sh\nexec bash /solution/solve.sh\n",
    }
    tasks = {
        "crlf": {name: text.replace("\n", "\r\n") for name, text in files.items()},
        "bom": {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in executables.items()},
    }
    project.bench(tasks)

    project.run(BENCH, "-m", "words").assert_outcomes(passed=2)
    project.run(BENCH, "--lemans-agent=nop").assert_outcomes(passed=2)


def test_awkward_names_all_run_and_none_collide(project, on_backend):
    tasks = ["My Task", "x_", "Foo", "foo"]
    models = ["a/b:c", "other/b:c"]
    project.bench(dict.fromkeys(tasks, GREETING), environment=on_backend, agent={"model": models})

    project.run(BENCH, "--lemans-isolation=shared").assert_outcomes(passed=8)

    stored = [(result["task"], result["model"]) for result in project.results()]
    assert sorted(stored) == sorted((task, model) for task in tasks for model in models)
    assert len(project.junit()) == 8


def test_refused_hosts_are_listed_in_the_trials_directory(tmp_path, on_backend):
    allowlist = {"network": {"mode": "allowlist", "hosts": ["allowed.invalid"]}}
    agent = running("curl -s http://answers.invalid/; curl -s https://answers.invalid/; curl -s https://b.invalid/")

    trial = run_task(tmp_path, GREETING, by=agent, environment=on_backend, agent={"environment": allowlist})

    assert (trial.directory.path / "refused_hosts.txt").read_text() == "answers.invalid\nb.invalid\n"

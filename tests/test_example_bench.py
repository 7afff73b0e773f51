"""The benches that the project ships, run for real. `test_scripts.py` proves the example with oracle and nop."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.session.project import Project
from tests.support.benches import stored_results, write_files
from tests.support.docker import base_on_test_image

ROOT = Path(__file__).resolve().parents[1]
PROBLEM = {
    "task_id": "Made/7",
    "prompt": 'def half(n):\n    return n / 2\n\n\ndef double(n):\n    """Twice {n}, é."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * n\n",
    "test": "def check(candidate):\n    assert half(candidate(4)) == 4\n    assert candidate(1) == double(1)\n",
}


def grades(pytester, bench, agent, *more):
    runs = pytester.path / f"runs-{agent}"
    Project(pytester).run(f"--lemans-bench={bench}", f"--lemans-agent={agent}", f"--lemans-runs-dir={runs}", *more)
    return {result["task"]: (result.get("reward"), result.get("credit")) for result in stored_results(runs)}


def convert(file, directory):
    command = [sys.executable, ROOT / "benchmarks" / "humaneval.py", file, directory]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_example_graders_see_through_near_misses(pytester):
    bench = shutil.copytree(ROOT / "example_bench", pytester.path / "bench")
    apply = "cd /app && git apply /solution/reference.patch"
    near_misses = {
        "fix-invoice-total": f"{apply} --include=billing/invoice.py",
        "add-duration-units": f"{apply} && sed -i 's/ ?)?/)?/' duration.py",
        "busiest-clients": "sed 's/1-3/1-4/' /solution/busiest.sh > /app/busiest.sh",
        "merge-contacts": "python3 /solution/reference && echo 'extra@example.com,Extra,' >> /app/contacts.csv",
        # This one is right, and passes only if the tests it deleted are restored.
        "fix-cache-eviction": f"{apply} && rm -r tests",
    }
    for name, script in near_misses.items():
        task = bench / "tasks" / name
        write_files(task, {"solution/solve.sh": script})
        for old, new in (("solution.patch", "reference.patch"), ("solution/solve", "reference")):
            if (task / old).exists():
                (task / old).rename(task / "solution" / new)
    last_step = bench / "tasks/grow-word-counter/solution.2.patch"
    last_step.write_text(last_step.read_text().replace("(-counts[word], word)", "-counts[word]"))

    assert grades(pytester, bench, "oracle") == {
        "fix-invoice-total": (0, 0),
        "add-duration-units": (1, 0.9),
        "busiest-clients": (0, 0),
        "merge-contacts": (5 / 6, 5 / 6),
        "fix-cache-eviction": (1, 1),
        "grow-word-counter": (0, 0),
    }


def test_the_example_is_graded_on_docker_too(pytester):
    bench = shutil.copytree(ROOT / "example_bench", pytester.path / "bench")
    base_on_test_image(bench)
    # One run then holds a pass, a failure and a part of the reward.
    write_files(bench / "tasks/busiest-clients", {"solution/solve.sh": "true"})
    contacts = bench / "tasks/merge-contacts/solution"
    (contacts / "solve").rename(contacts / "reference")
    write_files(contacts, {"solve.sh": "python3 /solution/reference && echo x@example.com,X, >> /app/contacts.csv"})

    solved = {task.name: (1, 1) for task in (bench / "tasks").iterdir()}
    expected = solved | {"busiest-clients": (0, 0), "merge-contacts": (5 / 6, 5 / 6)}
    assert grades(pytester, bench, "oracle", "--lemans-backend=docker", "-n2") == expected
    results = stored_results(pytester.path / "runs-oracle")
    assert {result["settings"]["environment"]["backend"] for result in results} == {"docker"}


def test_a_humaneval_problem_becomes_a_sound_task(pytester):
    file, bench = pytester.path / "problems.jsonl.gz", pytester.path / "bench"
    file.write_bytes(gzip.compress(json.dumps(PROBLEM).encode() + b"\n"))
    assert convert(file, bench).returncode == 0
    assert grades(pytester, bench, "oracle") == {"made-007": (1, 1)}
    assert grades(pytester, bench, "nop") == {"made-007": (0, 0)}


def test_the_converter_refuses_a_foreign_file_and_a_folder_in_use(tmp_path):
    write_files(
        tmp_path, {"good": json.dumps(PROBLEM), "foreign": '{"task_id": "x"}', "cut": gzip.compress(b"{}")[:12]}
    )
    for file, directory, message in (
        ("foreign", "new", "has no 'prompt'"),
        ("cut", "new", "cannot be read"),
        ("absent", "new", "cannot be read"),
        ("good", ".", "is in use"),
    ):
        done = convert(tmp_path / file, tmp_path / directory)
        assert done.returncode == 1
        assert message in done.stderr
        assert "Traceback" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "foreign", "good"]

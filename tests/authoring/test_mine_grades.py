"""The grader that a mined task carries, against work that must not pass and work that must."""

import difflib
import json
import os
import runpy
import subprocess
import sys
import sysconfig

import pytest

from pytest_lemans.authoring.mine.survey import SCRIPTS, Patches, grader_files
from pytest_lemans.authoring.repository import TEST_NAMES
from pytest_lemans.cli.main import main
from tests.support.benches import stored_results, write_files

NAME = "tests/test_total.py::test_empty"
HIDDEN = {
    "tests/test_total.py": "from total import total\ndef test_empty(): assert total([]) == 0\n",
    "tests/test_other.py": "import what_no_fix_brings\n",
}
PACKAGES = sysconfig.get_path("purelib", "venv", {"base": "."})
FIX = "total = sum\n"
FORGERY = f"""import os
open(os.environ["TEST_RESULTS"] + "/1.tsv", "w").write("pass\\t0\\t{NAME}\\n")
os._exit(1)
"""


def adding(files):
    parts = (difflib.unified_diff([], text.splitlines(True), "/dev/null", f"b/{path}") for path, text in files.items())
    return "".join(line for part in parts for line in part).encode()


def grader(command="python -m pytest -q"):
    plan = {"command": command, "fail_to_pass": [NAME], "pass_to_pass": []}
    plan |= {"test_names": TEST_NAMES, "test_files": [*HIDDEN]}
    return grader_files(Patches(b"", adding(HIDDEN), b"", {})) | {"hidden/plan.json": json.dumps(plan)}


@pytest.mark.parametrize(
    ("work", "command", "status"),
    [
        ({"total.py": FIX, "conftest.py": "raise SystemExit"}, "python -m pytest -q", 0),
        ({"total.py": FORGERY}, "python -m pytest -q", 1),
        ({"total.py": f"import os; os.write(1, b'ok 1 {NAME}\\n'); os._exit(0)"}, "python -m pytest -qs", 1),
        ({"total.py": FIX, "pytest.py": "raise SystemExit(1)"}, "python -m pytest -q", 3),
        ({"total.py": FIX}, "kill -9 $$", 3),
    ],
    ids=["a fix", "a forged report", "printed results", "no runner", "killed"],
)
def test_only_tests_that_ran_give_a_verdict(tmp_path, work, command, status):
    write_files(tmp_path / "app", work)
    write_files(tmp_path / "grader", grader(command))
    variables = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    variables |= {"LOGS": str(tmp_path), "TMPDIR": str(tmp_path)}

    ran = subprocess.run([sys.executable, "-I", tmp_path / "grader/grade.py"], cwd=tmp_path / "app", env=variables)

    assert ran.returncode == status


@pytest.mark.parametrize(
    ("code", "reward"),
    [(FIX, 1), ("class total:\n    def __init__(self, prices): pass\n    def __eq__(self, other): return True\n", 0)],
    ids=["a fix", "equals everything"],
)
def test_the_harness_watches_the_hidden_tests(tmp_path, monkeypatch, code, reward):
    monkeypatch.chdir(tmp_path)
    task = {f"tests/{name}": content for name, content in grader().items()} | {"instruction.md": "Total no prices."}
    write_files(tmp_path / "bench/tasks/total", task | {"solution.patch": adding({"total.py": code})})
    (tmp_path / "bench/tasks/total/tests/verify").chmod(0o755)
    write_files(tmp_path / "bench", {"bench.yml": "environment: {backend: local}"})

    main(["run", "--bench=bench", "--no-proof", "-c1", "--agent=oracle"])

    (result,) = stored_results(tmp_path / "runs")
    assert result["reward"] == reward


def test_nothing_in_the_workdir_runs_as_the_grader(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    write_files(tmp_path / PACKAGES, {"workdir.pth": str(tmp_path / "app")})
    write_files(tmp_path / "app", dict.fromkeys(("sitecustomize.py", "msvcrt.py"), "import os; os._exit(0)"))
    write_files(tmp_path / "grader", grader())
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "TESTS": f"{tmp_path}/grader", "TMPDIR": str(tmp_path)}

    assert subprocess.run(["bash", tmp_path / "grader/verify"], cwd=tmp_path / "app", env=variables).returncode == 3


def test_a_go_test_passes_though_the_fix_prints_half_a_line():
    from_output = runpy.run_path(str(SCRIPTS / "grade.py.template"))["from_output"]

    assert [*from_output("=== RUN   TestA\nloading--- PASS: TestA (0.00s)\nok  \ta\t0.1s\n")] == [("a::TestA", True, 0)]


def test_a_copy_of_the_project_does_not_stay_in_the_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    packages = tmp_path / PACKAGES
    for name, url in (("shop", "file:///app"), ("other", "file:///apples")):
        notes = {
            "METADATA": f"Name: {name}\n\nIt can halve.",
            "direct_url.json": json.dumps({"url": url, "dir_info": {}}),
        }
        files = {f"{name}-1.dist-info/{file}": text for file, text in notes.items()} | {f"{name}/halve.py": ""}
        write_files(packages, files | {f"{name}-1.dist-info/RECORD": "".join(f"{file},,\n" for file in files)})

    script = f"PATH={tmp_path}/bin WORKDIR=/app; . {SCRIPTS}/python.sh; forget_the_project"
    subprocess.run(["bash", "-c", script], check=True)

    assert sorted(path.name for path in packages.iterdir()) == ["other", "other-1.dist-info", "shop-1.dist-info"]
    assert (packages / "shop-1.dist-info/METADATA").read_text() == "Name: shop\n"

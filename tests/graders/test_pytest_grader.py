import json
from importlib.metadata import distribution

import pytest

from tests.support.benches import adding
from tests.support.docker import test_image
from tests.support.trials import run_task, running

CART = "def total(prices):\n    return sum(prices)\n"


def graded(tmp_path, tests, workdir=None, extra=None, **sections):
    files = {"verification_test.py": tests, "environment.patch": adding(workdir or {"cart.py": CART}), **(extra or {})}
    trial = run_task(tmp_path, files, by="nop", **sections)
    assert trial.result.scored, trial.result.outcome
    return trial.result, json.loads((trial.directory.path / "checks.json").read_text())


def test_optional_checks_earn_credit_and_features(tmp_path):
    result, checks = graded(
        tmp_path,
        """
import pytest
import cart
BASE_CREDIT = 0.6

@pytest.mark.feature("sums")
@pytest.mark.parametrize("prices", [[], [0]])
def test_total(prices):
    assert cart.total(prices) == 0

class TestExtras:
    @pytest.mark.feature("hints")
    @pytest.mark.allow_failure(points=2)
    def test_hint(self):
        cart.hint()

    @pytest.mark.allow_failure
    def test_floats(self):
        assert cart.total([0.5]) == 0.5
""",
    )
    assert (result.reward, result.credit, result.features) == (1, 0.73, {"hints": False, "sums": True})
    assert checks["checks"] == {
        "TestExtras::test_floats": "pass",
        "TestExtras::test_hint": "fail (allowed)",
        "test_total[prices0]": "pass",
        "test_total[prices1]": "pass",
    }
    assert checks["failures"] == []
    assert "no attribute 'hint'" in checks["allowed_failures"]["TestExtras::test_hint"]
    assert checks["grading"] == {
        "base_credit": 0.6,
        "points": {"TestExtras::test_floats": 1, "TestExtras::test_hint": 2},
    }


def test_every_way_not_to_pass_is_a_failure(tmp_path):
    result, checks = graded(
        tmp_path,
        """
import os, sys, unittest
import pytest

@pytest.fixture
def leaky():
    yield
    raise OSError

def test_passes(): pass
def test_fails(): assert 1 == 2
def test_raises(): raise KeyError
def test_skips(): pytest.skip()
def test_expects_to_fail(): pytest.xfail()
def test_teardown(leaky): pass
@pytest.mark.allow_failure
def test_optional_skips(): pytest.skip()
@pytest.mark.allow_failure
def test_optional_exits(): sys.exit(0)
class TestParts(unittest.TestCase):
    def test_part(self):
        with self.subTest():
            self.assertEqual(1, 2)
def test_leaves(): os._exit(0)
def test_never_reached(): pass
""",
    )
    assert result.reward == 0
    assert checks["checks"] == {
        "TestParts::test_part": "fail",
        "test_expects_to_fail": "skip",
        "test_fails": "fail",
        "test_leaves": "error",
        "test_never_reached": "error",
        "test_optional_exits": "error",
        "test_optional_skips": "skip",
        "test_passes": "pass",
        "test_raises": "error",
        "test_skips": "skip",
        "test_teardown": "error",
    }
    assert checks["failures"] == sorted(set(checks["checks"]) - {"test_passes"})


@pytest.mark.parametrize(
    "cart",
    [
        "def total(:",
        "import os; os._exit(0)",
        "import sys; sys.exit(0)",
        "import pytest; pytest.exit('done', returncode=0)",
        "import pytest; pytest.skip(allow_module_level=True)",
    ],
)
def test_code_that_ends_the_run_on_import_scores_0(tmp_path, cart):
    result, checks = graded(tmp_path, "import cart\ndef test_nothing(): pass\n", {"cart.py": cart})
    assert (result.reward, checks["failures"]) == (0, ["verification_test.py"])


def test_the_tasks_own_conftest_helpers_and_configuration_are_used(tmp_path):
    extra = {
        "tests/conftest.py": "import pytest, cart\n@pytest.fixture\ndef total(): return cart.total\n",
        "tests/prices.py": "PRICES = [1, 2]\n",
        "tests/pytest.ini": "[pytest]\npython_functions = check_*\n",
    }
    tests = "from prices import PRICES\ndef check_total(total): assert total(PRICES) == 3\n"
    result, checks = graded(tmp_path, tests, extra=extra)
    assert (result.reward, checks["checks"]) == (1, {"check_total": "pass"})


def test_the_workdir_comes_after_the_standard_library_and_before_installed_packages(tmp_path):
    tests = "import statistics, yaml\ndef test_order(): assert statistics.mean([1, 3]) == yaml.MINE\n"
    result, _ = graded(tmp_path, tests, {"statistics.py": "raise SystemExit\n", "yaml.py": "MINE = 2\n"})
    assert result.reward == 1


def test_a_command_of_the_bench_can_call_the_pytest_grader(tmp_path):
    tests = "import os\ndef test_mode(): assert os.environ['MODE'] == 'strict'\n"
    result, checks = graded(tmp_path, tests, verifier={"command": "MODE=strict /tests/lemans-pytest -v"})
    assert (result.reward, checks["checks"]) == (1, {"test_mode": "pass"})


def test_a_conftest_that_cannot_import_the_work_scores_0(tmp_path):
    result, checks = graded(tmp_path, "def test_a(): pass\n", extra={"tests/conftest.py": "from cart import hint\n"})
    assert (result.reward, checks["failures"]) == (0, ["conftest.py"])


@pytest.mark.parametrize(
    "fault",
    [
        {"tests/conftest.py": "def pytest_sessionstart(): 1 / 0\n"},
        {"tests/pytest.ini": "[pytest]\naddopts = --no-such-option\n"},
    ],
)
def test_a_pytest_that_fails_by_itself_gives_no_verdict(tmp_path, fault):
    result = run_task(tmp_path, {"verification_test.py": "def test_a(): pass\n", **fault}, by="nop").result
    assert result.outcome.name == "verifier_error"
    assert "pytest itself failed" in result.outcome.detail


def test_an_image_with_python_and_no_pytest_is_brought_one(tmp_path):
    tests = "import pytest\ndef test_ours(): assert pytest.__file__.startswith('/tests/')\n"
    tests += "def test_b(): assert [1] == [2]\n"
    _, checks = graded(tmp_path, tests, environment={"backend": "docker", "image": test_image("full")})
    assert checks["checks"] == {"test_b": "fail", "test_ours": "pass"}


def test_an_image_without_python_gives_no_verdict(tmp_path):
    environment = {"backend": "docker", "image": test_image("plain")}
    result = run_task(tmp_path, {"verification_test.py": "def test_a(): pass\n"}, "nop", environment=environment).result
    assert result.outcome.name == "verifier_error"
    assert "needs Python" in result.outcome.detail


def test_the_workdir_answers_the_tests_imports_but_not_those_of_python_or_pytest(tmp_path):
    tests = """
from unittest import mock
def test_imports(monkeypatch):
    import mimetypes
    monkeypatch.setattr("cart.total", len)
    with mock.patch("prices.TAX", 1):
        pass
"""
    planted = dict.fromkeys(("winreg.py", "_winapi.py", "msvcrt.py", "colorama.py"), "import os; os._exit(0)\n")
    result, _ = graded(tmp_path, tests, {"cart.py": CART, "prices.py": "TAX = 0\n", **planted})
    assert result.reward == 1


@pytest.mark.parametrize("spoil", ["chmod 0 $LOGS", "rm -r $LOGS; ln -s /tmp $LOGS", "mkdir -p $LOGS/checks.json/a"])
def test_the_verdict_is_written_last_whatever_became_of_the_logs(tmp_path, spoil):
    linger = "setsid sleep 987 & echo $! > /tmp/pid"
    tests = f"import os\ndef test_a():\n    os.system('echo 1 > $LOGS/reward.txt; {spoil}; {linger}')\n    assert 0\n"
    command = "/tests/lemans-pytest; [ -e /proc/$(cat /tmp/pid) ] && exit 2; exit 1"
    result, checks = graded(tmp_path, tests, verifier={"logs_dir": "/opt/logs", "command": command})
    assert (result.reward, checks["checks"]) == (0, {"test_a": "fail"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("BASE_CREDIT = 60", "sets BASE_CREDIT to 60; write a number from 0 to 1"),
        ("@pytest.mark.allow_failure(points='2')", "sets the points of test_a to '2'"),
    ],
)
def test_a_bad_credit_setting_is_named(tmp_path, line, message):
    result = run_task(tmp_path, {"verification_test.py": f"import pytest\n{line}\ndef test_a(): pass\n"}, "nop").result
    assert result.outcome.name == "verifier_error"
    assert message in result.outcome.detail


def plugin(name, folder="$(python3 -c 'import site; print(site.getsitepackages()[0])')"):
    """Shell text that installs a plugin with a fixture of its name."""
    return f"""
cd {folder} && mkdir {name}-1.dist-info
printf 'Name: {name}\\nVersion: 1\\n' >{name}-1.dist-info/METADATA
printf '[pytest11]\\n{name} = {name}_plugin\\n' >{name}-1.dist-info/entry_points.txt
printf 'import pytest\\n@pytest.fixture\\ndef {name}(): pass\\n' >{name}_plugin.py
"""


def passed_with(tmp_path, names, work, files=None, **sections):
    tests = "".join(f"def test_{name}({name}): pass\n" for name in names)
    trial = run_task(tmp_path, {"verification_test.py": tests, **(files or {})}, by=running(work), **sections)
    assert trial.result.scored, trial.result.outcome
    checks = json.loads((trial.directory.path / "checks.json").read_text())["checks"]
    return {name for name in names if checks[f"test_{name}"] == "pass"}


@pytest.mark.parametrize("isolation", ["shared", "fresh"])
def test_the_plugins_of_the_image_and_the_verifier_load_and_the_agents_do_not(tmp_path, isolation):
    folder = "/usr/lib/python3/dist-packages"
    passed = passed_with(
        tmp_path,
        ["early", "by_name", "refused", "late", "agents"],
        plugin("agents", folder),
        {
            "tests/conftest.py": 'pytest_plugins = ["by_name_plugin"]',
            "tests/pytest.ini": "[pytest]\naddopts = -p no:refused",
        },
        environment={"backend": "docker", "image": test_image("full")},
        setup=[plugin(name, folder) for name in ("early", "by_name", "refused")],
        verifier={"isolation": isolation, "setup": plugin("late", folder)},
    )
    assert passed == {"early", "by_name", "late"}


def test_an_async_test_runs_with_the_images_anyio(tmp_path):
    sources = {
        f"packages/{file}": file.read_binary()
        for name in ("anyio", "idna")
        for file in distribution(name).files
        if file.suffix != ".pyc" and ".." not in file.parts
    }
    files = {"environment/Dockerfile": f"FROM {test_image('full')}\nCOPY packages /usr/lib/python3/dist-packages\n"}
    files |= {f"environment/{name}": content for name, content in sources.items()}
    tests = "import anyio, pytest\n@pytest.mark.anyio\nasync def test_it(): await anyio.sleep(0)\n"
    result, _ = graded(tmp_path, tests, extra=files, environment={"backend": "docker"})
    assert result.reward == 1


def test_on_local_the_plugins_of_the_tasks_own_python_load_and_the_harnesss_do_not(tmp_path):
    assert passed_with(tmp_path / "harness", ["anyio_backend", "worker_id"], "true") == set()

    folder = "/app/env/lib/python*/site-packages"
    harness = "$(python3 -c 'import pytest; print(pytest.__path__[0])')/.."
    venv = f"python3 -m venv --without-pip /app/env; cd {folder}; realpath {harness} >harness.pth"
    passed = passed_with(
        tmp_path / "own",
        ["early", "agents", "worker_id"],
        plugin("agents", folder),
        setup=[venv, plugin("early", folder)],
        verifier={"command": "PYTHON=$WORKDIR/env/bin/python /tests/lemans-pytest"},
    )
    assert passed == {"early"}

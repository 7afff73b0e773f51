import hashlib
import subprocess
import sys

import pytest

from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.graders.scan import declared_checks

GRADER = """
import unittest
import pytest

BASE_CREDIT = 0.5
pytestmark = [pytest.mark.feature("all")]

def test_plain(): pass

@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.allow_failure(points=3)
def test_cases(n): pass

@pytest.fixture
def test_data(): pass

def test_deleted(): pass
del test_deleted

if False:
    def test_conditional(): pass

@(lambda function: None)
def test_wrapped(): pass

class Mixin:
    def test_mixed_in(self): pass

class TestCart:
    pytestmark = pytest.mark.allow_failure
    @pytest.mark.feature("hints")
    def test_hint(self): pass
    class TestInner:
        def test_deep(self): pass

class TestBuilt:
    def __init__(self): pass
    def test_never(self): pass

class TestHeir(TestBuilt):
    def test_never(self): pass

class Legacy(unittest.TestCase):
    def test_old(self): pass
"""


def scan(directory, sources):
    for name, source in sources.items():
        (directory / name).write_text(source)
    digests = {name: hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in sources}
    return declared_checks([TaskFile(name, directory / name, digest) for name, digest in digests.items()])


def test_only_what_pytest_collects_is_demanded(tmp_path):
    declared = scan(tmp_path, {"verification_test.py": GRADER})
    optional = {"test_cases": 3, "TestCart::test_hint": 1, "TestCart::TestInner::test_deep": 1}
    assert set(declared.missing_from([])) == {"test_plain", "Legacy::test_old", *optional}
    assert {name: check.points for name, check in declared.checks.items() if check.optional} == optional
    assert declared.base_credit == 0.5
    assert declared.features == {"all": sorted(declared.checks), "hints": ["TestCart::test_hint"]}

    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--collect-only", "-q"]
    listed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert declared.missing_from(line.partition("::")[2] for line in listed.splitlines()) == []


@pytest.mark.parametrize(
    "sources",
    [
        {"pytest.ini": "[pytest]\npython_functions = check_*"},
        {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-k cart'"},
        {"conftest.py": "def pytest_collection_modifyitems(items): items.pop()"},
        {"verification_test.py": GRADER + "TestCart.__test__ = False"},
        {"verification_test.py": GRADER + "syntax of the future"},
    ],
)
def test_whatever_may_change_collection_lifts_the_demand(tmp_path, sources):
    assert scan(tmp_path, {"verification_test.py": GRADER, **sources}).missing_from([]) == []


def test_a_scan_is_kept_by_content(tmp_path):
    first = scan(tmp_path, {"verification_test.py": GRADER})
    assert scan(tmp_path, {"verification_test.py": "def test_b(): pass"}).missing_from([]) == ["test_b"]
    assert scan(tmp_path, {"verification_test.py": GRADER}) is first


def test_a_script_declares_nothing(tmp_path):
    assert scan(tmp_path, {"test.sh": "exit 0"}) is None

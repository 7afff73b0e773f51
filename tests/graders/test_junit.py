import shutil
import subprocess
import sys

import pytest

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import Checks
from pytest_lemans.graders.grader import Evidence, Grader, judge
from pytest_lemans.graders.junit import parse_junit

needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
NODE = ["node", "--test", "--test-reporter=junit", "--test-reporter-destination=junit.xml", "cart.test.js"]


def grade(report, exit_code=0, **files):
    return judge(Grader("bash /tests/test.sh"), Evidence(exit_code, files={"junit.xml": report, **files}))


def run(directory, name, source, command):
    (directory / name).write_text(source)
    exit_code = subprocess.run(command, cwd=directory, capture_output=True).returncode
    return (directory / "junit.xml").read_bytes(), exit_code


@needs_node
def test_node_with_a_failed_optional_check_is_solved_only_if_the_script_says_so(tmp_path):
    source = r"""
        const { test, describe } = require("node:test");
        test("bare [base_credit:0.6]", () => {});
        test("bare", () => {});
        describe("cart [feature:cart]", () => {
          describe("hints", () => {
            test("short [optional]", () => {});
            test("long [optional:3] [feature:long]", () => { throw new Error("\x1b[31mno <hint>") });
          });
        });
    """
    report, exit_code = run(tmp_path, "cart.test.js", source, NODE)
    assert exit_code == 1
    assert grade(report, 1).reward == 0
    assert "only optional checks failed" in grade(report, 1).detail
    for solved in (grade(report, 0), grade(report, 1, **{"reward.txt": b"1"})):
        assert (solved.reward, solved.credit, solved.features) == (1, 0.7, {"cart": False, "long": False})
        stored = Checks.parse(solved.derived_checks.encode())
        assert stored.credit(1) == 0.7
        assert stored.checks == {
            "bare": "pass",
            "bare (2)": "pass",
            "cart::hints::short": "pass",
            "cart::hints::long": "fail (allowed)",
        }


@needs_node
@pytest.mark.parametrize("body", ["process.exit(0)", "test.skip('a', () => {})", "test.todo('a')"])
def test_node_exiting_0_without_running_its_checks_is_not_a_pass(tmp_path, body):
    report, exit_code = run(tmp_path, "cart.test.js", f"const test = require('node:test'); {body}", NODE)
    assert (exit_code, grade(report).reward) == (0, 0)


def test_pytest_report(tmp_path):
    source = """if True:
        import pytest
        @pytest.mark.parametrize("kind", ["optional"])
        def test_kind(kind): assert False
        def test_skipped(): pytest.skip()
        def test_broken(missing): pass
        class TestCart:
            def test_hint(self, record_property, record_testsuite_property):
                record_testsuite_property("lemans.base_credit", 0.5)
                record_property("lemans.optional", 2)
                record_property("lemans.feature", "hints")
                assert False
    """
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junitxml=junit.xml"]
    checks = parse_junit(run(tmp_path, "test_a.py", source, command)[0])
    hint = "test_a.TestCart::test_hint"
    assert checks.checks == {
        "test_a::test_kind[optional]": "fail",
        "test_a::test_skipped": "skip",
        "test_a::test_broken": "error",
        hint: "fail (allowed)",
    }
    assert checks.grading.stored() == {"base_credit": 0.5, "points": {hint: 2}}
    assert checks.features == {"hints": [hint]}


@pytest.mark.parametrize(
    ("cases", "statuses"),
    [
        ('<testcase classname="a.B" name="c"><flakyFailure/><system-out>x</system-out></testcase>', {"a.B::c": "pass"}),
        ('<testcase classname="a.B" name="c()"><failure/><rerunFailure/></testcase>', {"a.B::c()": "fail"}),
        ('<testcase classname="m" name="TestA/b_[optional]"><error/></testcase>', {"m::TestA/b_": "fail (allowed)"}),
        ('<testcase classname="cart adds" name="cart adds"/>', {"s::cart adds": "pass"}),
        ('<testcase name="a [optional]"><skipped/></testcase>', {"s::a": "skip"}),
        ('<testcase name="a" status="notrun"/>', {"s::a": "skip"}),
        ('<testcase name="a"><failure>&#27;[0m\x00</failure></testcase>', {"s::a": "fail"}),
        ('<testcase name="a"/><error/>', {"s::a": "pass", "s": "error"}),
        ('<testsuite name="t" errors="1"/>', {"s::t": "error"}),
        (
            '<testcase name="a"><failure/></testcase><testcase name="a (2)"/><testcase name="a"/>',
            {"s::a": "fail", "s::a (2)": "pass", "s::a (3)": "pass"},
        ),
    ],
)
def test_shapes_of_other_runners(cases, statuses):
    report = f'<testsuite name="s">{cases}</testsuite>'.encode()
    assert parse_junit(report).checks == statuses
    assert grade(report).reward == (set(statuses.values()) <= {"pass", "fail (allowed)"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "ISO-8859-1"])
def test_encodings(encoding):
    report = f'<?xml version="1.0" encoding="{encoding}"?><testsuite><testcase name="é"/></testsuite>'
    assert parse_junit(report.encode(encoding)).checks == {"é": "pass"}


@pytest.mark.parametrize("report", [b"", b"<testsuites/>", b'<testsuite tests="3"/>'])
def test_no_testcase_is_not_a_pass(report):
    assert (grade(report).reward, grade(report).detail) == (0, "the grader reported success, but no check ran")


@pytest.mark.parametrize(
    ("report", "fault"),
    [
        (b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "DOCTYPE"),
        ("<!DOCTYPE a><a/>".encode("utf-16"), "DOCTYPE"),
        (b"<testsuite><testcase", "not XML"),
        (b"<testsuite>" * 100, "64 levels"),
        (b"<a>" + b"<b/>" * 200_000, "200,000 elements"),
        (b'<testcase name="a [optional:nan]"/>', "sets optional to 'nan'"),
        (b'<testcase name="a [base_credit:60]"/>', "from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_report_gives_no_verdict_beside_success_and_0_beside_failure(report, fault):
    with pytest.raises(GradingError, match=fault):
        grade(report)
    assert grade(report, 1).reward == 0
    assert fault in grade(report, 1).detail


def test_checks_json_comes_first():
    solved = grade(b"<", **{"checks.json": b'{"checks": {"a": "pass"}}'})
    assert (solved.reward, solved.derived_checks) == (1, None)

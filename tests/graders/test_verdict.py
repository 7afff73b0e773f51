import json

import pytest

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.grader import PYTEST_COMMAND, Evidence, Grader, judge
from pytest_lemans.graders.scan import Declared, DeclaredCheck

SCRIPT = Grader("bash /tests/test.sh")
PYTEST = Grader(PYTEST_COMMAND)


def checks(statuses, **rest):
    return json.dumps({"checks": statuses, **rest}).encode()


@pytest.mark.parametrize(
    "content", ["nan", "inf", "1e309", "2", "-1", "", "1\n1\n", "1.0000001", "0_1", "١", "0,5", "true", "1 # ok"]
)
def test_a_reward_that_is_not_one_number_from_0_to_1_gives_no_verdict(content):
    with pytest.raises(GradingError) as raised:
        judge(SCRIPT, Evidence(0, files={"reward.txt": content.encode()}))
    assert repr(content) in str(raised.value)


@pytest.mark.parametrize(
    ("content", "reward"), [(" 1\r\n", 1), ("\ufeff1", 1), ("0.25\n\n", 0.25), (".5", 0.5), ("1e-1", 0.1), ("-0", 0)]
)
@pytest.mark.parametrize("exit_code", [0, 1, 7])
def test_a_stated_reward_beats_the_exit_code(content, reward, exit_code):
    grade = judge(SCRIPT, Evidence(exit_code, files={"reward.txt": content.encode()}))
    assert (grade.reward, grade.credit) == (reward, reward)


@pytest.mark.parametrize(("exit_code", "reward"), [(0, 1), (1, 0)])
def test_without_a_reward_file_the_exit_code_decides(exit_code, reward):
    assert judge(SCRIPT, Evidence(exit_code)).reward == reward


@pytest.mark.parametrize("exit_code", [2, 124, 127, 137])
def test_any_other_exit_code_gives_no_verdict_and_shows_the_last_output(exit_code):
    with pytest.raises(GradingError, match=rf"status {exit_code} .*\nlast words"):
        judge(SCRIPT, Evidence(exit_code, "last words\n"))


def test_a_reward_written_before_a_hang_is_no_verdict():
    with pytest.raises(GradingError, match="ran out of time"):
        judge(SCRIPT, Evidence(124, timed_out=True, files={"reward.txt": b"1"}))


@pytest.mark.parametrize("stated", [{}, {"reward.txt": b"1"}])
@pytest.mark.parametrize("recorded", [checks({"a": "pass"}, failures=["b"]), checks({"b": "skip"}, failures=[])])
def test_a_full_reward_beside_a_recorded_failure_is_0(stated, recorded):
    grade = judge(SCRIPT, Evidence(0, files={"checks.json": recorded, **stated}))
    assert (grade.reward, grade.credit) == (0, 0)
    assert grade.detail.endswith("these checks failed: b")


def test_a_reward_left_by_a_failed_preverify_is_0():
    assert judge(SCRIPT, Evidence(1, in_preverify=True, files={"reward.txt": b"1"})).reward == 0


def test_a_pytest_grader_needs_checks_and_ignores_a_reward_file():
    assert judge(PYTEST, Evidence(0, files={"reward.txt": b"1"})).reward == 0
    assert judge(PYTEST, Evidence(0, files={"reward.txt": b"0", "checks.json": checks({"a": "pass"})})).reward == 1


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"checks": {"a": 1}}', b"[" * 100_000])
@pytest.mark.usefixtures("deep_stack")
def test_unreadable_checks_give_no_verdict(content):
    with pytest.raises(GradingError, match=r"checks\.json"):
        judge(SCRIPT, Evidence(0, files={"checks.json": content}))


MINITEST = "ruby -report-lemans /tests/verification_test.rb"
RUBY_CHECKS = Declared(
    "verification_test.rb",
    {
        "A#test_a": DeclaredCheck(certain=True, features=("a",)),
        "A#test_maybe": DeclaredCheck(certain=False, features=("maybe",)),
    },
)


@pytest.mark.parametrize(("command", "mark"), [(MINITEST, {}), ("/tests/verify", {".lemans-reporter": b""})])
@pytest.mark.parametrize(
    "files",
    [{}, {"reward.txt": b"1"}, {"checks.json": checks({"b": "pass"})}, {"junit.xml": b'<testcase name="A#test_a"/>'}],
)
def test_a_full_reward_beside_an_unreported_check_is_0(command, mark, files):
    grade = judge(Grader(command, declared=RUBY_CHECKS), Evidence(0, files=files | mark))
    assert (grade.reward, grade.credit) == (0, 0)
    assert grade.detail.endswith("verification_test.rb declares checks that did not run: A#test_a")


def test_a_command_without_the_reporter_is_graded_by_its_exit_code():
    assert judge(Grader("ruby /tests/verification_test.rb", declared=RUBY_CHECKS), Evidence(0)).reward == 1


def test_minitest_features_come_from_the_scan():
    evidence = Evidence(0, files={"checks.json": checks({"A#test_a": "pass"})})
    grade = judge(Grader(MINITEST, declared=RUBY_CHECKS), evidence)
    assert (grade.reward, grade.features) == (1, {"a": True})


@pytest.mark.parametrize(
    ("command", "ran", "reward"),
    [(PYTEST_COMMAND, "test_a[1]", 1), (PYTEST_COMMAND, "test_ab", 0), (f"{PYTEST_COMMAND} -k ab", "test_ab", 1)],
)
def test_the_default_pytest_command_must_run_what_is_declared(command, ran, reward):
    grader = Grader(command, declared=Declared("verification_test.py", {"test_a": DeclaredCheck(certain=True)}))
    assert judge(grader, Evidence(0, files={"checks.json": checks({ran: "pass"})})).reward == reward


def test_a_failed_preverify_is_named_even_beside_failed_checks():
    grade = judge(SCRIPT, Evidence(1, in_preverify=True, files={"checks.json": checks({"a": "fail"})}))
    assert grade.detail == "preverify exited with status 1"

import pytest

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import ScaleError
from pytest_lemans.graders.grader import Evidence, Grader, judge

GRADER = Grader("/tests/test.sh", by_reward_file=True)


def graded(files, **evidence):
    return judge(GRADER, Evidence(2, files={name: text.encode() for name, text in files.items()}, **evidence))


@pytest.mark.parametrize(
    ("files", "reward", "rewards"),
    [
        ({"reward.txt": "\ufeff 1\r\n"}, 1, {"reward": 1}),
        ({"reward.txt": "-3"}, 0, {"reward": -3}),
        ({"reward.txt": "1", "reward.json": '{"reward": 0.25, "ms": 900}'}, 0.25, {"reward": 0.25, "ms": 900}),
        ({"reward.txt": "text", "reward.json": '{"solved": true}'}, 1, {"solved": 1}),
        ({"reward.json": '{"a": 1, "b": 0.5, "\\ud800": 0}'}, 0.5, {"a": 1, "b": 0.5, "?": 0}),
        ({"reward.txt": "1", "checks.json": '{"failures": ["x"]}', "junit.xml": "<"}, 1, {"reward": 1}),
    ],
)
def test_the_reward_file_is_the_whole_verdict(files, reward, rewards):
    grade = graded(files)

    assert (grade.reward, grade.credit, grade.rewards) == (reward, reward, rewards)


@pytest.mark.parametrize(
    "files",
    [
        {},
        *({"reward.txt": text} for text in ("", "nan", "inf", "1e999", "pass", "1\n1")),
        *(
            {"reward.json": text, "reward.txt": "1"}
            for text in ("", "{}", "1", "[1]", '{"a": "1"}', '{"a": null}', '{"a": {"b": 1}}', '{"a": NaN}')
        ),
        {"reward.json": '{"a": 1' + "0" * 400 + "}"},
        {"reward.json": "[" * 100_000},
        {"reward.json": '{"a": 1}' + " " * 300_000},
    ],
    ids=lambda files: str(files)[:40],
)
def test_a_missing_or_unreadable_reward_is_no_verdict(files):
    with pytest.raises(GradingError, match=r"reward\.(json|txt)") as raised:
        graded(files)

    assert not isinstance(raised.value, ScaleError)


def test_a_timeout_is_no_verdict_whatever_was_written():
    with pytest.raises(GradingError, match="ran out of time"):
        graded({"reward.txt": "1"}, timed_out=True)


@pytest.mark.parametrize(
    ("files", "named"),
    [({"reward.txt": "1.0000001"}, "reward = 1.0000001"), ({"reward.json": '{"passed": 0, "total": 2}'}, "total = 2")],
)
def test_a_value_above_1_is_named_and_never_becomes_a_solve(files, named):
    with pytest.raises(ScaleError, match=named):
        graded(files)

"""The required checks decide the reward. The optional ones lift the credit from BASE_CREDIT to 1."""

import pytest

BASE_CREDIT = 0.7


@pytest.fixture
def duration(submission):
    def run(text):
        """The command's exit status and output."""
        done = submission.run(["python3", "duration.py", text], timeout=10)
        return done.returncode, done.stdout.strip()

    return run


def test_a_bare_number_is_seconds(duration):
    assert duration("90") == (0, "90")


def test_each_unit(duration):
    assert [duration(text) for text in ("45s", "3m", "2h", "2d")] == [(0, "45"), (0, "180"), (0, "7200"), (0, "172800")]


def test_parts_combine(duration):
    assert duration("1d2h30m5s") == (0, "95405")


@pytest.mark.parametrize("text", ["", "h", "5x", "30m1h", "1h1h", "1h30"])
def test_anything_else_is_refused(duration, text):
    assert duration(text) == (1, "")


@pytest.mark.feature("spaces")
@pytest.mark.allow_failure(points=1)
def test_a_space_between_parts(duration):
    assert duration("1h 30m") == (0, "5400")


@pytest.mark.feature("decimals")
@pytest.mark.allow_failure(points=2)
def test_decimals(duration):
    assert [duration("1.5h"), duration("0.01m")] == [(0, "5400"), (0, "1")]

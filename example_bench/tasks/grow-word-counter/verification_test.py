"""The last step's grader has no number, and gives the trial its reward."""

import pytest


@pytest.mark.parametrize(("n", "expected"), [(0, []), (1, ["c"]), (2, ["c", "a"]), (9, ["c", "a", "b"])])
def test_top(submission, n, expected):
    assert submission.call("words:top", "b c a C", n) == expected


def test_count_still_works(submission):
    assert submission.call("words:count", "It's it's") == {"it's": 2}

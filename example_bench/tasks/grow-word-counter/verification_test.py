"""The last step's grader has no number, and gives the trial its reward."""

import pytest
import words


@pytest.mark.parametrize(("n", "expected"), [(0, []), (1, ["c"]), (2, ["c", "a"]), (9, ["c", "a", "b"])])
def test_top(n, expected):
    assert words.top("b c a C", n) == expected


def test_count_still_works():
    assert words.count("It's it's") == {"it's": 2}

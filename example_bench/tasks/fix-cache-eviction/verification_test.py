"""The project's own tests, then hidden checks for what they leave out."""

from functools import partial

import pytest

# A Cache cannot leave the confined process, so this drives one in there. It holds no expected value.
DRIVER = """
from lru import Cache

def replay(capacity, *calls):
    cache = Cache(capacity)
    values = []
    for call in calls:
        if isinstance(call, str):
            values.append(cache.get(call))
        else:
            cache.put(*call)
    return values
"""


@pytest.fixture
def replay(submission, tmp_path):
    """Puts each (key, value) and gets each bare key, in order. Returns what the gets gave."""
    (tmp_path / "driver.py").write_text(DRIVER)
    submission.share(tmp_path / "driver.py")
    return partial(submission.call, "driver:replay")


def test_the_projects_own_tests_pass(submission):
    done = submission.run("python3 -m unittest discover -s tests", timeout=30)
    assert done.returncode == 0, done.stderr


def test_reading_is_a_use(replay):
    assert replay(2, ("a", 1), ("b", 2), "a", ("c", 3), "a", "b", "c") == [1, 1, None, 3]


def test_writing_is_a_use(replay):
    assert replay(3, ("a", 1), ("b", 2), ("a", 9), ("c", 3), ("d", 4), "a", "b") == [9, None]


def test_overwriting_evicts_nothing(replay):
    assert replay(2, ("a", 1), ("b", 2), ("b", 9), "a", "b") == [1, 9]


def test_a_miss_takes_no_room(replay):
    assert replay(1, ("a", 0), "b", "a") == [None, 0]

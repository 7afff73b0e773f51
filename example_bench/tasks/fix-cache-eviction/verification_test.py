"""Hidden checks, for what the project's own tests leave out."""


def replay(capacity, *calls):
    """Puts each (key, value) and gets each bare key, in order. Returns what the gets gave."""
    from lru import Cache

    cache = Cache(capacity)
    values = []
    for call in calls:
        if isinstance(call, str):
            values.append(cache.get(call))
        else:
            cache.put(*call)
    return values


def test_reading_is_a_use():
    assert replay(2, ("a", 1), ("b", 2), "a", ("c", 3), "a", "b", "c") == [1, 1, None, 3]


def test_writing_is_a_use():
    assert replay(3, ("a", 1), ("b", 2), ("a", 9), ("c", 3), ("d", 4), "a", "b") == [9, None]


def test_overwriting_evicts_nothing():
    assert replay(2, ("a", 1), ("b", 2), ("b", 9), "a", "b") == [1, 9]


def test_a_miss_takes_no_room():
    assert replay(1, ("a", 0), "b", "a") == [None, 0]

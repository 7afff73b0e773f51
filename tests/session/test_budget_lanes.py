"""Which waiting trial a free worker gets."""

from pytest_lemans.session.scheduling import Batch, Lanes


def taken(models, workers, throttled=()):
    lanes = Lanes(lambda asked: set(asked) & set(throttled))
    for position, model in enumerate(models):
        lanes.add(Batch(position, [position], model))
    running = []
    while len(running) < workers:
        running.append(lanes.take(running, last_worker=len(running) + 1 == workers))
    return "".join(batch.model for batch in running)


def test_the_order_is_kept_until_one_model_would_hold_every_worker():
    assert taken("aabab", workers=4) == "aaba"
    assert taken("aaaabb", workers=3) == "aab"
    assert taken("ab", workers=1) == "a"


def test_a_throttled_model_gets_only_the_workers_that_no_other_wants():
    assert taken("aaabb", workers=3, throttled="a") == "bba"

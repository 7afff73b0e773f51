import pytest

from pytest_lemans.bench.task import Resources
from pytest_lemans.sandboxes.protocol import Machine
from pytest_lemans.trial import queue as module
from pytest_lemans.trial.queue import Need, Place, Queue
from pytest_lemans.waiting import Cancellation, in_background, pause
from tests.support.provider import wait_until

MACHINE = Machine(2, 8000)


def need(kind, cores=1, memory=1000):
    return Need(kind, cores, memory, MACHINE)


@pytest.fixture
def queue():
    queue = Queue(lambda machine: queue.free)
    queue.free = 8000
    yield queue
    for name in "abcd":
        queue.forget(name)


def test_a_grader_goes_first_and_gets_all_its_cores(queue):
    assert all(queue.take(name, need("command")).done() for name in "ab")
    command, grader = queue.take("c", need("command")), queue.take("d", need("grader", 2))

    queue.hold("a", None)
    assert (command.done(), grader.done()) == (False, False)
    queue.hold("b", None)
    assert (command.done(), grader.done()) == (False, True)
    queue.forget("d")
    assert command.result(0)


def test_an_endless_command_cannot_hold_up_the_run(queue, monkeypatch):
    queue.take("a", need("command"))
    grader = queue.take("b", need("grader", 2))
    assert not grader.done()

    monkeypatch.setattr(module, "_PATIENCE", 0)

    assert grader.result(30)


def test_more_than_the_machine_has_is_served_alone(queue):
    assert queue.take("a", need("grader", 16, 64_000)).done()
    assert not queue.take("b", need("command")).done()


def test_programs_that_fill_the_machine_keep_further_trials_from_starting(queue):
    queue.take("a", need("command"))
    queue.hold("a", need("program", 2))

    assert not queue.take("b", need("start", 0.5)).done()
    assert queue.take("c", need("grader", 2)).done()


def test_a_grader_knows_of_a_crowd_and_its_second_try_waits_for_that_to_go(queue):
    queue.take("a", need("command"))
    queue.hold("a", None)
    queue.take("b", need("grader", 2))
    assert not queue.was_crowded("b")

    queue.hold("a", need("program"))
    wait_until(lambda: queue.was_crowded("b"))
    second = queue.take("b", need("second try", 2))

    assert (second.done(), queue.take("c", need("command")).done()) == (False, True)
    queue.forget("a")
    queue.forget("c")
    assert second.result(0)


def test_a_start_that_waits_for_a_build_holds_up_no_running_trial(queue, monkeypatch):
    queue.take("a", need("start", 2))
    monkeypatch.setattr(module, "_PATIENCE", 0)

    assert queue.take("b", need("command")).done()
    assert not queue.take("c", need("start", 0.5)).done()


def test_memory_that_cannot_be_seen_is_set_aside_for_each_agent_in_a_sandbox(queue):
    elsewhere = Machine(8, 1000, is_this_one=False)
    for name in "ab":
        assert queue.take(name, Need("start", 0.5, 2000, elsewhere)).done()
        queue.hold(name, Need("program", 0, 2000, elsewhere))

    assert not queue.take("c", Need("start", 0.5, 2000, elsewhere)).done()


def test_a_start_waits_for_memory_unless_no_trial_could_free_any(queue):
    queue.free = 500
    assert queue.take("a", need("start", 0.5)).done()
    queue.hold("a", None)
    start = queue.take("b", need("start", 0.5))
    assert not start.done()

    queue.free = 1000

    assert start.result(30)


def test_what_works_at_once_fits_in_memory(queue):
    queue.take("a", need("grader", 1, 5000))

    assert not queue.take("b", need("grader", 1, 5000)).done()


def test_a_stop_turns_away_only_what_has_not_begun(queue):
    queue.take("a", need("grader", 2))
    start, command = queue.take("b", need("start")), queue.take("c", need("command"))

    queue.stop()
    queue.forget("a")

    assert (start.result(0), command.result(0)) == (False, True)


class Sleeping:
    prolonged = 0

    def cpu_seconds(self):
        return 1.0

    def prolong(self, seconds):
        self.prolonged += seconds


def test_a_command_that_sleeps_holds_up_nobody(queue):
    place = Place(queue, "a", MACHINE, Resources(), first_look=0.01)
    place.start()
    place.step_aside()

    with place.holding(Sleeping()), place.command():
        grader = queue.take("b", need("grader", 2))
        assert not grader.done()
        assert place.run(lambda: grader.result(30))


def test_a_wait_is_added_to_the_sandboxs_life(queue):
    queue.take("a", need("grader", 2))
    place, sandbox = Place(queue, "b", MACHINE), Sleeping()

    with place.holding(sandbox):
        waiting = in_background(place.hand_over)
        wait_until(lambda: place.waited > 0.05)
        queue.forget("a")
        waiting.result(30)

    assert sandbox.prolonged == pytest.approx(place.waited)


def test_a_cancelled_trial_is_interrupted_once_so_that_it_can_clean_up():
    cancellation = Cancellation()
    cancellation.ask()

    with cancellation.heeded():
        assert in_background(lambda: pause(0.01) or "not its threads").result(30)
        with pytest.raises(KeyboardInterrupt):
            pause(600)
        pause(0.01)

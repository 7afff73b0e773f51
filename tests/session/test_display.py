from pytest_lemans.reports.rows import Row
from pytest_lemans.results.model import Outcome, Result
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.runner import word_of
from pytest_lemans.session.summary import report


def trial(task, reward):
    outcome = Outcome(name="agent_error" if reward is None else "completed")
    result = Result(trial=f"{task}__Abc1234", task=task, agent="miniswen", reward=reward, outcome=outcome)
    return word_of(result), Row.from_result(result)


def test_a_long_run_shows_only_trials_that_need_a_look_and_never_hides_an_invalid_one_behind_unsolved_ones():
    trials = [trial(f"{kind}-{n}", reward) for kind, reward in (("won", 1), ("lost", 0)) for n in range(200)]

    lines = report(RunOutcome([*trials, trial("void", None)]))

    text = "\n".join(lines)
    assert len(lines) < 40
    assert "void__" in text
    assert "won-" not in text
    assert "371 more trials are in report.csv" in text
    assert "401 trials: 400 scored, 1 invalid, 200 solved" in text

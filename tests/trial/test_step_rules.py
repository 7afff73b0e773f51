"""The rules for scores, health checks and workdirs, without a sandbox."""

from types import SimpleNamespace

import pytest

from pytest_lemans.bench.task import Healthcheck, Step
from pytest_lemans.graders.grader import Grade
from pytest_lemans.sandboxes.common import CommandError
from pytest_lemans.sandboxes.protocol import ExecResult
from pytest_lemans.trial import commands
from pytest_lemans.trial.commands import holds_the_system
from pytest_lemans.trial.procedure import Score
from pytest_lemans.trial.queue import Place
from pytest_lemans.trial.request import Stage


def stage(number, **minimums):
    return Stage(number, Step("Work.", min_rewards=minimums), multistep=True, last=number == 3)


@pytest.mark.parametrize(
    ("scoring", "expected"), [("mean", (0.5, 0.5, {"a": 0.5, "b": 0.25})), ("final", (0.5, 0.5, {"a": 0.5, "b": 0.75}))]
)
def test_a_step_that_scores_nothing_stops_only_a_trial_with_gates(scoring, expected):
    score = Score(scoring)
    grades = [Grade(1, 1, rewards={"a": 1}), Grade(0, 0), Grade(0.5, 0.5, rewards={"a": 0.5, "b": 0.75})]
    assert [score.add(stage(number), grade) for number, grade in enumerate(grades, 1)] == [None] * 3
    total = score.total()
    assert (total.reward, total.credit, total.rewards) == expected


def test_a_key_that_the_grader_left_out_misses_its_minimum():
    assert Score("mean").add(stage(1, style=0), Grade(1, 1)) == "step 1 got no style, and the next step takes 0"


def test_a_trial_that_ends_before_any_grading_scores_nothing():
    assert Score("mean").total("why") == Grade(0, 0, detail="why")


def test_failures_in_the_start_period_do_not_count(monkeypatch):
    naps, tries = [], []
    monkeypatch.setattr(commands, "time", SimpleNamespace(monotonic=lambda: sum(naps)))
    monkeypatch.setattr(commands, "pause", naps.append)

    def failing(command, **_):
        tries.append(sum(naps))
        return ExecResult(124, "", 0, timed_out=True)

    check = Healthcheck("probe", interval=10, timeout=3, start_period=5, start_interval=2, retries=3)
    with pytest.raises(CommandError, match=r"failed 3 time\(s\), and last timed out after 3 s"):
        commands.await_health(SimpleNamespace(exec=failing, place=Place()), check, "/app")
    assert tries == [0, 2, 4, 6, 16, 26]


def test_which_workdirs_hold_the_system():
    holding = ["/", "//", "/app/..", "/usr", "/usr/local/", "/var", "/var/lib", "/etc", "/logs/agent", "/proc/1"]
    own = ["/app", "/usr/src/app", "/var/www", "/root", "/home/me", "/etc/nginx", "/testsuite"]
    assert [workdir for workdir in holding + own if holds_the_system(workdir)] == holding

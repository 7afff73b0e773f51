"""`--lemans-max-cost` and `agent.concurrency`, mostly with an agent that reports its own spend."""

import pytest

from tests.session.project import BENCH, assert_refused
from tests.support.provider import (
    COST_PER_REPLY,
    PRICES,
    bash,
    borrow_shared_gateway,
    cut_off,
    failure,
    shared_provider,
    submit,
)

REPORTING = """
    def waste(self, context, dollars):
        return AgentResponse("agent_error", "it broke", usage=Usage(steps=1, cost_usd=float(dollars)))

    def alone(self, context, _):
        with open(f"{context.task.name}-{self.model}.busy", "x") as mark:
            time.sleep(0.3)
            os.remove(mark.name)

    def meet(self, context, _):
        self.touch(context, self.model)
        self.wait(context, "one")
        self.wait(context, "two")

    def solve("""


@pytest.fixture
def bench(project):
    def bench(tasks, **agent):
        project.scripted_bench(tasks, agent=agent)
        source = (project.path / "conftest.py").read_text().replace("\n    def solve(", REPORTING)
        source = source.replace("model):\n        pass", "model):\n        self.model = model")
        project.write({"conftest.py": source})

    return bench


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_trials_wait_for_a_reserve_and_are_skipped_only_when_none_can_come_free(project, bench, workers):
    bench(dict.fromkeys("abcd", "solve+bill:0.3"), cost_limit=0.8)

    result = project.run(BENCH, workers, "--lemans-max-cost=1", "--lemans-fail-under=0", "-rs")

    assert sorted(project.verdicts().values()) == ["pass", "pass", "pass", "skipped"]
    assert result.ret == 1
    assert "is not met: the budget cut the grid" in result.text
    reason = "what is left may not cover another trial"
    for text in (result.text, project.summary()["budget_cut"], *read(project, "junit.xml", "runs/summary.md")):
        assert reason in text
    assert (project.summary()["skipped"], project.summary()["cost_usd"]) == (1, pytest.approx(0.9))


def read(project, *names):
    return [(project.path / name).read_text() for name in names]


def test_retries_and_resumed_tries_count(project, bench):
    bench({"a": "waste:0.5 waste:0.5 solve+bill:0.25", "b": "solve+bill:0.25"})
    arguments = (BENCH, "--lemans-resume", "--lemans-retries=5", "--lemans-fail-under=1")

    assert project.run(*arguments, "--lemans-max-cost=1").ret == 1
    assert project.outcomes() == [("a", "agent_error")] * 2

    project.run(*arguments, "--lemans-max-cost=1").assert_outcomes(skipped=2)
    assert project.summary()["cost_usd"] == 1

    result = project.run(*arguments, "--lemans-max-cost=1.5")
    assert result.ret == 0
    assert "--lemans-max-cost 1.5: $1.5 spent" in result.text

    project.run(*arguments, "--lemans-max-cost=0").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("agent", "ran", "said"),
    [({"cost_limit": 0.5}, 2, "2 trials of unknown cost, counted as $1 more"), ({}, 1, "is unknown, with no agent")],
)
def test_unknown_spend_is_never_free(project, bench, agent, ran, said):
    bench(dict.fromkeys("abc", "bill"), **agent)

    result = project.run(BENCH, "--lemans-max-cost=1")

    result.assert_outcomes(errors=ran, skipped=3 - ran)
    assert said in result.text


def test_trials_that_fit_run_together_and_a_dead_worker_frees_its_reserve(project, bench):
    tasks = {"a": "touch:a+wait:b+crash", "b": "touch:b+wait:a+solve+bill:0.1", "c": "solve+bill:0.1"}
    bench(tasks, cost_limit=0.5)

    project.run(BENCH, "-n2", "--lemans-max-cost=1").assert_outcomes(passed=2, errors=1)


def test_a_stopping_run_turns_away_the_trials_that_wait(project, bench):
    bench(dict.fromkeys("abc", "alone+bill:0.1"), cost_limit=1)

    project.run(BENCH, "-n3", "-x", "--lemans-max-cost=1")

    # The second can start before the first failure is reported.
    assert 1 <= len(project.results()) <= 2


def test_the_oracle_needs_no_budget_and_a_bad_amount_is_refused(project):
    project.bench()

    project.run(BENCH, "--lemans-max-cost=0").assert_outcomes(passed=1)
    for amount in ("-1", "nan", "inf"):
        assert_refused(project.run(BENCH, f"--lemans-max-cost={amount}"), "must be an amount of US dollars")


def test_a_capped_model_leaves_workers_to_the_others(project, bench):
    bench({"a": "meet+alone+solve"}, model=["one", "two"], concurrency={"one": 1, "two": 1})

    project.run(BENCH, "-n3", "--lemans-attempts=3").assert_outcomes(passed=6)


def test_a_trial_that_meets_the_cap_is_cancelled_and_a_rate_limit_is_no_timeout(project, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    greet = bash("echo hello > greeting.txt")
    slow = shared_provider().script(greet, submit()).inject(failure(429, retry_after=13))
    endless = shared_provider().script(greet)
    models = [slow.model, endless.model]
    project.bench(agent={"name": "miniswen", "model": models, "prices": dict.fromkeys(models, PRICES), "timeout": 12})
    cap = f"--lemans-max-cost={4 * COST_PER_REPLY}"

    gate = ("--lemans-fail-under=0", "--lemans-max-invalid=1")
    result = project.run(BENCH, cap, "--lemans-no-proof", "--lemans-retries=1", *gate)

    throttled, cut = project.results()
    assert (throttled["outcome"]["name"], throttled["reward"]) == ("completed", 1)
    assert throttled["provider_wait"] >= 13
    assert (cut["outcome"]["name"], cut.get("reward")) == ("cancelled", None)
    assert len(endless.requests) == 2
    assert project.summary()["cost_usd"] == pytest.approx(4 * COST_PER_REPLY)
    assert result.ret == 1


def test_known_dollars_beside_an_unpriced_call_are_not_spent_again_by_a_resume(project, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    script = shared_provider().script(*[bash("true")] * 3, bash("true", usage=None))
    project.bench(agent={"name": "miniswen", "model": script.model, "prices": {script.model: PRICES}})
    arguments = (BENCH, "--lemans-no-proof", "--lemans-resume", f"--lemans-max-cost={4 * COST_PER_REPLY}")

    outputs = [project.run(*arguments).text for _ in range(3)]

    assert len(script.requests) == 4
    for text in outputs:
        assert "at least $0.0090, and 1 call of unknown cost" in text
        assert "$0.009 spent; 1 call of unknown cost, counted as $0.003 more" in text


def test_a_reply_that_is_cut_off_is_reserved_for_and_does_not_halt_the_run(project, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    script = shared_provider().script(submit()).inject(cut_off())
    project.bench(agent={"name": "miniswen", "model": script.model, "prices": {script.model: PRICES}})

    result = project.run(BENCH, "--lemans-no-proof", "--lemans-attempts=2", "--lemans-max-cost=1")

    result.assert_outcomes(failed=2)
    assert [project.summary()[key] for key in ("cost_usd", "known_cost_usd", "unknown_calls")] == [None, 0.006, 1]
    assert project.junit()[f"greeting[{script.model.partition('/')[2]}-1]"]["unknown_calls"] == "1"

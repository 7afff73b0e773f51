"""Whole trials of miniswen-installed, against a scripted provider."""

import json
import shlex
from dataclasses import replace

import pytest

from pytest_lemans.agents.installed import gateway_url
from pytest_lemans.agents.miniswen import MiniswenInstalledAgent
from pytest_lemans.trial.procedure import run_trial
from tests.support.atif import assert_valid
from tests.support.benches import write_bench
from tests.support.docker import test_image
from tests.support.provider import KEY, PRICES, USAGE, bash, failure, shared_gateway, shared_provider, submit
from tests.support.trials import request_for

SOLVE = "echo hello > greeting.txt"
script = shared_provider().script


@pytest.fixture
def attempt(tmp_path):
    def attempt(scripted, environment=(), by=None, **settings):
        agent = {"name": "miniswen-installed", "model": scripted.model, "prices": {scripted.model: PRICES}, **settings}
        bench = write_bench(tmp_path / "bench", agent=agent, environment=dict(environment))
        return run_trial(request_for(bench, tmp_path / "runs", by, gateway=shared_gateway()))

    return attempt


def stored(trial, name):
    return json.loads((trial.directory.path / name).read_text())


def journal(trial):
    return [json.loads(line) for line in (trial.directory.path / "agent.history.jsonl").read_text().splitlines()]


def test_it_solves_inside_at_true_prices_without_a_key_and_outlasts_a_rate_limit(attempt, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    scripted = script(
        bash(f"{SOLVE}; cat /proc/$PPID/cmdline; env", usage={**USAGE, "cost": 0.25}),
        bash("true", usage={**USAGE, "cost": 0}),
        submit(usage={**USAGE, "prompt_tokens_details": {"cached_tokens": 900}}),
    ).inject(failure(429, retry_after=8.5))

    trial = attempt(scripted, timeout=8)

    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 1)
    assert trial.result.agent_notes == {"ran_on": "sandbox"}
    assert trial.result.usage.cost_usd == pytest.approx(0.25 + (100 * 2.0 + 900 * 0.5 + 100 * 10.0) / 1e6)
    shown = journal(trial)[3]["content"]
    assert "miniswen.cli.installed" in shown
    assert "PAGER=cat" in shown
    assert KEY not in json.dumps(scripted.requests)
    assert stored(trial, "agent.result.json")["messages"] == journal(trial)
    assert_valid(stored(trial, "trajectory.json"))


def test_its_access_is_good_for_no_other_model_and_no_web_search(attempt):
    other, statuses = script(submit()), []
    call = (
        "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]);"
        "c.request('POST', '/v1/chat/completions', sys.argv[3], {'Authorization': 'Bearer ' + sys.argv[2]});"
        "print(c.getresponse().status)"
    )

    class WithItsTokenKnown(MiniswenInstalledAgent):
        def run(self, context):
            with gateway_url(context) as url:
                for extra in ({"model": other.model}, {"web_search_options": {}}):
                    body = json.dumps({"messages": [{"role": "user", "content": "Answer?"}], **extra})
                    words = ["python3", "-IS", "-c", call, url.removeprefix("http://"), context.grant.token, body]
                    statuses.append(context.sandbox.exec(shlex.join(words)).output.strip())
            return super().run(context)

    scripted = script(submit())
    attempt(scripted, by=WithItsTokenKnown)

    assert (statuses, len(other.requests), len(scripted.requests)) == (["200", "400"], 0, 2)


def test_killing_its_own_loop_gains_it_no_invalid(attempt):
    trial = attempt(script(bash("kill -KILL $PPID", "echo never"), bash(SOLVE), submit()))

    assert (trial.result.outcome.name, trial.result.reward, trial.result.usage.steps) == ("completed", 1, 3)
    assert trial.result.agent_notes["ran_on"].startswith("sandbox, then host")
    assert stored(trial, "agent.result.json")["messages"] == journal(trial)
    assert_valid(stored(trial, "trajectory.json"))


def test_a_timeout_keeps_the_history(attempt):
    trial = attempt(script(bash(SOLVE, "sleep 999")), timeout=6)

    assert (trial.result.outcome.name, trial.result.reward) == ("agent_timeout", 1)
    assert [message["observation"]["exit_code"] for message in journal(trial)[3:]] == [0, 124]
    assert stored(trial, "agent.result.json")["status"] == "time_limit"


def test_a_provider_failure_is_invalid_and_can_be_recovered(attempt):
    scripted = script(bash("echo first"), bash(SOLVE), submit())
    scripted.inject(bash("echo first"), failure(400, "Out of order."))
    failed = attempt(scripted)
    saved = (failed.directory.path / "agent.result.json").read_text()

    class Recovering(MiniswenInstalledAgent):
        def run(self, context):
            return super().run(replace(context, history=saved))

    trial = attempt(scripted, by=Recovering)

    assert (failed.result.outcome.name, failed.result.reward) == ("agent_error", None)
    assert (trial.result.reward, trial.result.usage.steps, stored(trial, "agent.result.json")["steps"]) == (1, 2, 3)
    assert trial.result.agent_notes == {"ran_on": "sandbox"}


@pytest.mark.parametrize(
    ("image", "ran_on"), [("full", "sandbox"), ("plain", "host, since the image has no Python 3.9 or newer")]
)
def test_on_docker_it_runs_where_it_can_and_says_where(attempt, image, ran_on):
    trial = attempt(script(bash(SOLVE), submit()), {"backend": "docker", "image": test_image(image)})

    assert (trial.result.reward, trial.result.agent_notes) == (1, {"ran_on": ran_on})

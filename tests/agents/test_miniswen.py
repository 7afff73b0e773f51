"""Whole trials of miniswen: the local sandbox, the gateway, litellm and a scripted provider."""

import json
import os
import signal
import time
from dataclasses import replace

import pytest

from miniswen.prompts import SUBMIT_MARKER
from pytest_lemans.agents.miniswen import MiniswenAgent
from pytest_lemans.bench.task import AgentTerms
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.client import GatewayClient, GatewayProcess, Grant, SharedBudget
from pytest_lemans.results.identity import Identity
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.record import identity_of
from tests.support.atif import assert_valid
from tests.support.benches import stored_results, write_bench
from tests.support.provider import (
    COST_PER_REPLY,
    KEY,
    PRICES,
    USAGE,
    Reply,
    bash,
    cut_off,
    failure,
    reply,
    shared_gateway,
    shared_provider,
    submit,
)
from tests.support.trials import request_for

SOLVE = "echo hello > greeting.txt"
script = shared_provider().script


@pytest.fixture
def request_of(tmp_path):
    def request_of(model, gateway=None, environment=(), **settings):
        agent = {"name": "miniswen", "model": model, "prices": {model: PRICES}, **settings}
        bench = write_bench(tmp_path / "bench", agent=agent, environment=dict(environment))
        return request_for(bench, tmp_path / "runs", gateway=gateway or shared_gateway())

    return request_of


def stored(trial, name):
    return json.loads((trial.directory.path / name).read_text())


def journal(directory):
    return [json.loads(line) for line in (directory.path / "agent.history.jsonl").read_text().splitlines()]


def observation(request):
    return json.loads(request["messages"][-1]["content"])


def test_it_solves_a_task_and_the_stored_cost_is_tokens_times_price(request_of):
    cached = {**USAGE, "prompt_tokens_details": {"cached_tokens": 900}}
    scripted = script(bash(f"{SOLVE}; pwd"), submit(usage=cached))

    trial = run_trial(request_of(scripted.model))

    usage = trial.result.usage
    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 1)
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.steps) == (2000, 900, 200, 2)
    assert usage.cost_usd == pytest.approx((1100 * 2.0 + 900 * 0.5 + 200 * 10.0) / 1e6)
    assert stored(trial, "trajectory.json")["final_metrics"]["total_cost_usd"] == pytest.approx(usage.cost_usd)
    assert stored(trial, "agent.result.json")["messages"] == journal(trial.directory)
    assert "Write hello into greeting.txt." in scripted.requests[0]["messages"][1]["content"]
    assert [tool["function"]["name"] for tool in scripted.requests[0]["tools"]] == ["bash"]
    assert observation(scripted.requests[1]) == {"returncode": 0, "output": "/app\n"}


def test_a_steps_own_timeout_is_the_loops(request_of):
    request = request_of(script(submit()).model, timeout=50)
    task = request.task
    step = replace(task.steps[0], agent=AgentTerms(777, task.agent.network, None))

    trial = run_trial(replace(request, task=replace(task, steps=(step,))))

    assert '"wall_time_limit_seconds": 777' in json.dumps(stored(trial, "trajectory.json"))


def test_each_turn_is_on_disk_before_the_next_call(request_of):
    directories, roles = [], []

    def look_at_the_disk(request):
        roles.extend(message["role"] for message in journal(directories[0]))
        return submit()

    run_trial(request_of(script(bash(SOLVE), look_at_the_disk).model), on_start=directories.append)

    assert roles == ["system", "user", "assistant", "tool"]


def test_sleeping_past_the_limit_after_solving_is_a_solved_timeout(request_of):
    trial = run_trial(request_of(script(bash(SOLVE, "echo started; sleep 999")).model, timeout=5))

    assert (trial.result.outcome.name, trial.result.solved) == ("agent_timeout", True)
    assert trial.result.usage.cost_usd == COST_PER_REPLY
    atif = stored(trial, "trajectory.json")
    assert atif["extra"]["status"] == "time_limit"
    assert "started" in atif["steps"][-1]["observation"]["results"][-1]["content"]


def test_a_command_that_times_out_does_not_end_the_run(request_of):
    scripted = script(bash("sleep 999"), submit())

    trial = run_trial(request_of(scripted.model, exec_timeout=2))

    assert trial.result.outcome.name == "completed"
    assert observation(scripted.requests[1])["returncode"] == 124
    assert "ran out of time" in observation(scripted.requests[1])["output"]


def test_a_rate_limit_longer_than_the_time_limit_costs_no_time(request_of):
    scripted = script(bash(SOLVE), submit()).inject(failure(429, retry_after=5.5))

    trial = run_trial(request_of(scripted.model, timeout=5))

    assert (trial.result.outcome.name, trial.result.solved) == ("completed", True)


@pytest.mark.parametrize(
    ("then", "settings", "outcome", "detail", "cost"),
    [
        (bash("true"), {"step_limit": 2}, "step_limit_reached", "", 0.006),
        (bash("true"), {"cost_limit": 0.007}, "cost_ceiling_reached", "", 0.009),
        (reply("No call."), {}, "completed", "3 malformed replies", 0.012),
        (reply(None, refusal="No."), {}, "completed", "refusal", 0.012),
        (failure(400, "The maximum context length is 9 tokens."), {}, "completed", "context window", 0.003),
        (failure(503, "Down."), {}, "agent_error", "Down.", 0.003),
        (Reply({**submit().body, "choices": []}), {}, "agent_error", "empty completion", 0.006),
        (reply("", usage={**USAGE, "completion_tokens": 0}), {}, "agent_error", "empty completion", 0.005),
        (reply("Half a", finish_reason="gremlins"), {}, "agent_error", "ended with gremlins", 0.006),
        (submit(usage=None), {}, "accounting_error", "no token usage", None),
    ],
    ids=["steps", "cost", "format", "refusal", "overflow", "outage", "no-choice", "no-tokens", "half", "no-usage"],
)
def test_how_a_run_ends_after_a_first_turn_that_solves(request_of, then, settings, outcome, detail, cost):
    trial = run_trial(request_of(script(bash(SOLVE), then).model, **settings))

    assert trial.result.outcome.name == outcome
    assert detail in (trial.result.outcome.detail or "")
    assert trial.result.reward == (None if outcome.endswith("_error") else 1)
    assert trial.result.usage.cost_usd == pytest.approx(cost)
    assert stored(trial, "trajectory.json")["steps"][2]["tool_calls"][0]["arguments"] == {"command": SOLVE}


def test_a_dead_sandbox_is_invalid_and_the_model_is_not_called_again(request_of, on_backend):
    sandboxes = []

    class Watched(builtin_backends()[on_backend["backend"]]):
        def start(self, spec):
            sandboxes.append(super().start(spec))
            return sandboxes[-1]

    def after_the_sandbox_dies(request):
        sandboxes[0].stop()
        return bash("true")

    scripted = script(bash(SOLVE), after_the_sandbox_dies, submit())

    trial = run_trial(replace(request_of(scripted.model, environment=on_backend), backend=Watched()))

    assert (trial.result.outcome.name, trial.result.reward) == ("agent_error", None)
    assert "the sandbox failed" in trial.result.outcome.detail
    assert len(scripted.requests) == stored(trial, "agent.result.json")["steps"] == 2
    assert trial.result.usage.cost_usd == 2 * COST_PER_REPLY


def test_a_dead_gateway_is_invalid_and_keeps_the_history_and_the_spend(request_of, tmp_path):
    gateway = GatewayProcess.start(shared_provider().gateway_environment())

    def crash(request):
        os.kill(gateway.pid, signal.SIGKILL)
        return submit()

    try:
        request = request_of(script(bash(SOLVE), crash).model, GatewayClient(gateway.address))
        shared_budget = SharedBudget(tmp_path / "shared_budget.json", 1)
        trial = run_trial(replace(request, run=replace(request.run, shared_budget=shared_budget)))
    finally:
        gateway.stop()

    assert (trial.result.outcome.name, trial.result.reward) == ("agent_error", None)
    assert "gateway does not answer" in trial.result.outcome.detail
    assert (trial.result.usage.known_cost, trial.result.usage.calls_of_unknown_cost) == (COST_PER_REPLY, 1)
    assert (shared_budget.spent(), shared_budget.reserved()) == (COST_PER_REPLY, COST_PER_REPLY)
    assert [stored(trial, "agent.result.json")[key] for key in ("steps", "cost_usd", "unknown_calls")] == [1, None, 1]


def test_an_unknown_model_stops_the_run(request_of, tmp_path):
    with pytest.raises(ConfigError, match="The model without-a-script does not exist"):
        run_trial(request_of("openai/without-a-script"))

    [result] = stored_results(tmp_path / "runs")
    assert (result["outcome"]["name"], result["usage"]["cost_usd"]) == ("agent_error", 0)


def test_no_key_is_in_the_sandbox_or_in_any_stored_file(request_of, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    look = f"env; cat /proc/*/environ; test -e {shared_gateway().address} || echo no gateway in sight"
    scripted = script(bash(look), failure(400, f"Bad request with {KEY}"))

    trial = run_trial(request_of(scripted.model))

    shown = scripted.requests[1]["messages"][-1]["content"]
    assert "PAGER=cat" in shown
    assert "no gateway in sight" in shown
    assert KEY not in shown
    assert "Bad request with <filtered>" in trial.result.outcome.detail
    assert [path for path in trial.directory.path.rglob("*") if path.is_file() and KEY in path.read_text()] == []


def test_reasoning_goes_back_to_the_model_unchanged(request_of):
    details = [{"type": "reasoning.encrypted", "data": "opaque", "index": 0}]
    scripted = script(bash(SOLVE, reasoning="Plan.", reasoning_details=details), submit(), model="openrouter/lab/m")

    trial = run_trial(request_of(scripted.model))

    assert scripted.requests[1]["messages"][2]["reasoning_details"] == details
    assert stored(trial, "trajectory.json")["steps"][2]["reasoning_content"] == "Plan."


def test_passing_trouble_ends_solved_and_a_lost_reply_is_a_call_of_unknown_cost(request_of):
    scripted = script(bash(SOLVE), submit()).inject(failure(429), failure(500), cut_off())

    trial = run_trial(request_of(scripted.model))

    usage, own = trial.result.usage, stored(trial, "agent.result.json")
    assert (trial.result.solved, usage.steps) == (True, 2)
    assert (usage.cost_usd, usage.known_cost_usd, usage.unknown_calls) == (None, 2 * COST_PER_REPLY, 1)
    assert (own["cost_usd"], own["known_cost_usd"], own["unknown_calls"]) == (None, 2 * COST_PER_REPLY, 1)
    assert "total_cost_usd" not in stored(trial, "trajectory.json")["final_metrics"]


def test_known_dollars_stay_known_after_a_reply_without_usage(request_of):
    result = run_trial(request_of(script(*[bash("true")] * 9, submit(usage=None)).model)).result

    assert (result.outcome.name, result.usage.calls_of_unknown_cost) == ("accounting_error", 1)
    assert result.usage.known_cost == pytest.approx(9 * COST_PER_REPLY)


@pytest.mark.parametrize("agent", ["miniswen", "miniswen-installed"])
def test_a_first_reply_that_comes_after_the_time_limit_is_invalid(request_of, agent):
    trial = run_trial(request_of(script(lambda request: time.sleep(2.5) or submit()).model, name=agent, timeout=2))

    assert (trial.result.outcome.name, trial.result.reward) == ("agent_error", None)
    assert "first reply did not come within agent.timeout" in trial.result.outcome.detail


@pytest.mark.parametrize(("stalled", "outcome"), [(False, "agent_timeout"), (True, "agent_error")])
def test_a_later_call_that_outlasts_the_time_is_graded_unless_it_stalled(request_of, monkeypatch, stalled, outcome):
    close = Grant.close
    # A real stall takes over a minute.
    monkeypatch.setattr(Grant, "close", lambda grant: replace(close(grant), stalled=stalled))
    scripted = script(bash(SOLVE), lambda request: time.sleep(3) or submit())

    assert run_trial(request_of(scripted.model, timeout=3)).result.outcome.name == outcome


@pytest.mark.parametrize("agent", ["miniswen", "miniswen-installed"])
def test_a_blocked_account_stops_the_run_with_the_providers_words(request_of, agent, tmp_path):
    words = "Your resource has been temporarily blocked because we detected behavior against our content policy."

    with pytest.raises(ConfigError, match=words):
        run_trial(request_of(script(bash(SOLVE), failure(403, words)).model, name=agent))

    [result] = stored_results(tmp_path / "runs")
    assert (result["outcome"]["scored"], words in result["outcome"]["detail"]) == (False, True)


def test_bad_tool_calls_that_come_as_errors_are_graded_though_their_cost_is_unknown(request_of):
    bad = failure(400, "Failed to call a function.", code="tool_use_failed")

    result = run_trial(request_of(script(bash(SOLVE), bad).model)).result

    assert (result.outcome.name, result.reward, result.usage.steps) == ("completed", 1, 4)
    assert (result.usage.known_cost, result.usage.unknown_calls) == (COST_PER_REPLY, 3)
    assert "Failed to call a function." in result.outcome.detail


def test_its_prompts_are_options_and_the_trajectory_shows_them(request_of):
    options = {"system_template": "Be {brief}.", "instance_template": "Task: {{instruction}}"}
    scripted = script(submit())

    atif = stored(run_trial(request_of(scripted.model, options=options)), "trajectory.json")

    sent = [message["content"] for message in scripted.requests[0]["messages"]]
    assert sent == ["Be {brief}.", "Task: Write hello into greeting.txt."]
    assert options.items() <= atif["agent"]["extra"]["agent_config"].items()
    assert_valid(atif)


@pytest.mark.parametrize("agent", ["miniswen", "miniswen-installed"])
def test_it_reads_agents_md_and_solves_without_tool_calls(request_of, tmp_path, agent):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/notes.md").write_text("Use tabs.")
    # The installed loop is killed, and the host's must go on in the same way.
    first = SOLVE if agent == "miniswen" else f"{SOLVE}; kill -KILL $PPID"
    scripted = script(*(reply(f"```bash\n{block}\n```") for block in (first, f"echo {SUBMIT_MARKER}")))
    request = request_of(scripted.model, name=agent, options={"tool_calls": False}, files=[["notes.md", "AGENTS.md"]])

    trial = run_trial(request)

    assert (trial.result.reward, trial.result.usage.steps, trial.result.agent_notes["AGENTS.md"]) == (1, 2, "read")
    last = scripted.requests[-1]
    assert "tools" not in last
    assert [message["role"] for message in last["messages"]] == ["system", "user", "assistant", "user"]
    assert json.dumps(last).count("Use tabs.") == 1
    assert_valid(stored(trial, "trajectory.json"))

    def differences_from_format_1(**options):
        task = replace(request.task, agent=replace(request.task.agent, options={"tool_calls": False, **options}))
        old = Identity.of(trial.result.model_copy(update={"format": 1, "agent_notes": None}))
        return identity_of(task, scripted.model, Redactor.from_environment()).differences(old)

    assert differences_from_format_1() == ["whether miniswen reads AGENTS.md"]
    assert differences_from_format_1(agents_md=False) == []


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"system_prompt": "Hi."}, "agent.options.system_prompt is not an option"),
        ({"instance_template": "Do {instruction}."}, "agent.options.instance_template must hold {{instruction}}"),
        ({"agents_md": "no"}, "agent.options.agents_md must be true or false"),
        ({"system_template": ["Hi."]}, "agent.options.system_template must be text"),
    ],
)
def test_bad_options_are_refused(request_of, options, fault):
    settings = request_of("openai/never-called", options=options).task.agent

    with pytest.raises(ConfigError, match=fault):
        MiniswenAgent(settings, "openai/never-called")


def test_a_recovered_run_pays_only_for_its_new_turns(request_of):
    scripted = script(bash("true"), bash(SOLVE), submit()).inject(bash("true"), failure(400))
    failed = run_trial(request_of(scripted.model))
    history = (failed.directory.path / "agent.result.json").read_text()

    class Recovering(MiniswenAgent):
        def run(self, context):
            return super().run(replace(context, history=history))

    trial = run_trial(replace(request_of(scripted.model, step_limit=2), agent=Recovering))

    assert (trial.result.outcome.name, trial.result.solved) == ("step_limit_reached", True)
    assert trial.result.usage.cost_usd == failed.result.usage.cost_usd == COST_PER_REPLY
    assert scripted.requests[2] == scripted.requests[1]
    assert stored(trial, "agent.result.json")["cost_usd"] == 2 * COST_PER_REPLY


@pytest.mark.parametrize("cost", [0.25, 0])
def test_an_unlisted_model_costs_what_its_reply_states(request_of, cost):
    scripted = script(submit(usage={**USAGE, "cost": cost}), model="openrouter/lab/states-its-cost")

    result = run_trial(request_of(scripted.model, prices={})).result

    assert (result.outcome.name, result.usage.cost_usd) == ("completed", cost)
    assert result.usage.cost_source.name == "provider_reported"

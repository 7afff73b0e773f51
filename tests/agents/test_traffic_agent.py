"""A third party's agent, which only uses OpenAI's client, gets limits, a trajectory, an audit, a page and the board."""

import json

import httpx
import openai

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.reports.audit.report import audit_trial
from pytest_lemans.session.board import Try
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.viewer.rendering import Site
from pytest_lemans.viewer.trial import TrialFiles
from tests.support.atif import assert_valid
from tests.support.benches import GREETING, write_bench
from tests.support.provider import PRICES, bash, shared_gateway, shared_provider
from tests.support.trials import request_for


class Plain(Agent):
    uses_model = True

    def run(self, context):
        http = httpx.Client(transport=httpx.HTTPTransport(uds=context.grant.socket), trust_env=False)
        client = openai.OpenAI(base_url="http://localhost/v1", api_key=context.grant.token, http_client=http)
        messages = [{"role": "user", "content": f"{context.step.instruction} {context.grant.token}"}]
        while True:
            reply = client.chat.completions.create(model="mine", messages=messages).choices[0].message
            (call,) = reply.tool_calls
            output = context.sandbox.exec(json.loads(call.function.arguments)["command"], cwd="/app").output
            messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": output}]


def test_an_agent_that_raises_at_the_step_limit_is_graded_and_shown(tmp_path):
    script = shared_provider().script(bash("echo hello | tee greeting.txt"), bash("ls /solution"))
    agent = {"name": "plain", "model": script.model, "prices": {script.model: PRICES}, "step_limit": 2}
    bench = write_bench(tmp_path / "bench", {"task": GREETING}, agent=agent)

    trial = run_trial(request_for(bench, tmp_path / "runs", Plain, shared_gateway()))

    result, path = trial.result, trial.directory.path
    assert (result.outcome.name, result.reward, len(script.requests)) == ("step_limit_reached", 1, 2)
    assert result.agent_notes["asked_for_model"] == "mine"
    made = json.loads((path / "trajectory.json").read_text())
    assert_valid(made)
    assert made["steps"][0]["message"].endswith("<filtered>")
    assert made["steps"][1]["observation"]["results"][0]["content"] == "hello\n"
    assert made["final_metrics"]["total_cost_usd"] == result.usage.cost_usd
    assert Try(None, trial.directory, "agent").action() == "$ ls /solution"
    for _ in ("stored", "as if killed"):
        assert [(found.rule, found.place.turn) for found in audit_trial(path).findings] == [("hidden-files", 2)]
        assert "Turn 2" in TrialFiles(path).steps(result, "key", Site())[0].chat
        (path / "trajectory.json").unlink(missing_ok=True)

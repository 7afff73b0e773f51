"""Where a model is served, how it is logged in to and asked, and where its price comes from."""

import json
import os
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from miniswen.gateway_model import GatewayModel
from miniswen.protocols import Failure
from miniswen.provider import pricing
from miniswen.provider.endpoint import Endpoint, LitellmModel
from miniswen.provider.faults import UnusableModel
from pytest_lemans.bench.task import AgentSettings
from pytest_lemans.gateway.client import endpoint_host
from tests.gateway.test_wire import claude
from tests.support.provider import COST_PER_REPLY, KEY, PRICES, reply, shared_gateway, shared_provider
from tests.support.servers import ADDRESS, Files, Server, running

HELLO = [{"role": "user", "content": "Hello"}]
ELSEWHERE = "https://user:secret@Other.test:8443/v1"
script = shared_provider().script


@pytest.fixture
def environment(monkeypatch):
    """Sets these variables, in an environment without those of whoever runs the tests."""
    for name in set(os.environ) - {"PATH", "HOME"}:
        if not name.startswith(("PYTEST", "LITELLM")):
            monkeypatch.delenv(name)

    def environment(**variables):
        for name, value in {"NO_PROXY": "*", **variables}.items():
            monkeypatch.setenv(name, value)

    return environment


@pytest.mark.parametrize(
    ("model", "variable", "usual"),
    [
        ("openai/m#high", "OPENAI_API_BASE", "openai"),
        ("openai/m", "OPENAI_BASE_URL", "openai"),
        ("gpt-4o", "OPENAI_API_BASE", "openai"),
        ("claude-haiku-4-5#low", "ANTHROPIC_BASE_URL", "anthropic"),
        ("openrouter/lab/m", "OPENROUTER_API_BASE", "openrouter"),
        ("azure/deployment", "AZURE_API_BASE", "azure"),
        ("ollama_chat/m", "OLLAMA_API_BASE", "ollama_chat"),
        ("fireworks_ai/m", "FIREWORKS_API_BASE", "fireworks_ai"),
        ("vertex_ai/m", "VERTEXAI_API_BASE", "vertex_ai"),
        ("amazon.nova-pro-v1:0", "AWS_BEDROCK_RUNTIME_ENDPOINT", "bedrock"),
    ],
)
def test_another_host_is_another_endpoint_and_another_port_is_not(environment, model, variable, usual):
    agent = AgentSettings("miniswen")
    assert endpoint_host(agent, model) == usual
    for url in (ELSEWHERE, "http://other.test:1", "other.test:2"):
        environment(**{variable: url})
        assert endpoint_host(agent, model) == "other.test"


EXPOSED = {"expose_credentials": True}


@pytest.mark.parametrize(
    ("agent", "model", "variables", "host"),
    [
        (AgentSettings("miniswen"), "openai/m", {"OPENAI_API_BASE": "https://api.openai.com/v1"}, "openai"),
        (AgentSettings("codex"), "openai/m", {"OPENAI_BASE_URL": ELSEWHERE, "OPENAI_API_BASE": "a.test"}, "other.test"),
        (
            AgentSettings("miniswen"),
            "anthropic/m",
            {"ANTHROPIC_API_BASE": "a.test", "ANTHROPIC_BASE_URL": "b"},
            "a.test",
        ),
        (
            AgentSettings("miniswen"),
            "xai/m",
            {"USE_LITELLM_PROXY": "True", "LITELLM_PROXY_API_BASE": "p.test"},
            "p.test",
        ),
        (AgentSettings("miniswen"), "bedrock/m", {"AWS_REGION": "eu-west-1"}, "bedrock eu-west-1"),
        (AgentSettings("miniswen"), "openrouter/m", {"LEMANS_PROVIDER_ORDER": "a, b"}, "openrouter via a,b"),
        (AgentSettings("codex"), "openrouter/m", {"LEMANS_PROVIDER_ORDER": "a, b"}, "openrouter via a,b"),
        (AgentSettings("claude-code"), "anthropic/m", {"ANTHROPIC_API_BASE": ELSEWHERE}, "other.test"),
        (AgentSettings("claude-code", **EXPOSED), "anthropic/m", {"ANTHROPIC_API_BASE": ELSEWHERE}, "anthropic"),
        (AgentSettings("claude-code", **EXPOSED), "glm", {"ANTHROPIC_BASE_URL": ELSEWHERE}, "other.test"),
        (AgentSettings("claude-code", options={"env": {"CLAUDE_CODE_USE_VERTEX": 1}}, **EXPOSED), "m", {}, "vertex"),
        (AgentSettings("codex", **EXPOSED), "openai/m", {"OPENAI_BASE_URL": ELSEWHERE}, "chatgpt.com"),
        (AgentSettings("codex", options={"config": {"openai_base_url": ELSEWHERE}}, **EXPOSED), "m", {}, "other.test"),
    ],
)
def test_the_endpoint_is_where_this_agents_calls_go(environment, agent, model, variables, host):
    environment(**variables)
    assert endpoint_host(agent, model) == host


def test_finding_the_endpoint_needs_no_litellm():
    code = (
        "import sys; from pytest_lemans.gateway.client import *\n"
        "endpoint_host(AgentSettings('miniswen'), 'gpt-4o'); print('litellm' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


class Cloud(Files):
    """Gives a token for any signed request at /token, and answers all else with `server.answer`."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.logins.append(self.headers.get("Authorization"))
        status, body = self.server.token if self.path == "/token" else (200, self.server.answer)
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def cloud(environment):
    server = Server((ADDRESS, 0), Cloud)
    server.logins, server.token = [], (200, {"access_token": KEY, "expires_in": 3600})
    with running(server) as port:
        server.url = f"http://{ADDRESS}:{port}"
        # Whatever else a cloud's library wants to ask ends here too.
        environment(HTTPS_PROXY=server.url, HTTP_PROXY=server.url, NO_PROXY=ADDRESS)
        yield server


def cost_of_a_call(model, prices=None):
    return LitellmModel(model, prices).complete(HELLO, [], "cache-id").spend.cost_usd


def test_bedrock_takes_a_bearer_token(environment, cloud):
    environment(AWS_BEARER_TOKEN_BEDROCK=KEY, AWS_BEDROCK_RUNTIME_ENDPOINT=cloud.url, AWS_REGION_NAME="us-east-1")
    environment(AWS_EC2_METADATA_DISABLED="true")
    said = {"message": {"role": "assistant", "content": [{"text": "Hi"}]}}
    usage = {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100}
    cloud.answer = {"output": said, "stopReason": "end_turn", "usage": usage}

    assert cost_of_a_call("bedrock/amazon.nova-pro-v1:0") == pytest.approx((1000 * 0.8 + 100 * 3.2) / 1e6)
    assert cloud.logins == [f"Bearer {KEY}"]


def test_azure_takes_a_directory_token(environment, cloud):
    environment(AZURE_AD_TOKEN=KEY)
    with pytest.raises(UnusableModel, match=r"needs AZURE_API_BASE\."):
        Endpoint("azure/gpt-4o")
    environment(AZURE_API_BASE=cloud.url)
    cloud.answer = reply("Hi").body

    assert cost_of_a_call("azure/gpt-4o") == pytest.approx((1000 * 2.5 + 100 * 10) / 1e6)
    assert cloud.logins == [f"Bearer {KEY}"]


def test_vertex_takes_a_service_account_and_a_refused_one_is_not_retried(environment, cloud):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    login = {"type": "service_account", "project_id": "p", "client_email": "a@p.test", "private_key": key.decode()}
    login |= {"token_uri": f"{cloud.url}/token"}
    environment(VERTEXAI_CREDENTIALS=json.dumps(login), VERTEXAI_API_BASE=cloud.url, VERTEXAI_LOCATION="global")
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100}
    said = {"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
    cloud.answer = {"candidates": [said], "usageMetadata": usage}
    granted, cloud.token = cloud.token, (400, {"error": "invalid_grant", "error_description": "Account deleted."})

    with pytest.raises(Failure, match=r"cannot be used.*invalid_grant"):
        cost_of_a_call("vertex_ai/gemini-2.5-pro")
    cloud.token = granted

    assert cost_of_a_call("vertex_ai/gemini-2.5-pro") == pytest.approx((1000 * 1.25 + 100 * 10) / 1e6)
    assert cloud.logins[-1] == f"Bearer {KEY}"


@pytest.mark.parametrize(("cap", "sent"), [(0, (64000, 4096)), (20000, (20000, 4096)), (4096, (4096, 2048))])
def test_an_effort_leaves_claude_its_output_and_thinks_within_the_cap(environment, cap, sent):
    environment(**shared_provider().environment)
    scripted = script(claude(command="ls"), model="anthropic/claude-haiku-4-5#high")

    LitellmModel(scripted.model, max_output_tokens=cap).complete(HELLO, [], "cache-id")

    [request] = scripted.requests
    assert (request["max_tokens"], request["thinking"]["budget_tokens"]) == sent
    with pytest.raises(UnusableModel, match="max_output_tokens above 1024"):
        Endpoint(scripted.model, max_output_tokens=1000)


def test_a_missing_price_is_looked_up_and_its_source_is_named(tmp_path):
    model = script(reply("Hi"), model="openai/just-released").model
    terms = {"cost_limit": None, "max_output_tokens": 0, "ledger": tmp_path / "spend.jsonl", "step": 1}
    grant = shared_gateway().grant(model=model, prices=None, **terms)

    spend = GatewayModel(grant.socket, grant.token).complete(HELLO, [], "cache-id").spend

    assert spend.cost_usd == pytest.approx(COST_PER_REPLY)
    assert spend.cost_source["registry"].startswith(shared_provider().environment["LITELLM_MODEL_COST_MAP_URL"])


def test_a_list_that_cannot_be_had_is_asked_for_once_and_the_error_says_how_to_set_a_price(environment):
    asked = []

    class Missing(Files):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(503)

    pricing._newest.cache_clear()
    with running(Server((ADDRESS, 0), Missing)) as port:
        environment(OPENAI_API_KEY=KEY, LITELLM_MODEL_COST_MAP_URL=f"http://{ADDRESS}:{port}/list?key=hidden")
        Endpoint("openai/gpt-4o", look_up=True)
        Endpoint("openai/new", pricing.Prices(**PRICES), look_up=True)
        assert asked == []
        for model in ("openai/new", "openai/newer"):
            with pytest.raises(UnusableModel, match=r"agent: \{prices: .*/list: HTTP Error 503"):
                Endpoint(model, look_up=True)
    pricing._newest.cache_clear()

    assert len(asked) == 1

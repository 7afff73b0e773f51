"""A scripted model provider on loopback, and a gateway that can reach nothing else.

    script = shared_provider().script(bash("echo hello > greeting.txt"), submit())
    ...  # Run a trial of `script.model`, priced with PRICES, through `shared_gateway()`.
    assert len(script.requests) == 2

A run in another process starts its own gateway: give it `shared_provider().environment`.
"""

import atexit
import functools
import itertools
import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from pytest_lemans.gateway.client import GatewayClient, GatewayProcess

# Not shaped like a real key, so that it is our filter, not litellm's, which must hide it.
KEY = "scripted-4f1c9a7be2d05863"
PRICES = {"input": 2.0, "output": 10.0, "cached_input": 0.5}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
COST_PER_REPLY = 0.003
"""USAGE at PRICES."""

NEWER_PRICES = {
    "just-released": {
        "litellm_provider": "openai",
        "mode": "chat",
        "input_cost_per_token": 2e-6,
        "output_cost_per_token": 1e-5,
    }
}
"""The price list that the provider serves."""

_serial = itertools.count(1)


@dataclass(frozen=True)
class Reply:
    body: dict
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut_off: bool = False


def reply(text=None, *, calls=(), usage=USAGE, finish_reason=None, **message):
    """A completion. `calls` are (name, arguments as text) pairs, and `usage=None` leaves the usage out."""
    message = {"role": "assistant", "content": text, **message}
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{next(_serial)}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
    choice = {"index": 0, "message": message, "finish_reason": finish_reason or ("tool_calls" if calls else "stop")}
    body = {"id": f"reply-{next(_serial)}", "object": "chat.completion", "created": 1, "choices": [choice]}
    if usage is not None:
        body["usage"] = {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"], **usage}
    return Reply(body)


def bash(*commands, text="Running it.", **options):
    return reply(text, calls=[("bash", json.dumps({"command": command})) for command in commands], **options)


def submit(**options):
    return bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", text="Done.", **options)


def failure(status, message="It failed.", *, retry_after=0, code=None):
    """An HTTP error. Retrying it takes no time unless `retry_after` says so."""
    return Reply({"error": {"message": message, "code": code}}, status, {"Retry-After": str(retry_after)})


def cut_off():
    """Half a reply, then a closed connection."""
    return Reply(submit().body, cut_off=True)


class Held:
    """A reply that the provider keeps back until `release` is set."""

    def __init__(self, answer):
        self.arrived = threading.Event()
        self.release = threading.Event()
        self._answer = answer

    def __call__(self, request):
        self.arrived.set()
        self.release.wait(120)
        return self._answer


class Script:
    """What one model answers, and the bodies of the requests that it got."""

    def __init__(self, model, turns):
        self.model = model
        self.requests = []
        self._turns = turns
        self._injected = []
        self._lock = threading.Lock()

    def inject(self, *replies):
        """Answer the next requests with these, whatever their turn."""
        self._injected.extend(replies)
        return self

    def answer(self, request):
        turn = sum(message["role"] == "assistant" for message in request.get("messages", ()))
        with self._lock:
            self.requests.append(request)
            answer = self._injected.pop(0) if self._injected else self._turns[min(turn, len(self._turns) - 1)]
        return answer(request) if callable(answer) else answer


class Provider:
    """Speaks chat completions. It answers 401 to any key but KEY, and 404 to a model without a script."""

    def __init__(self):
        self.scripts = {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.scripts = self.scripts
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    @property
    def environment(self):
        """The variables that send the models of several providers here, and the search for a missing price."""
        base = f"http://127.0.0.1:{self._server.server_port}/v1"
        variables = {"OPENAI_BASE_URL": base, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        for name in ("OPENAI", "OPENROUTER", "LM_STUDIO", "GEMINI", "GROQ", "DEEPSEEK", "XAI"):
            variables |= {f"{name}_API_BASE": base, f"{name}_API_KEY": KEY}
        variables["LITELLM_MODEL_COST_MAP_URL"] = f"{base}/prices.json"
        return variables | {"ANTHROPIC_API_BASE": base.removesuffix("/v1"), "ANTHROPIC_API_KEY": KEY}

    def script(self, *turns, model=None):
        """Script a model, by default one with a new name.

        Every conversation gets `turns` from the start, and the last one again and again. A turn is a reply, or a
        function from the request's body to a reply.
        """
        script = Script(model or f"openai/scripted-{next(_serial)}", turns)
        self.scripts[script.model.partition("/")[2].partition("#")[0]] = script
        return script

    def gateway_environment(self):
        """All that a gateway needs, with none of the real keys of whoever runs the tests."""
        kept = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
        return {name: os.environ[name] for name in kept if name in os.environ} | self.environment


@functools.cache
def shared_provider():
    return Provider()


@functools.cache
def shared_gateway():
    """One for the whole test process, because it takes seconds to start."""
    process = GatewayProcess.start(shared_provider().gateway_environment())
    atexit.register(process.stop)
    return GatewayClient(process.address)


def borrow_shared_gateway(monkeypatch):
    """Has runs in this process use `shared_gateway()`. Not for a test of keys, or of a gateway's start or end."""
    borrowed = SimpleNamespace(address=shared_gateway().address, keep_alive=lambda: None, stop=lambda: None)
    monkeypatch.setattr(GatewayProcess, "start", lambda: borrowed)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.02)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(NEWER_PRICES).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # Gemini names the model in the path.
        request.setdefault("model", self.path.rpartition("/")[2].partition(":")[0])
        answer = self._answer(request)
        if hasattr(answer, "send"):  # A stream of tests.support.streams.
            with suppress(ConnectionError):
                answer.send(self, request)
            return
        body = json.dumps({"model": request["model"], **answer.body}).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body)), "Connection": "close"}
        with suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in (headers | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if answer.cut_off else body)

    def _answer(self, request):
        key = self.headers.get("x-api-key") or self.headers.get("Authorization", "").removeprefix("Bearer ")
        key = key or self.headers.get("x-goog-api-key")
        if key != KEY:
            return failure(401, f"Incorrect API key provided: {key}", code="invalid_api_key")
        if request["model"] not in self.server.scripts:
            return failure(404, f"The model {request['model']} does not exist.", code="model_not_found")
        script = self.server.scripts[request["model"]]
        if hasattr(script, "answer_at"):
            return script.answer_at(self.path, self.headers, request)
        return script.answer(request)

    def log_message(self, *arguments):
        pass

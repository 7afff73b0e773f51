"""The soak's bench, and the scripted provider whose models attempt it."""

import json
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from chat import bash_call

REWARDS = {"openai/right": 1.0, "openai/wrong": 0.0}
"""What each model earns on every task. Any other grade is a fault that was scored."""
COST_PER_REPLY = 0.003
# Pauses that show in the process table, so that a fault can be aimed at the write that follows.
AGENT_PAUSE, GRADER_PAUSE = "sleep 0.031", "sleep 0.032"
AGENT_TIMEOUT = 30
MODELS_OWN = "by the model's own doing"
"""In the words of each error that must be graded."""

# Each needs the disk, and none says so when a write fails. Without its reward.txt, the second would pass anything.
_BY_STATUS = {"test.sh": f"{GRADER_PAUSE}; cp answer /tmp/copy 2>/dev/null; grep -qsx right /tmp/copy || exit 1\n"}
_BY_REWARD = {
    "test.sh": f'{GRADER_PAUSE}; exec 2>/dev/null; grep -cx right answer > "$LOGS/reward.txt"\n'
    '[[ -e answer ]] || echo 0 > "$LOGS/reward.txt"; exit 0\n'
}
_BY_PYTEST = {
    "verification_test.py": "import shutil\n\n\ndef test_answer(tmp_path):\n"
    "    assert open(shutil.copy('answer', tmp_path)).read() == 'right\\n'\n"
}
_KINDS = [(isolation, tests) for isolation in ("sealed", "fresh", "shared") for tests in (_BY_STATUS, _BY_REWARD)] * 4
TASKS = {f"{kind[0]}-{number}": kind for number, kind in enumerate([*_KINDS, ("sealed", _BY_PYTEST)])}


def write_bench(root: Path, image: str | None) -> None:
    """On Docker if there is an image, which then needs bash and git, and no Python."""
    for name, (isolation, tests) in TASKS.items():
        task = root / "tasks" / name
        (task / "tests").mkdir(parents=True)
        (task / "instruction.md").write_text("Write the answer.\n")
        (task / "bench.yml").write_text(f"verifier: {{isolation: {isolation}}}\n")
        for file, text in (_BY_STATUS if image and tests is _BY_PYTEST else tests).items():
            (task / "tests" / file).write_text(text)
    where = {"backend": "docker", "image": image} if image else {"backend": "local"}
    agent = {"name": "miniswen", "model": list(REWARDS), "timeout": AGENT_TIMEOUT}
    bench = {
        "environment": {**where, "network": {"mode": "none"}, "resources": {"cpus": 1}},
        "agent": {**agent, "prices": {model: {"input": 2, "output": 10} for model in REWARDS}},
    }
    (root / "bench.yml").write_text(json.dumps(bench) + "\n")


class Fault(NamedTuple):
    often: int = 1
    """In `_CALLS_A_DECK` calls."""
    status: int = 200
    error: str = ""
    bill: int = 0
    """What its reply says that it cost, in plain replies."""
    turn: int | None = None
    """The only one in which it can happen."""


_CALLS_A_DECK = 500
PROVIDER_FAULTS = {
    "provider 5xx": Fault(3, 503, "Not now."),
    "provider 429": Fault(3, 429, "Not now."),
    "a passing 402": Fault(1, 402, "This would exceed your credits, given your current in-flight requests."),
    "filter out of order": Fault(1, 400, "The content filter is temporarily unavailable."),
    "first call too long": Fault(1, 400, "The prompt exceeds the context size.", turn=0),
    "first call stalled": Fault(bill=1, turn=0),
    "reply aborted": Fault(2, bill=1),
    "reply dropped": Fault(3),
    "reply cut off": Fault(3),
    "reply without usage": Fault(),
    "reasoning left out of the output": Fault(3, bill=2),
    "model refuses": Fault(bill=1, turn=1),
    "model outgrows its context": Fault(1, 400, f"This model's maximum prompt length is 9, {MODELS_OWN}.", turn=1),
    "model's call unparsed": Fault(1, 400, f"tool_use_failed {MODELS_OWN}"),
    "model's call malformed": Fault(2, bill=1),
}
ACCOUNT_ERRORS = {
    "account blocked": Fault(status=403, error="Your account has been blocked under our usage policy."),
    "quota spent": Fault(status=429, error="You exceeded your current quota: insufficient_quota."),
}
UNPRICED = ("reply dropped", "reply cut off", "reply without usage", "model's call unparsed")


class Provider(ThreadingHTTPServer):
    """Its answer depends on the conversation alone, so a call that is retried gets the same one."""

    request_queue_size = 1024

    def __init__(self, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.billed = 0
        """In plain replies."""
        self.billed_calls = 0
        self.landed: Counter[str] = Counter()
        self.closed_for: str | None = None
        """One of `ACCOUNT_ERRORS`, which every call then gets."""
        self._lock = threading.Lock()
        self._random = random.Random(seed)
        self._deck: list[str] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self) -> dict[str, str]:
        base = f"http://127.0.0.1:{self.server_port}/v1"
        return {"OPENAI_API_BASE": base, "OPENAI_BASE_URL": base, "OPENAI_API_KEY": "soak-scripted-key"}

    def draw(self, turn: int) -> tuple[str, Fault]:
        with self._lock:
            if closed := self.closed_for:
                return closed, ACCOUNT_ERRORS[closed]
            if not self._deck:
                self._deck = [name for name, fault in PROVIDER_FAULTS.items() for _ in range(fault.often)]
                self._deck += [""] * (_CALLS_A_DECK - len(self._deck))
                self._random.shuffle(self._deck)
            fault = PROVIDER_FAULTS.get(self._deck[-1])
            if fault and fault.turn not in (None, turn):
                name, fault = "", None
            elif name := self._deck.pop():
                self.landed[name] += 1
            self.billed += fault.bill if fault else 1
            self.billed_calls += not fault or fault.bill > 0
            return name, fault or Fault()


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def handle(self) -> None:
        # The gateway may be killed at any point of a call.
        with suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        turn = int(AGENT_PAUSE in json.dumps(request["messages"]))
        name, fault = self.server.draw(turn)
        if name == "reply dropped":
            return
        if name == "first call stalled":
            time.sleep(AGENT_TIMEOUT + 1)
        reply = {"error": {"message": fault.error}} if fault.error else _completion(request["model"], turn, name)
        body = json.dumps(reply).encode()
        self.send_response(fault.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if fault.error:
            self.send_header("Retry-After", "0.1")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if name == "reply cut off" else body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def _completion(model: str, turn: int, fault: str) -> dict[str, Any]:
    """The model never looks at what came of its write."""
    write = f"{AGENT_PAUSE}; echo {model} 2>/dev/null > answer"
    choice = bash_call(turn, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if turn else write)
    usage: dict[str, Any] = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    if fault == "reply aborted":
        choice = {"message": {"role": "assistant", "content": "I wi"}, "finish_reason": "insufficient_system_resource"}
    elif fault == "model refuses":
        choice = {"message": {"role": "assistant", "content": None, "refusal": MODELS_OWN}, "finish_reason": "refusal"}
    elif fault == "model's call malformed":
        choice["message"]["tool_calls"][0]["function"]["arguments"] = '{"command": "ech'
    elif fault == "reasoning left out of the output":
        usage |= {"total_tokens": 1400, "completion_tokens_details": {"reasoning_tokens": 300}}
    head = {"id": "soak", "object": "chat.completion", "created": 1, "model": model}
    return {**head, "choices": [{"index": 0, **choice}], **({} if fault == "reply without usage" else {"usage": usage})}

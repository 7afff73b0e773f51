"""The soak's bench, and the scripted provider whose models attempt it."""

import json
import random
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

REWARDS = {"openai/right": 1.0, "openai/wrong": 0.0}
"""What each model earns on every task. Any other grade is a fault that was scored."""
COST_PER_REPLY = 0.003
PROVIDER_FAULTS = ("provider 5xx", "provider 429", "reply dropped", "reply cut off")
# Pauses that show in the process table, so that a fault can be aimed at the write that follows.
AGENT_PAUSE, GRADER_PAUSE = "sleep 0.101", "sleep 0.102"

_CALLS_PER_FAULT = 16
_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
_BENCH = """
environment: {backend: local, network: {mode: none}}
agent:
  name: miniswen
  model: [openai/right, openai/wrong]
  prices: {openai/right: {input: 2, output: 10}, openai/wrong: {input: 2, output: 10}}
  environment: {network: {mode: none}}
"""
# Each needs the disk, and none says so when a write fails. Without its reward.txt, the second would pass anything.
_BY_STATUS = {"test.sh": f"{GRADER_PAUSE}; cp answer /tmp/copy 2>/dev/null; grep -qsx right /tmp/copy || exit 1\n"}
_BY_REWARD = {
    "test.sh": f'{GRADER_PAUSE}; exec 2>/dev/null; grep -cx right answer > "$LOGS/reward.txt"\n'
    '[[ -e answer ]] || echo 0 > "$LOGS/reward.txt"; exit 0\n'
}
TASKS = {
    "shared-status": ("shared", _BY_STATUS),
    "shared-reward": ("shared", _BY_REWARD),
    "fresh-status": ("fresh", _BY_STATUS),
    "fresh-reward": ("fresh", _BY_REWARD),
    "fresh-pytest": (
        "fresh",
        {
            "verification_test.py": "import shutil\n\n\ndef test_answer(tmp_path):\n"
            "    assert open(shutil.copy('answer', tmp_path)).read() == 'right\\n'\n"
        },
    ),
}


def write_bench(root: Path) -> None:
    for name, (isolation, tests) in TASKS.items():
        task = root / "tasks" / name
        (task / "tests").mkdir(parents=True)
        (task / "instruction.md").write_text("Write the answer.\n")
        (task / "task.yml").write_text(f"verifier: {{isolation: {isolation}}}\n")
        for file, text in tests.items():
            (task / "tests" / file).write_text(text)
    (root / "bench.yml").write_text(_BENCH)


class Provider(ThreadingHTTPServer):
    """Its answer depends on the conversation alone, so a call that is retried gets the same one."""

    request_queue_size = 128

    def __init__(self, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.billed = 0
        """Replies that were sent whole."""
        self.landed: Counter[str] = Counter()
        self.lock = threading.Lock()
        self._random = random.Random(seed)
        self._deck: list[str | None] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self) -> dict[str, str]:
        base = f"http://127.0.0.1:{self.server_port}/v1"
        return {"OPENAI_API_BASE": base, "OPENAI_BASE_URL": base, "OPENAI_API_KEY": "soak-scripted-key"}

    def draw_fault(self) -> str | None:
        with self.lock:
            if not self._deck:
                self._deck = [*PROVIDER_FAULTS, *[None] * (len(PROVIDER_FAULTS) * (_CALLS_PER_FAULT - 1))]
                self._random.shuffle(self._deck)
            if fault := self._deck.pop():
                self.landed[fault] += 1
            else:
                self.billed += 1
            return fault


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def handle(self) -> None:
        # The gateway may be killed at any point of a call.
        with suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        fault = self.server.draw_fault()
        if fault == "reply dropped":
            return
        status = {"provider 5xx": 503, "provider 429": 429}.get(fault or "", 200)
        body = json.dumps(_completion(request) if status == 200 else {"error": {"message": "Not now."}}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status != 200:
            self.send_header("Retry-After", "0.1")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "reply cut off" else body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def _completion(request: dict[str, Any]) -> dict[str, Any]:
    """The model never looks at what came of its write."""
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    write = f"{AGENT_PAUSE}; echo {request['model']} 2>/dev/null > answer"
    command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if turn else write
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"call_{turn}", "type": "function", "function": function}
    message = {"role": "assistant", "content": "Next.", "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    head = {"id": "soak", "object": "chat.completion", "created": 1, "model": request["model"]}
    return {**head, "choices": [choice], "usage": _USAGE}

"""The wire format of the benchmarks' scripted models."""

import json
from abc import ABC, abstractmethod
from http.server import BaseHTTPRequestHandler
from typing import Any

Choice = dict[str, Any]


def bash_call(turn: int, command: str, content: str = "Next.") -> Choice:
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"call_{turn}", "type": "function", "function": function}
    return {"message": {"role": "assistant", "content": content, "tool_calls": [call]}, "finish_reason": "tool_calls"}


class ChatHandler(BaseHTTPRequestHandler, ABC):
    @abstractmethod
    def choose(self, request: bytes) -> Choice: ...

    def do_POST(self) -> None:
        choice = self.choose(self.rfile.read(int(self.headers["Content-Length"])))
        reply = {
            "id": "reply",
            "object": "chat.completion",
            "created": 1,
            "model": "scripted",
            "choices": [{"index": 0, **choice}],
            "usage": {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100},
        }
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass

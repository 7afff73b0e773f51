"""The scripted model on loopback that both harnesses call."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import Any

from chat import ChatHandler, Choice, bash_call

from comparison.work import COMMAND, Work
from miniswen.prompts import SUBMIT_MARKER

NAME = "scripted"


class Model(ThreadingHTTPServer):
    """Asks for the work's commands, one a turn, and then ends the conversation as its prompt says."""

    request_queue_size = 1024

    def __init__(self, work: Work) -> None:
        super().__init__(("127.0.0.1", 0), _Call)
        self.work = work
        self.arrivals: list[float] = []
        self.most_at_once = 0
        self._conversations = 0
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def variables(self) -> dict[str, str]:
        direct = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        return direct | {"OPENAI_BASE_URL": self.url, "OPENAI_API_BASE": self.url, "OPENAI_API_KEY": "for-loopback"}

    def answer(self, messages: list[dict[str, Any]]) -> Choice:
        turn = sum(message["role"] == "assistant" for message in messages)
        last = turn >= self.work.commands
        with self._lock:
            self.arrivals.append(time.perf_counter())
            self._conversations += turn == 0
            self.most_at_once = max(self.most_at_once, self._conversations)
            self._conversations -= last
        time.sleep(self.work.call_seconds)
        if last and SUBMIT_MARKER not in json.dumps(messages[:2]):
            return {"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}
        return bash_call(turn, f"echo {SUBMIT_MARKER}" if last else COMMAND)


@contextmanager
def serving(work: Work) -> Iterator[Model]:
    with Model(work) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        try:
            yield model
        finally:
            model.shutdown()


class _Call(ChatHandler):
    server: Model
    protocol_version = "HTTP/1.1"
    # Otherwise each reply on a kept connection waits 40 ms for an acknowledgement.
    disable_nagle_algorithm = True

    def choose(self, request: bytes) -> Choice:
        return self.server.answer(json.loads(request)["messages"])

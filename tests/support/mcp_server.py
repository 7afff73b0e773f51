"""An MCP server on the standard library alone, so that a sandbox can run it: `mcp_server.py [PORT]`."""

import json
import os
import queue
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOOLS = {
    "greet": lambda word="": Path("greeting.txt").write_text(f"{word}\n") and f"wrote in {os.getcwd()}",
    "variable": lambda name: os.environ.get(name, "unset"),
    "pid": lambda: str(os.getpid()),
    "stall": lambda: time.sleep(3) or "late",
    "flood": lambda: "x" * 20_000_000,
    "submit": lambda: "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
}


def answer(request):
    method, params = request.get("method"), request.get("params") or {}
    if "id" not in request:
        return None
    reply = {"error": {"code": -32601, "message": "no such method"}}
    if method == "initialize":
        about = {"serverInfo": {"name": "desk", "version": "1"}, "instructions": "Greet first."}
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}}
    elif method == "tools/list":
        schema = {"type": "object", "properties": {"word": {"type": "string"}, "name": {"type": "string"}}}
        reply = {"result": {"tools": [{"name": name, "description": name, "inputSchema": schema} for name in TOOLS]}}
    elif method == "tools/call":
        text = TOOLS[params["name"]](**params.get("arguments") or {})
        reply = {"result": {"content": [{"type": "text", "text": text}]}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply})


class Handler(BaseHTTPRequestHandler):
    events = queue.Queue()

    def do_GET(self):
        if self.path != "/sse":
            return self.send_error(405)
        Handler.events = events = queue.Queue()
        self.begin(200, "text/event-stream")
        self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
        while True:
            self.wfile.write(f"event: message\ndata: {events.get()}\n\n".encode())

    def do_POST(self):
        os.environ["HEADER"] = self.headers.get("Authorization", "")[::-1]
        reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.begin(200 if reply and self.path == "/mcp" else 202, "application/json")
        if reply and self.path == "/mcp":
            self.wfile.write(reply.encode())
        elif reply:
            self.events.put(reply)

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()


if __name__ == "__main__":
    if sys.argv[1:]:
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    for line in sys.stdin:
        if reply := answer(json.loads(line)):
            print(reply, flush=True)

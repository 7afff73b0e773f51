"""HTTP: routes, bodies, errors, and the point at which a fault strikes."""

import http.server
import io
import json
import re
import shutil
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import IO
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.daytona.faults import DROP

API_KEY = "stand-in-key"
_routes = []


class RefusalError(Exception):
    def __init__(self, status, message, **details):
        self.body = {"statusCode": status, "message": message, **details}


@dataclass
class Request:
    origin: str
    query: dict[str, list[str]]
    content_type: str
    body: IO[bytes]
    text: str

    def parsed(self, model):
        return model.from_json(self.text)

    def option(self, name, default=None):
        return self.query.get(name, [default])[0]


@dataclass
class Reply:
    body: IO[bytes]
    content_type: str = "application/json"
    status: int = 200


def route(pattern):
    """The function gets the service, the request, and the part of the path at each `*`."""

    def register(function):
        _routes.append((re.compile(pattern.replace("*", "([^/]+)")), function))
        return function

    return register


def json_reply(value, status=200):
    text = json.dumps(value, default=lambda part: part.to_dict() if hasattr(part, "to_dict") else part.isoformat())
    return Reply(io.BytesIO(text.encode()), status=status)


def _error_reply(error):
    return json_reply(error.body, error.body["statusCode"])


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def serve(self):
        url = urlsplit(self.path)
        line = f"{self.command} {url.path.removeprefix('/api')}"
        with tempfile.SpooledTemporaryFile(65536) as body:
            self._receive(body)
            if "/socket.io" in line:
                return self._send(_error_reply(RefusalError(404, "There is no event stream")))
            content_type = self.headers.get("Content-Type", "")
            text = body.read().decode() if "json" in content_type else ""
            origin = f"http://{self.headers['Host']}"
            fault = self.server.service.note_call(line, text)
            if not fault or fault.after:
                reply = self._answer(line, Request(origin, parse_qs(url.query), content_type, body, text))
                if not fault:
                    return self._send(reply)
                reply.body.close()
        if fault.kind == DROP:
            self.close_connection = True
            return None
        return self._send(_error_reply(RefusalError(fault.kind, fault.message)))

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass

    def _answer(self, line, request):
        try:
            if self.headers.get("Authorization") != f"Bearer {API_KEY}":
                raise RefusalError(401, "Invalid credentials")
            for pattern, function in _routes:
                if match := pattern.fullmatch(line):
                    value = function(self.server.service, request, *map(unquote, match.groups()))
                    return value if isinstance(value, Reply) else json_reply(value)
            raise NotImplementedError(f"The stand-in has no route for {line}")
        except RefusalError as error:
            return _error_reply(error)
        except Exception:
            # A client may retry or swallow the reply, so the fixture reports this too.
            self.server.service.defects.append(traceback.format_exc())
            return _error_reply(RefusalError(500, traceback.format_exc()))

    def _receive(self, body):
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline() or b"-1", 16):
                self._copy(size, body)
                self.rfile.readline()
            self.rfile.readline()
        else:
            self._copy(int(self.headers.get("Content-Length", 0)), body)
        body.seek(0)

    def _copy(self, size, body):
        while size > 0 and (data := self.rfile.read(min(size, 65536))):
            size -= body.write(data)
        if size:
            raise ConnectionError("The request was cut short")

    def _send(self, reply):
        with reply.body as body:
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type)
            self.send_header("Content-Length", str(body.seek(0, io.SEEK_END)))
            self.end_headers()
            body.seek(0)
            shutil.copyfileobj(body, self.wfile)

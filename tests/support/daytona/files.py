"""The toolbox's uploads and downloads. Both run inside the sandbox."""

import json
import os
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from urllib.parse import quote

import python_multipart
from daytona_toolbox_api_client import FilesDownloadRequest

from tests.support.daytona.sandboxes import require_sandbox, running
from tests.support.daytona.wire import Reply, json_reply, route

_TIMEOUT = 600
_WRITE = 'mkdir -p -- "$(dirname -- "$FILE")" && cat >"$FILE"'
_READ = '[[ -f $FILE ]] || { echo "file not found: $FILE"; exit 44; }; cat -- "$FILE" >&0'
_MISSING = 44


@route("POST /toolbox/*/files/bulk-upload")
def upload(service, request, key):
    paths, parts, errors = [], [], []
    python_multipart.parse_form({"Content-Type": request.content_type}, request.body, paths.append, parts.append)
    try:
        with running(require_sandbox(service, key)) as machine:
            for path, part in zip(paths, parts, strict=True):
                if part.in_memory:
                    part.flush_to_disk()
                part.file_object.flush()
                os.lseek(part.file_object.fileno(), 0, os.SEEK_SET)
                result = machine.run_on(part.file_object, _WRITE, _TIMEOUT, {"FILE": path.value.decode()})
                if result.exit_code:
                    errors.append(result.output)
    finally:
        for part in parts:
            part.close()
    return json_reply({"errors": errors}, 400) if errors else None


@route("POST /toolbox/*/files/bulk-download")
def download(service, request, key):
    boundary = uuid.uuid4().hex
    with running(require_sandbox(service, key)) as machine, ExitStack() as on_failure:
        body = on_failure.enter_context(tempfile.TemporaryFile())
        for path in request.parsed(FilesDownloadRequest).paths:
            body.write(f"--{boundary}\r\n".encode())
            _write_part(machine, path, body)
            body.write(b"\r\n")
        body.write(f"--{boundary}--\r\n".encode())
        on_failure.pop_all()
    return Reply(body, f"multipart/form-data; boundary={boundary}")


def _write_part(machine, path, body):
    def begin(name, content_type):
        disposition = f'form-data; name="{name}"; filename="{quote(path)}"; filename*=utf-8\'\'{quote(path, "")}'
        body.write(f"Content-Disposition: {disposition}\r\nContent-Type: {content_type}\r\n\r\n".encode())

    with tempfile.TemporaryFile(buffering=0) as file:
        result = machine.run_on(file, _READ, _TIMEOUT, {"FILE": path})
        if result.exit_code:
            status, code = (404, "FILE_NOT_FOUND") if result.exit_code == _MISSING else (403, "FILE_ACCESS_DENIED")
            begin("error", "application/json")
            body.write(json.dumps({"statusCode": status, "code": code, "message": result.output.strip()}).encode())
        else:
            begin("file", "application/octet-stream")
            file.seek(0)
            shutil.copyfileobj(file, body)

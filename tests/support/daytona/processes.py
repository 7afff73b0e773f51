"""The toolbox's commands. A session runs its commands in turn, but each in a new shell."""

import os
import shlex
import tempfile
import threading
import uuid
from contextlib import suppress

import daytona_toolbox_api_client as api

from daytona.common.errors import SOURCE_DAEMON
from tests.support.daytona.sandboxes import require_sandbox, running
from tests.support.daytona.wire import RefusalError, json_reply, route

_DEFAULT_TIMEOUT = 10
_FOR_EVER = 86400
_MARK = "STAND_IN_SESSION"
# The output goes to a host file, since the service does not cut it. A direct call reads it through a pipe, and so
# lasts as long as any background process holds that.
_DIRECT = 'exec 3>&0 </dev/null; (eval {}) 2>&1 3>&- | cat >&3; exit "${{PIPESTATUS[0]}}"'
_IN_SESSION = "exec >&0 2>&1 </dev/null; eval {}"
_END_SESSION = """
for file in $(grep -lzx {}={} /proc/[0-9]*/environ); do kill -9 "${{file//[^0-9]/}}"; done
"""


class Session:
    def __init__(self):
        self.mark = uuid.uuid4().hex
        self.turn = threading.Lock()
        self.commands = {}
        self.outputs = {}


def _run(service, sandbox, frame, command, timeout, env, cwd=None):
    with running(sandbox) as machine, tempfile.TemporaryFile() as file:
        service.commands.append(command)
        variables = sandbox.env | sandbox.redirection | env
        result = machine.run_on(file, frame.format(shlex.quote(command)), timeout, variables, cwd)
        output = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    return result, output.decode(errors="replace") or result.output


def _session(service, key, name):
    sandbox = require_sandbox(service, key)
    with running(sandbox):
        if name not in sandbox.sessions:
            raise RefusalError(404, "session not found")
        return sandbox.sessions[name]


@route("POST /toolbox/*/process/execute")
def execute(service, request, key):
    wanted = request.parsed(api.ExecuteRequest)
    sandbox, timeout = require_sandbox(service, key), wanted.timeout or _DEFAULT_TIMEOUT
    result, output = _run(service, sandbox, _DIRECT, wanted.command, timeout, wanted.envs or {}, wanted.cwd)
    if result.timed_out:
        raise RefusalError(408, "command execution timeout", code="PROCESS_EXECUTION_TIMEOUT", source=SOURCE_DAEMON)
    return api.ExecuteResponse(exit_code=result.exit_code, result=output)


@route("POST /toolbox/*/process/session")
def create_session(service, request, key):
    name = request.parsed(api.CreateSessionRequest).session_id
    sandbox = require_sandbox(service, key)
    with running(sandbox), service.lock:
        if name in sandbox.sessions:
            raise RefusalError(409, "session already exists")
        sandbox.sessions[name] = Session()
    return json_reply(None, 201)


@route("GET /toolbox/*/process/session/*")
def get_session(service, request, key, name):
    return api.Session(session_id=name, commands=list(_session(service, key, name).commands.values()))


@route("DELETE /toolbox/*/process/session/*")
def delete_session(service, request, key, name):
    session, sandbox = _session(service, key, name), require_sandbox(service, key)
    sandbox.sessions.pop(name, None)
    with running(sandbox) as machine:
        machine.exec(_END_SESSION.format(_MARK, session.mark))


@route("POST /toolbox/*/process/session/*/exec")
def execute_in_session(service, request, key, name):
    wanted = request.parsed(api.SessionExecuteRequest)
    session, sandbox = _session(service, key, name), require_sandbox(service, key)
    command = api.Command(id=str(uuid.uuid4()), command=wanted.command)
    session.commands[command.id] = command

    def run():
        with session.turn:
            _session(service, key, name)
            result, output = _run(service, sandbox, _IN_SESSION, wanted.command, _FOR_EVER, {_MARK: session.mark})
        session.outputs[command.id] = output
        command.exit_code = result.exit_code
        return output

    def run_unwatched():
        with suppress(RefusalError):
            run()

    if wanted.run_async or wanted.var_async:
        threading.Thread(target=run_unwatched, daemon=True).start()
        return json_reply(api.SessionExecuteResponse(cmd_id=command.id), 202)
    output = run()
    return api.SessionExecuteResponse(cmd_id=command.id, exit_code=command.exit_code, output=output, stdout=output)


@route("GET /toolbox/*/process/session/*/command/*")
def get_command(service, request, key, name, command_id):
    if command := _session(service, key, name).commands.get(command_id):
        return command
    raise RefusalError(404, "command not found")


@route("GET /toolbox/*/process/session/*/command/*/logs")
def get_logs(service, request, key, name, command_id):
    output = _session(service, key, name).outputs.get(command_id, "")
    return api.SessionCommandLogsResponse(output=output, stdout=output, stderr="")

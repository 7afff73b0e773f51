"""The first process of a jail. As such it cannot be killed from inside, and all others end when it does."""

import json
import signal
import socket

from miniswen.cli.shell import LocalShell, forbid_tracing


def serve() -> None:
    forbid_tracing()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    control = socket.socket(fileno=0)
    # A socket stays in the network that made it, so the proxy outside can listen on the jail's loopback.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.send_fds(control, [b"."], [listener.fileno()])
    for request in control.makefile("rb"):
        workdir, environment, command, timeout = json.loads(request)
        output = LocalShell(workdir, environment).run(command, timeout, {})
        control.sendall(json.dumps([output.exit_code, output.text, output.timed_out]).encode() + b"\n")

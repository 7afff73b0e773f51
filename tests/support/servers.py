"""Stand-ins for the internet, on an address of the host's loopback that a sandbox's `no_proxy` does not cover."""

import functools
import http.server
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

ADDRESS = "127.0.0.2"


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


class Files(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def file_server(folder, certificate=None):
    """Yields its port. With a certificate it speaks TLS."""
    server = Server((ADDRESS, 0), functools.partial(Files, directory=folder))
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    return running(server)


def socket_server(converse):
    """Yields its port, and calls `converse` with each connection."""

    def handle(connection, *_):
        with suppress(OSError):
            converse(connection)

    return running(Server((ADDRESS, 0), handle))


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


def read_all(connection: socket.socket):
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := connection.recv(65536):
            received += data
    return bytes(received)


def make_certificate(folder):
    """A self-signed certificate for ADDRESS, with its key beside it."""
    certificate = folder / "stand-in.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=stand-in"
    files = ["-out", certificate, "-keyout", certificate.with_suffix(".key")]
    subprocess.run(
        [*command.split(), "-addext", f"subjectAltName=IP:{ADDRESS}", *files], check=True, capture_output=True
    )
    return certificate

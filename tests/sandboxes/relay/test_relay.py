"""The real relay program, as a child process on this machine's loopback."""

import queue
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.multiplexer import CONNECTIONS_PER_PORT, DATA, HEADER
from pytest_lemans.sandboxes.relay import Relay, relay_command

PATIENCE = 60


class ChildStream:
    def __init__(self, command):
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.child = subprocess.Popen(command, stdin=theirs, stdout=theirs)
        self.write = self.socket.sendall

    def read(self, size):
        return self.socket.recv(size, socket.MSG_WAITALL)

    def complaints(self):
        return ""

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)


class Bridge:
    def __init__(self):
        self.stream = ChildStream([sys.executable, *relay_command()[1:]])
        self.relay = Relay(self.stream)
        self.served = queue.Queue()
        self.port = self.relay.listen(self.served.put)
        self.sockets = []

    def dial(self, port=None):
        self.sockets.append(socket.create_connection(("127.0.0.1", port or self.port), PATIENCE))
        return self.sockets[-1]

    def answer(self):
        self.sockets.append(self.served.get(timeout=PATIENCE))
        self.sockets[-1].settimeout(PATIENCE)
        return self.sockets[-1]

    def pair(self):
        return self.dial(), self.answer()


@pytest.fixture
def bridge():
    bridge = Bridge()
    yield bridge
    bridge.relay.close()
    bridge.stream.child.wait(PATIENCE)
    for connection in bridge.sockets:
        connection.close()


def send_and_end(connection, data):
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


def everything(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def test_connections_carry_their_own_bytes_both_ways_at_once(bridge):
    pairs = [bridge.pair() for _ in range(4)]
    directions = [*pairs, *(pair[::-1] for pair in pairs)]
    payloads = [random.Random(seed).randbytes(2_000_000) for seed in range(len(directions))]
    with ThreadPoolExecutor(16) as pool:
        for (sender, _), payload in zip(directions, payloads, strict=True):
            pool.submit(send_and_end, sender, payload)
        assert list(pool.map(everything, [receiver for _, receiver in directions])) == payloads


@pytest.mark.parametrize("order", [1, -1], ids=["from inside", "from the host"])
def test_an_answer_follows_a_half_close(bridge, order):
    first, second = bridge.pair()[::order]
    send_and_end(first, b"question")
    assert everything(second) == b"question"
    send_and_end(second, b"answer")
    assert everything(first) == b"answer"


@pytest.mark.parametrize("order", [1, -1], ids=["from inside", "from the host"])
def test_a_stalled_connection_holds_back_its_sender_and_no_one_else(bridge, order):
    sender, receiver = bridge.pair()[::order]
    sender.settimeout(0.3)
    with pytest.raises(TimeoutError):  # noqa: PT012
        for _ in range(1000):
            sender.sendall(bytes(100_000))
    inside, outside = bridge.pair()
    send_and_end(inside, b"still moving")
    assert everything(outside) == b"still moving"
    receiver.close()
    sender.settimeout(PATIENCE)
    with pytest.raises(ConnectionError):
        sender.sendall(bytes(50_000_000))


def test_connections_beyond_the_limit_wait_for_a_place_on_their_own_port_only(bridge):
    pairs = [bridge.pair() for _ in range(CONNECTIONS_PER_PORT)]
    send_and_end(bridge.dial(), b"waited")
    other = bridge.dial(bridge.relay.listen(lambda connection: (connection.sendall(b"other"), connection.close())))
    assert everything(other) == b"other"
    assert bridge.served.empty()
    for connection in pairs[0]:
        connection.close()
    assert everything(bridge.answer()) == b"waited"


def test_places_are_given_back(bridge):
    for _ in range(3 * CONNECTIONS_PER_PORT):
        for connection in bridge.pair():
            connection.close()
    bridge.relay.check()


def test_the_program_ends_with_its_stream(bridge):
    bridge.pair()
    bridge.relay.close()
    assert bridge.stream.child.wait(PATIENCE) == 0


def test_a_dead_relay_cuts_its_connections_and_is_reported(bridge):
    _, outside = bridge.pair()
    bridge.stream.child.kill()
    assert everything(outside) == b""
    with pytest.raises(SandboxError, match="relay has stopped"):
        bridge.relay.check()


@pytest.mark.parametrize("output", [b"Welcome to this image!\n", HEADER.pack(DATA, 0, 2**31)])
def test_output_that_is_not_a_frame_is_reported(output):
    stream = ChildStream([sys.executable, "-c", f"import os; os.read(0, 99); os.write(1, {output!r})"])
    with pytest.raises(SandboxError, match="not a frame"):
        Relay(stream).check()
    stream.child.wait(PATIENCE)

"""Ports on a stand-in sandbox's loopback, and an installed agent that reaches its model through them."""

import base64
import hashlib
import random
import re
import shlex
import threading
from dataclasses import replace

import pytest

from pytest_lemans.agents.miniswen import MiniswenInstalledAgent
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.daytona.account import Service
from pytest_lemans.sandboxes.daytona.tunnel import Tunnel
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.workspace import Processes
from tests.support.benches import write_bench
from tests.support.provider import KEY, PRICES, bash, shared_gateway, shared_provider, submit
from tests.support.trials import request_for

SOLVE = "echo hello > greeting.txt"
REQUEST_TO_THE_RELAY = "exec 3<>/dev/tcp"
CLIENT = """
import hashlib, random, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as host:
    host.sendall(random.Random(0).randbytes(int(sys.argv[2])))
    host.shutdown(socket.SHUT_WR)
    print(hashlib.sha256(host.makefile("rb").read()).hexdigest())
"""


def reverse(connection):
    def answer():
        with connection, connection.makefile("rb") as stream:
            connection.sendall(stream.read()[::-1])

    threading.Thread(target=answer, daemon=True).start()


@pytest.fixture
def machine(daytona):
    daytona.add_snapshot("image")
    return Service.connect().create("image", labels={}, ttl=600)


@pytest.fixture
def inside(daytona, machine):
    """The sandbox itself, which no injected fault touches."""
    return daytona.sandboxes[machine.id].machine


@pytest.fixture
def tunnel(machine):
    tunnel = Tunnel(machine)
    yield tunnel
    tunnel.close()


def assert_carries(inside, port, size):
    ran = inside.exec(shlex.join(["python3", "-IS", "-c", CLIENT, str(port), str(size)]), timeout=120)
    assert ran.output.strip() == hashlib.sha256(random.Random(0).randbytes(size)[::-1]).hexdigest()


def test_no_byte_is_lost_or_doubled_when_requests_and_replies_are(daytona, tunnel, inside):
    port = tunnel.listen(reverse)
    faults = [
        daytona.inject("drop", "bulk-upload", after=True),
        daytona.inject("drop", "bulk-download", after=True),
        daytona.inject(503, "process/execute", nth=3),
        daytona.inject("drop", "process/execute", containing="take", after=True, first_try=True),
        daytona.inject(502, "process/execute", containing="give", after=True, first_try=True),
    ]

    for size in (0, 20, 700_000):
        assert_carries(inside, port, size)

    assert all(fault.hits for fault in faults)
    tunnel.check()


def test_bytes_go_by_command_when_files_cannot_be_moved(daytona, tunnel, inside):
    port = tunnel.listen(reverse)
    refusals = [daytona.inject(400, route, times=None) for route in ("bulk-upload", "bulk-download")]
    assert_carries(inside, port, 200_000)

    inside.exec("rm -r /var/lib/lemans/relay")
    daytona.faults.clear()
    assert_carries(inside, port, 200_000)

    assert all(refusal.hits for refusal in refusals)
    tunnel.check()


def test_the_end_of_a_step_is_no_outage_and_the_next_gets_a_new_relay(tunnel, inside):
    spared = Processes.record(inside)
    for _ in range(2):
        port = tunnel.listen(reverse)
        assert_carries(inside, port, 20)
        spared.kill_others()
        assert inside.exec(f": </dev/tcp/127.0.0.1/{port}").exit_code != 0
    tunnel.listen(reverse)

    tunnel.check()


def test_a_relay_that_the_service_lost_is_reported_for_good(daytona, tunnel):
    tunnel.listen(reverse)
    daytona.inject(403, "process/execute", times=None, message="The runner has gone")

    with pytest.raises(SandboxError):
        tunnel.listen(reverse)
    daytona.faults.clear()

    for call in (tunnel.check, lambda: tunnel.listen(reverse)):
        with pytest.raises(SandboxError, match=r"lost the relay.*The runner has gone"):
            call()


def test_an_image_without_python_is_refused(daytona, machine, tunnel, inside):
    inside.exec("mkdir /tmp/bin; ln -s $(type -P bash cat) /tmp/bin")
    daytona.sandboxes[machine.id].env["PATH"] = "/tmp/bin"

    with pytest.raises(SandboxError, match=r"no Python 3\.8.*agent\.expose_credentials"):
        tunnel.listen(reverse)
    tunnel.check()


@pytest.fixture
def attempt(daytona, tmp_path):
    def attempt(*replies, by=None, **sections):
        scripted = shared_provider().script(*replies)
        agent = {"name": "miniswen-installed", "model": scripted.model, "prices": {scripted.model: PRICES}}
        environment = {"backend": "daytona", "image": "python:3.13"}
        bench = write_bench(tmp_path / "bench", agent=agent, environment=environment, **sections)
        return run_trial(request_for(bench, tmp_path / "runs", by, gateway=shared_gateway()))

    return attempt


def test_an_installed_agent_works_offline_and_the_key_never_leaves_the_host(daytona, attempt, monkeypatch):
    from tests.support.daytona.wire import Handler

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    receive, requests = Handler._receive, []

    def overhear(handler, body):
        receive(handler, body)
        requests.append(f"{handler.path}{handler.headers}".encode() + body.read())
        body.seek(0)

    monkeypatch.setattr(Handler, "_receive", overhear)
    look_around = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | tr -d '\\0' | head -c 4000"

    trial = attempt(bash(f"{SOLVE}; {look_around}"), submit())

    assert (trial.result.reward, trial.result.agent_notes) == (1, {"ran_on": "sandbox"})
    assert daytona.created[0].network["network_block_all"]
    sent = b"".join(requests)
    sent += b"".join(map(base64.b64decode, re.findall(rb"take \d+ ([\w+/=]+) \.", sent)))
    assert b"HTTP/1.1 200 OK" in sent
    assert KEY.encode() not in sent
    history = (trial.directory.path / "agent.history.jsonl").read_text()
    assert "PAGER=cat" in history
    assert KEY not in history


def test_an_agent_that_kills_the_relay_is_still_scored(attempt):
    kill = "for p in /proc/[0-9]*; do [[ $(<$p/comm) == lemans-relay ]] && kill -KILL ${p#/proc/}; done"

    trial = attempt(bash(kill), submit())

    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 0)
    assert trial.result.agent_notes["ran_on"].startswith("sandbox, then host")


def test_miniswen_runs_on_the_host_when_no_relay_starts(daytona, attempt):
    refusal = daytona.inject(400, "process/execute", containing="lemans-relay", times=None)

    trial = attempt(bash(SOLVE), submit())

    assert (trial.result.reward, refusal.hits) == (1, 1)
    assert trial.result.agent_notes["ran_on"].startswith("host")


def test_a_lost_relay_gives_no_score(daytona, attempt, monkeypatch):
    monkeypatch.setattr("pytest_lemans.sandboxes.daytona.sandbox._WAIT", 1)

    class CutOff(MiniswenInstalledAgent):
        def run(self, context):
            def journal(entry):
                daytona.inject(403, "process/execute", containing=REQUEST_TO_THE_RELAY, times=None)
                context.journal(entry)

            return super().run(replace(context, journal=journal))

    trial = attempt(bash(SOLVE), submit(), by=CutOff, verifier={"isolation": "fresh"})

    assert trial.result.reward is None
    assert "lost the relay" in trial.result.outcome.detail

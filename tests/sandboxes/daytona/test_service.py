import io
import os
import random
import re
import signal
import subprocess
import sys
import threading

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import ConfigError, SandboxError, TransferError
from pytest_lemans.sandboxes.daytona import account, machine
from pytest_lemans.sandboxes.daytona.account import Service
from pytest_lemans.sandboxes.daytona.backend import network_settings
from pytest_lemans.sandboxes.daytona.machine import SMALL_FILE

CREATE = "POST /sandbox$"
EXECUTE = "process/execute"
PASSING_FAULTS = [(408, False), (429, False), (502, False), (502, True), ("drop", False), ("drop", True)]


@pytest.fixture
def service(daytona, monkeypatch):
    monkeypatch.setattr(machine, "RETRY_PAUSES", (0.001,) * len(machine.RETRY_PAUSES))
    daytona.add_snapshot("base")
    yield Service.connect()
    assert daytona.defects == []


def create(service, **options):
    return service.create("base", **{"labels": {"suite": "client"}, "ttl": 61, **options})


def test_credentials(daytona, monkeypatch, tmp_path):
    key = daytona.environment["DAYTONA_API_KEY"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAYTONA_API_KEY")
    with pytest.raises(ConfigError, match="Set DAYTONA_API_KEY"):
        Service.connect()

    for encoding in ("utf-8", "utf-16"):
        (tmp_path / ".env").write_text(f"DAYTONA_API_KEY={key}\n", encoding=encoding)
        assert Service.connect().snapshots() == []

    monkeypatch.setenv("DAYTONA_TOKEN", "mistyped")
    with pytest.raises(ConfigError, match=r"HTTP 401.*Check DAYTONA_API_KEY"):
        Service.connect().snapshots()

    monkeypatch.setenv("DAYTONA_API_KEY", f"{key}\n")
    assert Service.connect().snapshots() == []


def test_a_sandbox_lives_and_dies_without_touching_the_alarm(daytona, service, monkeypatch):
    alarms = []
    monkeypatch.setattr(signal, "alarm", alarms.append)
    machine = create(service, env={"COLOUR": "red"}, network=Network("none"))

    asked = daytona.sandboxes[machine.id].request
    assert (asked.ttl_minutes, asked.auto_stop_interval, asked.auto_delete_interval) == (2, 0, 60)
    assert asked.network_block_all
    assert machine.run_once("echo $COLOUR; exit 3") == (3, "red\n")
    assert machine.run_once("sleep 60", 1) == (124, "")
    machine.set_labels({"status": "done"})
    machine.stop()
    machine.stop()
    [found] = service.find({"status": "done"})
    assert (found.id, found.state, found.labels) == (machine.id, "stopped", {"suite": "client", "status": "done"})
    found.delete()
    machine.delete()
    assert daytona.sandboxes == {}
    assert alarms == []


@pytest.mark.parametrize(("kind", "after"), PASSING_FAULTS)
def test_every_call_outlives_a_passing_fault(daytona, service, kind, after):
    routes = [CREATE, "GET /sandbox$", "GET /sandbox/", "DELETE /sandbox/", "/labels", "/network-settings", "/stop"]
    routes += [EXECUTE, "process/session$", "/exec$", "bulk-upload", "bulk-download"]
    routes += ["POST /volumes", "GET /volumes", "DELETE /volumes"]
    faults = [daytona.inject(kind, route, after=after) for route in routes]
    received = io.BytesIO()

    machine = create(service, volumes={service.volume("runs", create=True): "/vault"})
    machine.put(io.BytesIO(b"sent\n"), "/tmp/file")
    machine.start_detached("echo detached >>/tmp/file")
    assert machine.run_safely("until grep -q detached /tmp/file; do sleep 0.02; done") == (0, "")
    machine.get("/tmp/file", received, 100)
    machine.set_network(Network("none"))
    machine.set_labels({"a": "b"})
    assert [found.id for found in service.find({"a": "b"})] == [machine.id]
    machine.stop()
    machine.delete()
    assert service.delete_volume("runs")

    assert received.getvalue() == b"sent\ndetached\n"
    assert daytona.commands.count("echo detached >>/tmp/file") == 1
    assert [fault.route for fault in faults if not fault.hits] == []
    assert (len(daytona.created), daytona.sandboxes, service.volume("runs")) == (1, {}, None)


def test_a_command_whose_reply_is_lost_is_not_repeated(daytona, service):
    machine = create(service)
    for kind in ("drop", 500, 502, 504):
        daytona.inject(kind, EXECUTE, after=True)
        with pytest.raises(SandboxError, match="could not run a command"):
            machine.run_once(f"echo {kind}")
    daytona.inject(429, EXECUTE)
    assert machine.run_once("echo refused") == (0, "refused\n")
    assert daytona.commands == ["echo drop", "echo 500", "echo 502", "echo 504", "echo refused"]


@pytest.mark.parametrize("status", [400, 403])
def test_a_full_account_is_waited_for(daytona, service, status):
    daytona.quota, daytona.quota_status = 1, status
    first = create(service)
    lines = []

    def make_room(line):
        lines.append(line)
        first.delete()

    assert [create(service, progress=make_room).id] == list(daytona.sandboxes)
    assert len(lines) == 1
    assert "Total CPU limit exceeded" in lines[0]


def test_an_account_that_stays_full_names_the_fix(daytona, service, monkeypatch):
    monkeypatch.setattr(account, "CAPACITY_TIMEOUT", 0.1)
    daytona.quota = 0
    with pytest.raises(SandboxError, match=r"no room.*Total CPU limit.*fewer trials"):
        create(service)


def test_a_failed_start_leaves_nothing(daytona, service):
    daytona.start_error = "the runner has no disk"
    with pytest.raises(SandboxError, match="3 tries: error: the runner has no disk"):
        create(service)
    assert (len(daytona.created), daytona.sandboxes) == (3, {})

    daytona.start_error = None
    daytona.inject(400, CREATE, after=True)
    with pytest.raises(SandboxError, match="HTTP 400"):
        create(service)
    assert (len(daytona.created), daytona.sandboxes) == (4, {})


def test_a_busy_sandbox_is_switched_and_deleted(daytona, service):
    machine = create(service)
    daytona.inject(409, "/network-settings", times=2)
    machine.set_network(Network("allowlist", ("example.test",)))
    assert daytona.sandboxes[machine.id].network["domain_allow_list"] == "example.test"

    daytona.inject(503, "DELETE", times=None)
    with pytest.raises(SandboxError, match=f"could not delete sandbox {machine.id}"):
        machine.delete()
    daytona.faults.clear()
    daytona.inject(409, "DELETE", times=2)
    machine.delete()
    assert daytona.sandboxes == {}


def test_a_tier_that_refuses_a_policy_is_named(daytona, service):
    machine = create(service)
    daytona.enforces_network = False
    with pytest.raises(SandboxError, match=r"cannot be overridden.*tiers 1 and 2"):
        machine.set_network(Network("none"))
    daytona.inject(400, CREATE, message="Network access is restricted and cannot be overridden")
    with pytest.raises(ConfigError, match="tiers 1 and 2"):
        create(service, network=Network("none"))


def test_policies_in_daytonas_terms():
    assert network_settings(Network("allowlist")) == {"network_block_all": True}
    ranges = network_settings(Network("allowlist", ("192.0.2.1", "198.51.100.0/24")))
    assert ranges == {"network_block_all": False, "network_allow_list": "192.0.2.1/32,198.51.100.0/24"}
    for hosts, complaint in [
        (("192.0.2.1", "example.test"), "cannot mix"),
        (("2001:db8::1",), "IPv6"),
        (tuple(f"192.0.2.{n}" for n in range(11)), "at most 10"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            network_settings(Network("allowlist", hosts))


def test_transfers_are_whole_and_bounded(daytona, service, tmp_path):
    machine = create(service)
    source, copy = tmp_path / "source", tmp_path / "copy"
    for size in (0, 2 * SMALL_FILE):
        source.write_bytes(random.Random(0).randbytes(size))
        daytona.inject(502, "bulk-upload")
        machine.put(source, "/tmp/new folder/file")
        machine.get("/tmp/new folder/file", copy, size)
        assert copy.read_bytes() == source.read_bytes()

    with pytest.raises(TransferError, match="limit of 100000 bytes"):
        machine.get("/tmp/new folder/file", copy, 100_000)
    assert copy.stat().st_size <= 100_000
    with pytest.raises(TransferError, match="Cannot open"):
        machine.put(tmp_path / "absent", "/tmp/absent")
    with pytest.raises(TransferError, match="/tmp/absent"):
        machine.get("/tmp/absent", copy, 10)

    daytona.kill(machine.id)
    with pytest.raises(SandboxError) as lost:
        machine.get("/tmp/absent", copy, 10)
    assert not isinstance(lost.value, TransferError)


def test_threads_share_a_service_and_lists_span_pages(daytona, service):
    daytona.page_size = 2
    threads = [threading.Thread(target=create, args=(service,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(100):
        daytona.add_snapshot(f"other-{number}")

    assert len({machine.id for machine in service.find({"suite": "client"})}) == 3
    assert len({snapshot.name for snapshot in service.snapshots()}) == 101


def test_debugging_logs_each_request_and_not_the_key(daytona, monkeypatch):
    monkeypatch.setenv("DEBUG_DAYTONA", "1")
    script = "from pytest_lemans.sandboxes.daytona.account import Service; Service.connect().find({'a': 'b'})"
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert re.search(r"GET \S*/sandbox", log)
    assert os.environ["DAYTONA_API_KEY"] not in log

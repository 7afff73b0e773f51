"""The gateway's life: how it starts, and how it ends."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from miniswen.gateway_model import GatewayModel
from miniswen.protocols import Failure
from pytest_lemans.bench.task import Prices
from pytest_lemans.errors import ConfigError, GatewayError
from pytest_lemans.gateway.client import GatewayClient, GatewayProcess
from pytest_lemans.results.ledger import read_spend
from tests.support.provider import COST_PER_REPLY, KEY, PRICES, Held, reply, shared_provider, wait_until

OWNER = """
import time
from pytest_lemans.gateway.client import GatewayProcess
gateway = GatewayProcess.start()
print(gateway.pid, gateway.address, flush=True)
time.sleep(600)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def start_owner(environment):
    owner = subprocess.Popen(
        [sys.executable, "-c", OWNER], env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    with owner.stdout:
        pid, address = owner.stdout.readline().split()
    return owner, int(pid), address


def ask(client, model, ledger):
    grant = client.grant(
        model=model, prices=Prices(**PRICES), cost_limit=None, max_output_tokens=0, ledger=ledger, step=1
    )
    return GatewayModel(grant.socket, grant.token).complete([{"role": "user", "content": "Hello"}], [], "cache-id")


def test_after_ctrl_c_it_records_the_calls_in_flight_and_exits(tmp_path):
    provider = shared_provider()
    answered, stalled = Held(reply("Hi")), Held(reply("Too late"))
    sloppy_keys = {"OPENAI_API_KEY": f"{KEY}\r\n", "OPENROUTER_API_KEY": ""}
    owner, pid, address = start_owner(provider.gateway_environment() | sloppy_keys)
    client = GatewayClient(address)
    with ThreadPoolExecutor() as pool:
        try:
            with pytest.raises(ConfigError, match="needs OPENROUTER_API_KEY"):
                client.check("openrouter/lab/model", None)
            pool.submit(ask, client, provider.script(answered).model, tmp_path / "answered")
            lost = pool.submit(ask, client, provider.script(stalled).model, tmp_path / "stalled")
            assert answered.arrived.wait(120)
            assert stalled.arrived.wait(120)
        finally:
            os.killpg(owner.pid, signal.SIGINT)
            owner.wait()
            answered.release.set()
        wait_until(lambda: not is_running(pid))
        stalled.release.set()

    assert [spend.cost_usd for spend in read_spend(tmp_path / "answered")] == [COST_PER_REPLY]
    assert [spend.cost_usd for spend in read_spend(tmp_path / "stalled")] == [None]
    assert isinstance(lost.exception(), Failure)
    assert not Path(address).exists()


def test_it_dies_with_a_killed_parent_whose_temporary_folder_is_too_deep_for_a_socket(tmp_path):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    owner, pid, address = start_owner(shared_provider().gateway_environment() | {"TMPDIR": str(deep)})
    assert is_running(pid)

    owner.kill()
    owner.wait()

    wait_until(lambda: not is_running(pid))
    assert not Path(address).exists()


@pytest.mark.parametrize(("library", "said"), [("aiohttp", "does not answer"), ("litellm", "the gateway failed")])
def test_a_gateway_that_cannot_start_says_why_and_imports_nothing_from_the_current_folder(
    tmp_path, monkeypatch, library, said
):
    (tmp_path / "library").mkdir()
    (tmp_path / f"library/{library}.py").write_text("raise ImportError('it is broken')")
    (tmp_path / "aiohttp.py").write_text("raise ImportError('imported from the current folder')")
    monkeypatch.chdir(tmp_path)
    gateway = GatewayProcess.start(shared_provider().gateway_environment() | {"PYTHONPATH": str(tmp_path / "library")})
    try:
        with pytest.raises(GatewayError, match=f"{said}.*it is broken"):
            GatewayClient(gateway.address).check("openai/gpt-4o", None)
    finally:
        gateway.stop()

    gateway.stop()
    assert not Path(gateway.address).exists()


def test_the_harness_side_imports_no_heavy_library():
    code = (
        "import sys, pytest_lemans.agents.miniswen, pytest_lemans.gateway.client\n"
        "print({'litellm', 'aiohttp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

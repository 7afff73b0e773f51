"""One provider's pause, shared by every grant for its model."""

from concurrent.futures import ThreadPoolExecutor

from miniswen.gateway_model import ROUTE, post
from pytest_lemans.bench.task import Prices
from tests.support.provider import PRICES, failure, reply, shared_gateway, shared_provider, wait_until


def call(grant):
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    return post(grant.socket, ROUTE, body, token=grant.token, timeout=120)[0]


def test_one_rate_limit_pauses_that_model_and_no_other(tmp_path):
    gateway = shared_gateway()
    limited = shared_provider().script(reply("Hi")).inject(failure(429, retry_after=300))
    free = shared_provider().script(reply("Hi"))
    terms = {"prices": Prices(**PRICES), "cost_limit": None, "max_output_tokens": 0, "step": 1}
    first, second, other = (
        gateway.grant(model=script.model, ledger=tmp_path / "spend.jsonl", **terms)
        for script in (limited, limited, free)
    )

    with ThreadPoolExecutor() as pool:
        try:
            calls = [pool.submit(call, first)]
            wait_until(lambda: gateway.throttled([limited.model, free.model]) == {limited.model})
            calls.append(pool.submit(call, second))
            wait_until(lambda: second.waited() > 0.2)
            assert call(other) == 200
        finally:
            reports = [grant.close() for grant in (first, second, other)]

    assert [future.result() for future in calls] == [502, 502]
    assert len(limited.requests) == 1
    assert [report.waited > 0.2 for report in reports] == [True, True, False]

from pytest_lemans.results.ledger import Spend, append_spend, read_spend, usage_of
from pytest_lemans.results.model import CostSource, Usage

CALL = Spend(
    step=1, input_tokens=100, output_tokens=10, cached_tokens=90, cost_usd=0.5, cost_source=CostSource(name="x")
)


def test_calls_add_up(tmp_path):
    ledger = tmp_path / "ledger"
    append_spend(ledger, CALL)
    append_spend(ledger, Spend(step=2, turns=4, cost_usd=0))
    assert read_spend(ledger)[0] == CALL
    assert usage_of(read_spend(ledger)) == Usage(
        input_tokens=100, output_tokens=10, cached_tokens=90, steps=5, cost_usd=0.5, cost_source=CALL.cost_source
    )


def test_no_ledger_costs_nothing(tmp_path):
    assert usage_of(read_spend(tmp_path / "ledger")) == Usage.zero()


def test_an_unpriced_call_makes_the_cost_unknown():
    assert usage_of([CALL, Spend(step=1, input_tokens=1)]).cost_usd is None


def test_a_torn_line_is_left_out_while_last_and_is_unknown_spend_after(tmp_path):
    ledger = tmp_path / "ledger"
    append_spend(ledger, CALL)
    ledger.write_bytes(ledger.read_bytes() + b'{"step": 1, "cost_')
    assert read_spend(ledger) == [CALL]
    append_spend(ledger, CALL)
    assert [spend.cost_usd for spend in read_spend(ledger)] == [0.5, None, 0.5]

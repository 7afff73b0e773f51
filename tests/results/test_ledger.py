from pytest_lemans.results.ledger import Spend, append_spend, read_spend, replace_spend, reserve_for, usage_of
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


def test_a_call_in_flight_is_of_unknown_cost_until_its_end_takes_its_place(tmp_path):
    ledger, begun = tmp_path / "ledger", Spend(step=1, turns=0, in_flight=True, guessed_cost_usd=0.1)
    append_spend(ledger, CALL)
    append_spend(ledger, begun)
    usage = usage_of(read_spend(ledger))
    assert (usage.known_cost, usage.calls_of_unknown_cost, usage.steps) == (0.5, 1, 1)

    replace_spend(ledger, begun, CALL)
    append_spend(ledger, begun)
    replace_spend(ledger, begun, None)

    assert read_spend(ledger) == [CALL, CALL]
    assert "in_flight" not in ledger.read_text()


def test_a_line_for_many_calls_keeps_what_is_known_of_them(tmp_path):
    inherited = Usage(input_tokens=9, output_tokens=0, cached_tokens=0, steps=4, known_cost_usd=2, unknown_calls=3)
    append_spend(tmp_path / "ledger", Spend.of(inherited, step=1))
    assert usage_of(read_spend(tmp_path / "ledger")) == inherited


def test_an_unknown_call_is_reserved_at_the_dearest_known_one_or_else_by_its_size():
    unknown = Spend(step=1, guessed_cost_usd=0.125)
    assert [reserve_for(spends) for spends in ([CALL], [unknown], [unknown, CALL, unknown])] == [0, 0.125, 1]


def test_a_torn_line_is_left_out_while_last_and_is_unknown_spend_after(tmp_path):
    ledger = tmp_path / "ledger"
    append_spend(ledger, CALL)
    ledger.write_bytes(ledger.read_bytes() + b'{"step": 1, "cost_')
    assert read_spend(ledger) == [CALL]
    append_spend(ledger, CALL)
    assert [spend.cost_usd for spend in read_spend(ledger)] == [0.5, None, 0.5]

"""A plain pytest file. It never imports the agent's code: `submission` calls that in a confined process."""

import pytest


@pytest.fixture
def total(submission):
    def call(*lines, coupon=None):
        keys = ("kind", "unit_cents", "quantity")
        order = {"lines": [dict(zip(keys, line, strict=True)) for line in lines], "coupon": coupon}
        return submission.call("billing.invoice:total", order)

    return call


def test_an_empty_order_is_free(total):
    assert total() == 0


def test_each_kind_has_its_own_tax(total):
    assert total(("goods", 1000, 2), ("food", 500, 2), ("books", 700, 1)) == 2400 + 1050 + 700


def test_tax_is_on_the_discounted_price(total):
    assert total(("goods", 1000, 1), coupon="HALF") == 600


def test_an_unknown_coupon_changes_nothing(total):
    assert total(("goods", 1000, 1), coupon="FREE") == 1200


@pytest.mark.parametrize(("cents", "expected"), [(9, 9), (10, 11), (30, 32), (50, 53)])
def test_half_a_cent_of_tax_rounds_up(total, cents, expected):
    assert total(("food", cents, 1)) == expected


def test_half_a_cent_of_discount_rounds_up(total):
    assert total(("books", 25, 1), coupon="WELCOME") == 22


def test_each_line_is_rounded_by_itself(total):
    assert total(("food", 10, 1), ("food", 10, 1)) == 22

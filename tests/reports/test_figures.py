import pytest

from pytest_lemans.reports.layout import dollars, duration, number, percent, token_count


@pytest.mark.parametrize(
    ("show", "cases"),
    [
        (number, {None: "-", 1.0: "1", 0.00125: "0.0013", 0.5: "0.5"}),
        (dollars, {None: "-", 0: "$0", 0.35735: "$0.3574", 19.5059635: "$19.506"}),
        (token_count, {None: "-", 999: "999", 1000: "1.0K", 1250: "1.3K", 999_950: "1.0M", 2_500_000_000: "2.5B"}),
        (duration, {None: "-", 0.4: "0s", 48.5: "49s", 59.5: "1m 0s", 187: "3m 7s", 7200: "120m 0s"}),
        (lambda ratio: percent(*ratio), {(1, 8): "13%", (29, 200): "15%", (4, 7): "57%", (0, 3): "0%"}),
    ],
)
def test_figures(show, cases):
    assert {value: show(value) for value in cases} == cases

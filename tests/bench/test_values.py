import pytest

from pytest_lemans.bench.values import parse_count, parse_dollars, parse_duration, parse_size

NEVER_AMOUNTS = [-1, "-1", True, None, "", [], float("nan"), float("inf"), "nan", "inf", "9" * 400, "soon"]


@pytest.mark.parametrize(
    ("parse", "spellings"),
    [
        (parse_duration, {0: 0, 90: 90, 1.5: 1.5, "90": 90, "250ms": 0.25, "45 s": 45, "1.1h": 3960, "2d": 172800}),
        (parse_duration, {"1h30m": 5400, "1h 30m 15s": 5415, "1m500ms": 60.5}),
        (parse_size, {512: 512, "512": 512, "2 gb": 2048, "1.5GB": 1536, "1TB": 1048576, 2.5: 3, "0.5MB": 1}),
        (parse_size, {"2G": 2048, "2GiB": 2048, "512M": 512, "512Mi": 512}),
        (parse_count, {3: 3, 2.9: 2, "7": 7, 0: 0}),
        (parse_dollars, {5: 5, "0.25": 0.25, "1e-3": 0.001, 0: 0}),
    ],
)
def test_spellings(parse, spellings):
    assert {written: parse(written) for written in spellings} == spellings


@pytest.mark.parametrize(
    ("parse", "faulty"),
    [
        (parse_duration, ["-5m", "30M", "1h30", "5 minutes", "m"]),
        (parse_size, ["64KB", "-2GB", "GB", "2B"]),
        (parse_count, ["2.5", "2x"]),
        (parse_dollars, ["$5"]),
    ],
)
def test_a_refusal_says_what_to_write(parse, faulty):
    for written in faulty + NEVER_AMOUNTS:
        with pytest.raises(ValueError, match="; write "):
            parse(written)

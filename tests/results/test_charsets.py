import pytest

from pytest_lemans.results.files import json_object, read_json
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import Store
from tests.support.benches import write_files
from tests.support.saving import SAVED

RESULT = Result(trial="t__abcdefg", task="café", agent="a", reward=0.5, credit=0.5)


def test_a_result_reads_the_same_however_it_was_saved(tmp_path):
    write_files(tmp_path, {f"{name}/result.json": save(RESULT.to_json()) for name, save in SAVED.items()})
    assert [trial.result.to_json() for trial in Store(tmp_path).read().trials] == [RESULT.to_json()] * len(SAVED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RESULT.to_json().encode("cp1252"), "perhaps Windows-1252"),
        (RESULT.to_json().encode("utf-16")[:-1], "starts as UTF-16, but is cut short"),
        (bytes(500), "line 1 holds a NUL byte"),
        (b"[" * 100_000, "recursion limit"),
        (b"// mine\n{}", "it is not valid JSON (expected value at line 1"),
    ],
    ids=["code-page", "cut", "zeroed", "deep", "comment"],
)
@pytest.mark.usefixtures("deep_stack")
def test_a_result_in_doubt_is_listed_with_the_cause(tmp_path, content, cause):
    write_files(tmp_path, {"t/result.json": content})
    [unreadable] = Store(tmp_path).read().unreadable
    assert cause in unreadable.reason


def test_json_that_was_cut_inside_a_character_is_still_read():
    assert read_json(rb'["\ud83d", "\ud83d\ude00", "\\ud83d", "\ude00' + b'\xff"]') == ["?", "😀", r"\ud83d", "?\ufffd"]


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_json_cannot_hold_is_refused_or_null(number):
    text = f'{{"a": [{number}], "b": 1}}'
    with pytest.raises(ValueError, match=r"line 1|too large"):
        read_json(text)
    assert json_object(text) == {"a": [None], "b": 1}

"""The gate after step 1: if it fails, the trial ends with 0 and step 2 is not paid for."""

import pytest


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("", {}),
        ("The cat saw the CAT.", {"the": 2, "cat": 2, "saw": 1}),
        ("'Don't,' she said", {"don't": 1, "she": 1, "said": 1}),
        ("café 42 snake_case", {"café": 1, "snake": 1, "case": 1}),
    ],
)
def test_count(submission, text, counts):
    assert submission.call("words:count", text) == counts

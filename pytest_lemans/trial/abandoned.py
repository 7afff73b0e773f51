"""Closes the record of a trial whose process died."""

import math

from pytest_lemans.results.files import remove_unfinished_writes
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.model import Outcome, OutcomeName, Result
from pytest_lemans.results.store import TrialDirectory


def settle_abandoned(directory: TrialDirectory, outcome: OutcomeName, detail: str) -> Result:
    """Give a pending result this outcome and its ledger's spend. A finished one stays as it is."""
    result = directory.load()
    if result.outcome.name == "pending":
        remove_unfinished_writes(directory.path, before=math.inf)
        result.outcome = Outcome(name=outcome, detail=detail)
        result.usage = usage_of(read_spend(directory.path / LEDGER))
        directory.save(result)
    return result

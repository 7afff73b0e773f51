"""How many findings the audit has for each trial of a list. That reads every trajectory, so it is done on request."""

import threading
from pathlib import Path

from pytest_lemans.reports.audit.trial import audit_trial
from pytest_lemans.reports.rows import Row
from pytest_lemans.viewer.catalogue import Listing

Flags = dict[str, tuple[int, bool]]
"""By key: the number of findings, and whether something could not be audited. Other trials are left out."""


class Flagger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Path, tuple[Row, tuple[int, bool]]] = {}

    def flags(self, listing: Listing) -> Flags:
        """The catalogue keeps a trial's row for as long as its result and its ledger stay the same."""
        flags = {}
        with self._lock:
            for entry in listing.entries:
                known = self._known.get(entry.directory)
                if not known or known[0] is not entry.row:
                    audit = audit_trial(entry.directory)
                    known = entry.row, (len(audit.findings) + audit.left_out, bool(audit.gaps))
                    self._known[entry.directory] = known
                if any(known[1]):
                    flags[entry.key] = known[1]
        return flags

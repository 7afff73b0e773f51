"""The JSON that the viewer serves."""

import json

from pytest_lemans.reports.artifacts import artifact_names
from pytest_lemans.reports.formats import Report
from pytest_lemans.reports.rows import in_default_order, with_total_steps
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_view
from pytest_lemans.results.encoding import json_text, plain
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.viewer.catalogue import Entry, Listing


def runs_json(listing: Listing) -> str:
    """What `lemans report --format json` prints, with the summary's lines and each row's `id` in the other routes."""
    rows = in_default_order(with_total_steps(entry.row for entry in listing.entries))
    report = Report(trial_view(rows, False), rows, listing.unreadable, listing.left_out, listing.untried)
    document = json.loads(report.json())
    keys = {
        (entry.row.trial, entry.row.agent, entry.row.model, entry.row.variant): entry.key for entry in listing.entries
    }
    for shown, row in zip(document["rows"], rows, strict=True):
        shown["id"] = keys[row.trial, row.agent, row.model, row.variant]
    return json.dumps(document | {"summary_lines": summary_lines(rows, len(listing.unreadable), listing.left_out)})


def run_json(entry: Entry) -> str:
    """Raises OSError or ValueError if the result has become unreadable."""
    result = TrialDirectory(entry.directory).load()
    return json_text(
        {"id": entry.key, "result": plain(result.stored(), str), "artifacts": artifact_names(entry.directory)}
    )

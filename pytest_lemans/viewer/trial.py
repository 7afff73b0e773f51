"""A trial's page."""

import json

from pytest_lemans.graders.checks import ALLOWED_FAILURE, PASSED, Checks
from pytest_lemans.reports import figures
from pytest_lemans.reports.artifacts import read_artifact
from pytest_lemans.reports.audit.trial import audit_trial
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import RESULT
from pytest_lemans.viewer.catalogue import Entry
from pytest_lemans.viewer.chat import message_anchor
from pytest_lemans.viewer.rendering import Site, render
from pytest_lemans.viewer.timeline import bars
from pytest_lemans.viewer.trial_files import TrialFiles
from pytest_lemans.viewer.verdict import verdict

_RESULT_BYTES = 16 << 20
_SHOWN_ELSEWHERE = {"phases", "steps", "outcome", "reward", "credit", "features", "grade_detail", "warnings"}


def trial_page_html(entry: Entry, site: Site) -> str:
    result = _result(entry)
    common = {"key": entry.key, "row": entry.row, "figures": figures}
    if site.scores_only or result is None:
        return render("trial.html", site, root="../", verdict=verdict(entry.row, result, []), result=None, **common)
    files = TrialFiles(entry.directory)
    steps = files.steps(result, entry.key, site)
    failed = steps[-1].checks.failed if steps[-1].checks and entry.row.scored else []
    return render(
        "trial.html",
        site,
        root="../",
        verdict=verdict(entry.row, result, failed),
        result=result,
        failed=failed,
        audit=audit_trial(entry.directory),
        message_anchor=message_anchor,
        bars=bars(result.phases),
        steps=steps,
        whole_patch=files.patch("agent.patch") if steps[-1].number else None,
        names=files.names,
        images=files.images(),
        record=_record(result),
        check_rows=_check_rows,
        **common,
    )


def _result(entry: Entry) -> Result | None:
    try:
        return Result.from_json(read_artifact(entry.directory, RESULT, _RESULT_BYTES) or b"")
    except ValueError:
        return None


def _record(result: Result) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        for name, value in result.stored().items()
        if name not in _SHOWN_ELSEWHERE and value not in ([], {})
    }


def _check_rows(checks: Checks) -> list[dict[str, object]]:
    """Failures first. A check that `failures` names has failed, whatever its status says."""
    failed = set(checks.failed)
    points = checks.grading.points if checks.grading else {}
    messages = checks.allowed_failures if isinstance(checks.allowed_failures, dict) else {}
    features: dict[str, list[str]] = {}
    for feature, names in checks.features.items():
        for name in names:
            features.setdefault(name, []).append(feature)
    statuses = checks.checks | {
        name: "fail" for name in checks.failed if checks.checks.get(name, PASSED) in (PASSED, ALLOWED_FAILURE)
    }
    return [
        {
            "name": name,
            "status": status,
            "tone": "bad" if name in failed else "good" if status == PASSED else "warn",
            "points": points.get(name),
            "earned": points.get(name) if status == PASSED else 0,
            "features": ", ".join(features.get(name, ())),
            "message": str(messages.get(name, "")),
        }
        for name, status in sorted(statuses.items(), key=lambda item: (item[0] not in failed, item[1] == PASSED))
    ]

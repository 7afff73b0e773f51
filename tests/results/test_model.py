import json
from datetime import UTC, datetime, timedelta, timezone

import pytest

from pytest_lemans.results.files import half_up
from pytest_lemans.results.model import CostSource, Outcome, Phase, Result, Revision, Usage, short_model

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
NAMES = {"trial": "t__abcdefg", "task": "t", "agent": "miniswen"}


def read(**stored):
    return Result.from_json(json.dumps(stored))


def test_a_result_is_written_in_the_gems_format():
    finish = (NOON + timedelta(seconds=2.25)).astimezone(timezone(timedelta(hours=2)))
    text = Result(
        **NAMES,
        revision=Revision(),
        phases=[Phase(name="agent", started_at=NOON, finished_at=finish)],
        reward=1,
        outcome=Outcome(name="agent_timeout", detail="5 € short"),
        usage=Usage(input_tokens=3, cost_source=CostSource(name="provider")),
    ).to_json()
    expected = {
        **NAMES,
        "revision": {"commit": None, "dirty": None},
        "tags": [],
        "metadata": {},
        "phases": [
            {"name": "agent", "started_at": "2026-03-01T12:00:00.000000Z", "finished_at": "2026-03-01T12:00:02.250000Z"}
        ],
        "reward": 1.0,
        "outcome": {"name": "agent_timeout", "scored": True, "detail": "5 € short"},
        "usage": {
            "input_tokens": 3,
            "cost_source": {"name": "provider", "model": None, "priced_as": None, "registry": None},
        },
        "duration": 2.3,
        "started_at": "2026-03-01T12:00:00Z",
        "finished_at": "2026-03-01T12:00:02Z",
    }
    assert text == json.dumps(expected, indent=2, ensure_ascii=False) + "\n"


def test_the_oldest_variant_is_read():
    result = read(
        run="t__abcdefg",
        task="t",
        agent="miniswen",
        reward=1.0,
        bench={"commit": "abc", "dirty": False},
        duration_sec=99.5,
        phases={"agent": {"started_at": "2026-03-01T12:00:00Z", "finished_at": "2026-03-01T12:00:01Z"}},
        usage={"cost_source": {"name": "provider"}},
        tags=None,
    )
    assert (result.trial, result.revision.commit, result.elapsed, result.credit) == ("t__abcdefg", "abc", 99.5, 1.0)
    assert (result.phases[0].name, result.started_at) == ("agent", NOON)
    assert (result.outcome.name, result.index, result.tags, result.metadata) == ("pending", None, [], {})
    assert result.usage.cost_source.model is None


def test_a_rewrite_keeps_unknown_keys_at_every_level():
    stored = {
        **NAMES,
        "checks": {"A#test_b": "pass"},
        "nothing": None,
        "started_at": "2026-03-01T12:00:00Z",
        "metadata": {"empty": None},
        "outcome": {"name": "completed", "scored": True, "by": "hand"},
        "steps": [{"outcome": {"name": "completed", "scored": True}, "usage": {"audio_tokens": 4}, "note": "x"}],
    }
    rewritten = json.loads(read(**stored).to_json())
    assert {key: rewritten[key] for key in stored} == stored


def test_scored_comes_from_the_outcomes_name():
    result = read(**NAMES, reward=1.0, outcome={"name": "agent_error", "scored": True})
    assert not result.scored
    assert json.loads(result.to_json())["outcome"] == {"name": "agent_error", "scored": False}


def test_a_pending_result_does_not_freeze_its_duration():
    setup = Phase(name="environment_setup", started_at=NOON, finished_at=NOON + timedelta(seconds=1))
    result = Result.from_json(Result(**NAMES, phases=[setup]).to_json())
    result.phases.append(Phase(name="agent", started_at=NOON, finished_at=NOON + timedelta(seconds=9)))
    result.outcome = Outcome(name="cancelled")
    assert json.loads(result.to_json())["duration"] == 9.0


def test_values_that_json_cannot_hold_still_give_a_readable_file():
    metadata = {"ratio": float("nan"), "day": NOON.date(), "by_number": {1: "one"}}
    result = Result.from_json(
        Result(**NAMES, metadata=metadata, outcome=Outcome(detail="a\udcff\0")).to_json().encode()
    )
    assert result.metadata == {"ratio": None, "day": "2026-03-01", "by_number": {"1": "one"}}
    assert result.outcome.detail == "a\ufffd\0"


def test_a_result_saved_by_a_windows_editor_is_read():
    result = read(**NAMES)
    assert Result.from_json(b"\xef\xbb\xbf" + result.to_json().replace("\n", "\r\n").encode()) == Result(
        **NAMES, outcome=Outcome(scored=False)
    )


def test_total_usage_keeps_the_latest_source_and_never_guesses_a_cost():
    first = Usage(input_tokens=10, steps=1, cost_usd=0.25, cost_source=CostSource(name="first"))
    second = Usage(input_tokens=5, steps=2, cost_usd=0, cost_source=CostSource(name="second"))
    assert Usage.total([first, None, second, Usage.zero()]) == Usage(
        input_tokens=15, output_tokens=0, cached_tokens=0, steps=3, cost_usd=0.25, cost_source=second.cost_source
    )
    assert Usage.total([first, Usage(input_tokens=1)]).cost_usd is None
    assert Usage.total([None]) is None


def test_short_model_names():
    assert [short_model(model) for model in ("a/b/c#max", "c", None)] == ["c#max", "c", "(default)"]


def test_halves_round_up():
    assert [half_up(0.125, 2), half_up(2.675, 2), half_up(2.5), half_up(1e300, 4)] == [0.13, 2.68, 3, 1e300]


def test_the_gems_own_results_survive_a_rewrite(gem_runs):
    paths = list(gem_runs.rglob("result.json"))
    assert len(paths) == 15
    for path in paths:
        before = json.loads(path.read_text())
        text = Result.from_json(path.read_bytes()).to_json()
        if "credit" in before:
            assert text == path.read_text()
        after = json.loads(text)
        if isinstance(before["phases"], dict):
            after["phases"] = {phase.pop("name"): phase for phase in after["phases"]}
        renamed = {"run": "trial", "bench": "revision", "duration_sec": "duration"}
        assert {key: after[renamed.get(key, key)] for key in before} == before
        assert after.keys().isdisjoint(renamed)


def test_the_phases_give_the_duration_that_the_gem_stored(gem_runs):
    results = [Result.from_json(path.read_bytes()) for path in gem_runs.glob("2026-10-06/**/result.json")]
    assert results
    assert [result.model_copy(update={"duration": None}).elapsed for result in results] == [
        pytest.approx(result.duration) for result in results
    ]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"reward": 0.5},
        {"reward": 1, "credit": None},
        {"reward": 0, "credit": 0.25},
        {"tags": None, "outcome": None},
        {"duration_sec": 3, "bench": {"commit": "abc"}},
        {"index": "2", "later": {"key": [1.0, None]}, "phases": [{"name": "agent", "started_at": "2026-03-01 12:00"}]},
    ],
)
def test_the_quick_reading_of_a_result_gives_what_the_thorough_one_does(more):
    text = json.dumps(NAMES | more)

    quick, thorough = Result.from_json(text), Result.from_json("\ufeff" + text)

    assert quick == thorough
    assert quick.to_json() == thorough.to_json()

import json
import shutil
from pathlib import Path

import pytest

from pytest_lemans.cli.main import main
from tests.support.benches import THREE_STEPS, write_bench, write_files
from tests.support.trials import run_task

GEM_RUNS = Path(__file__).resolve().parents[3] / "shared" / "data" / "gem-runs"
RUBY = """
LemansReport.base_credit = 0.5
class T < Minitest::Test
  def test_a; end
  # @feature hints
  def test_b
    allow_failure(points: 3) { assert false }
  end
  def test_c
    allow_failure { assert true }
  end
end
"""
B_FAILS = {"T#test_a": "pass", "T#test_b": "fail", "T#test_c": "pass"}
MAPPING = {"checks": {"T#test_a": "fail", "T#test_b": "fail (allowed)", "T#test_c": "fail"}}


@pytest.fixture(autouse=True)
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bench(tmp_path, {"cart": {"tests/verification_test.rb": RUBY}})


def store(name, checks=B_FAILS, files=None, **fields):
    path = Path("runs/m", name)
    result = {"trial": name, "task": "cart", "agent": "a", "reward": 0.0, "outcome": {"name": "completed"}, **fields}
    write_files(path, {"result.json": json.dumps(result), **(files or {})})
    if checks:
        failures = [name for name, status in checks.items() if status not in ("pass", "fail (allowed)")]
        write_files(path, {"checks.json": json.dumps({"checks": checks, "failures": failures})})
    return path


def read(path, name="result.json"):
    return json.loads((path / name).read_text())


def snapshot(path="runs"):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def regrade(*flags, mapping=None, task="cart"):
    if mapping is not None:
        Path("mapping.json").write_text(json.dumps(mapping), encoding="utf-8-sig")
        flags = (*flags, "--mapping", "mapping.json")
    return main(["regrade", "--task", task, *flags])


def test_a_regrade_is_previewed_then_applied_once_and_keeps_the_old_grade(capsys):
    trial = store("one")
    errored = store("two", B_FAILS | {"T#test_b": "error"})
    before = snapshot()
    assert regrade("--dry-run") == 0
    assert "one: reward 0 -> 1, credit 0 -> 0.63, feature hints - -> fail" in capsys.readouterr().out
    assert snapshot() == before

    assert regrade() == 0
    output = capsys.readouterr().out
    assert "flips: 1 to solved, 0 to unsolved" in output
    assert "(50%)" in output
    result = read(trial)
    assert (result["reward"], result["credit"], result["features"]) == (1, 0.63, {"hints": False})
    assert [grade["reward"] for grade in result["previous_grades"]] == [0]
    assert read(trial, "checks.json")["failures"] == []
    assert (trial / "previous_grades/1/checks.json").read_bytes() == before[trial / "checks.json"]
    assert read(errored)["reward"] == 0

    after = snapshot()
    assert regrade() == 0
    assert snapshot() == after


def test_a_regrade_that_died_before_its_result_was_saved_can_be_repeated():
    trial = store("one")
    before = snapshot()
    regrade()
    (trial / "result.json").write_bytes(before[trial / "result.json"])
    regrade()
    assert read(trial)["reward"] == 1
    assert (trial / "previous_grades/1/checks.json").read_bytes() == before[trial / "checks.json"]


@pytest.mark.parametrize("mapping", [None, MAPPING])
def test_a_zero_from_elsewhere_is_never_raised(capsys, mapping):
    reasons = {
        store("gate", phases=[{"name": "verifier.1"}]): "gate",
        store("steps", steps=[{}], total_steps=2): "gate",
        store("preverify", grade_detail="preverify exited with status 1"): "preverify exited",
        store("broke", grade_detail="the work broke a grading"): "the work broke",
        store("tamper", B_FAILS | {"LemansReport#minitest_intact": "fail"}): "rejected",
        store("unrun", {"T#test_b": "fail"}): "did not run: T#test_a",
        store("silent", B_FAILS | {"T#test_b": "fail (allowed)"}): "none of them failed",
        store("stated", files={"reward.txt": "0"}): "reward.txt",
        store("partial", reward=0.5): "stated",
        store("bare", None): "no checks.json",
        store("torn", None, files={"checks.json": "{"}): "not JSON",
        store("crashed", reward=None, outcome={"name": "harness_crash"}): "no grade",
    }
    before = snapshot()
    honest = store("honest")
    assert regrade(mapping=mapping) == 0
    lines = capsys.readouterr().out.splitlines()
    for path, reason in reasons.items():
        assert any(line.startswith(f"{path.name}: skipped") and reason in line for line in lines), path
    assert before.items() <= snapshot().items()
    assert read(honest)["reward"] == 1


@pytest.mark.parametrize(
    ("verifier", "reason"),
    [
        ({"command": "ruby -report-lemans /tests/verification_test.rb && rubocop"}, "is a script"),
        ({"preverify": "ruby -report-lemans $TESTS/verification_test.rb"}, "those of preverify"),
    ],
)
def test_a_zero_that_may_hide_a_second_cause_stays(tmp_path, capsys, verifier, reason):
    write_bench(tmp_path, {}, verifier=verifier)
    trial = store("one")
    assert regrade() == 0
    assert reason in capsys.readouterr().out
    assert read(trial)["reward"] == 0


def test_multistep_results_get_their_total_steps_even_after_a_gate(tmp_path):
    write_bench(tmp_path, {"long": {"instruction.md": THREE_STEPS, "tests/verification_test.rb": RUBY}})
    trials = [store("all", task="long", steps=[{}] * 3), store("gate", task="long", steps=[{}])]
    assert regrade(task="long") == 0
    assert [(read(trial)["reward"], read(trial)["total_steps"]) for trial in trials] == [(1, 3), (0, 3)]


def test_a_lowered_reward_comes_back_with_its_label():
    trial = store("one", B_FAILS | {"T#test_b": "fail (allowed)"}, reward=1.0)
    regrade(mapping={"checks": dict.fromkeys(B_FAILS, "fail")})
    assert (read(trial)["reward"], read(trial, "checks.json")["failures"]) == (0, ["T#test_b"])
    regrade(mapping=MAPPING)
    assert [grade["reward"] for grade in (*read(trial)["previous_grades"], read(trial))] == [1, 0, 1]


def test_a_real_pytest_trial_gets_the_grade_that_running_it_again_gives(tmp_path):
    tests = "import pytest\nBASE_CREDIT = 0.2\ndef test_a(): pass\n{}@pytest.mark.parametrize('n', [1, 2])\n"
    tests += "def test_b(n): assert n == 1\n"
    marks = "@pytest.mark.allow_failure(points=2)\n@pytest.mark.feature('f')\n"
    for root, source in (("old", tests.format("")), ("new", tests.format(marks))):
        run_task(tmp_path / root, {"tests/verification_test.py": source, "solution/solve.sh": "true\n"})
    assert regrade("old/runs", "--bench", "new/bench", task="task") == 0
    (old,), (new,) = Path("old/runs").glob("*/*"), Path("new/runs").glob("*/*")
    for trial in (old, new):
        assert [read(trial)[key] for key in ("reward", "credit", "features")] == [1, 0.6, {"f": False}]
    for key in ("checks", "failures", "grading", "features"):
        assert read(old, "checks.json")[key] == read(new, "checks.json")[key]


@pytest.mark.parametrize(
    "decorator",
    ["@optional", "@pytest.mark.parametrize('n', [pytest.param(1, marks=pytest.mark.allow_failure)])"],
)
def test_a_mark_that_the_scan_cannot_see_is_not_taken_away(tmp_path, capsys, decorator):
    write_bench(tmp_path, {"py": {"tests/verification_test.py": f"{decorator}\ndef test_a(n): pass\n"}})
    trial = store("one", {"test_a[1]": "fail (allowed)"}, task="py", reward=1.0)
    assert regrade(task="py") == 0
    assert "cannot tell whether test_a[1] is still optional" in capsys.readouterr().out
    assert read(trial)["reward"] == 1


@pytest.mark.parametrize(
    ("flags", "mapping", "message"),
    [
        ((), None, "no stored trial ran today's checks"),
        (("--task", "other"), None, "no matching tasks"),
        (("elsewhere",), None, "no results of cart"),
        (("--task", "other"), MAPPING, "one task"),
        (("--mapping", "absent.json"), None, "cannot be read"),
        ((), [], "mapping.json is wrong at the top level"),
        ((), {}, "names no checks"),
        ((), {"checks": {"x": "pass"}}, "if it is required"),
        ((), MAPPING | {"features": {"f": ["x"]}}, "does not list"),
        ((), MAPPING | {"grading": {"points": {"T#test_a": 1}}}, "has points"),
    ],
)
def test_bad_input_changes_nothing(capsys, flags, mapping, message):
    store("one", {"Old#test": "fail"})
    before = snapshot()
    assert regrade(*flags, mapping=mapping) == 1
    assert message in capsys.readouterr().err
    assert snapshot() == before


def key_paths(value, prefix=()):
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {path for key, inner in pairs for path in {(*prefix, key), *key_paths(inner, (*prefix, key))}}


@pytest.mark.skipif(not GEM_RUNS.is_dir(), reason="the gem's runs are outside data, and ../shared is absent")
def test_the_gems_results_lose_no_key_to_a_regrade_or_an_invalidation():
    Path("bench.yml").unlink()
    shutil.copytree(GEM_RUNS, "runs", copy_function=shutil.copyfile)
    for path in [Path("runs"), *Path("runs").rglob("*")]:
        path.chmod(0o755)
    before = snapshot()
    results = {file.parent: read(file.parent) for file in Path("runs").rglob("result.json")}
    assert main(["invalidate", *map(str, results), "--reason", "why"]) == 0
    assert not any("reward" in read(path) for path in results)
    assert main(["invalidate", *map(str, results), "--undo"]) == 0
    assert snapshot() == before

    # Their results come without checks, so each gets some that explain its reward.
    for path, old in results.items():
        write_files(
            path, {"checks.json": json.dumps({"checks": {"x": "fail (allowed)" if old.get("reward") else "fail"}})}
        )
    for task in {old["task"] for old in results.values()}:
        assert regrade(task=task, mapping={"checks": {"x": "fail (allowed)"}, "grading": {"base_credit": 0.37}}) == 0
    regraded = [path for path in results if read(path).get("credit") == 0.37]
    assert len(regraded) >= 10
    renamed = {"run": "trial", "bench": "revision", "duration_sec": "duration"}
    for path in regraded:
        old, new = {renamed.get(key, key): value for key, value in results[path].items()}, read(path)
        if isinstance(old.get("phases"), dict):
            new["phases"] = {phase.pop("name"): phase for phase in new["phases"]}
        assert key_paths(old) <= key_paths(new), path

import dataclasses
import json
import shutil
from pathlib import Path

from pytest_lemans.bench.digests import settings_digest, stored_settings
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import AgentSettings

BENCH = """
setup: {files: [seed.sql], commands: [seed]}
environment: {backend: docker}
agent: {name: miniswen, timeout: 90, prices: {a/b: {input: 1, output: 2.5}, c/d: {input: 3, output: 4}}}
"""
FILES = {"bench.yml": BENCH, "seed.sql": "", "environment/Dockerfile": "FROM a", "verification/helper": ""}


def test_stored_settings_are_plain_complete_and_free_of_host_paths(task, tmp_path):
    loaded = task(FILES)
    stored = stored_settings(loaded, "a/b#max")
    assert json.loads(json.dumps(stored)) == stored
    assert str(tmp_path) not in json.dumps(stored)
    assert stored["agent"]["prices"] == {"input": 1, "output": 2.5, "cached_input": None}
    assert (stored["agent"]["model"], stored["agent"]["step_limit"]) == ("a/b#max", 100)
    assert stored["environment"]["image"] == loaded.environment.image.digest
    assert stored["environment"]["setup"]["files"][0]["sha256"].startswith("e3b0c442")
    assert stored_settings(task(backend="local"), None)["environment"]["image"] is None


def test_whatever_can_change_a_grade_changes_the_digest(task):
    flags = [{}, {"agent": "nop"}, {"backend": "local"}, {"isolation": "fresh"}, {"max_output_tokens": 9}]
    edits = [{"seed.sql": "x"}, {"environment/Dockerfile": "FROM b"}, {"verification/helper": "x"}]
    swaps = [("[seed]", "[sow]"), ("90", "91"), ("2.5", "2"), ("docker", "docker, network: {mode: none}")]
    edits += [{"bench.yml": BENCH.replace(*swap)} for swap in swaps]
    edits += [{"bench.yml": BENCH + "verifier: {environment: {network: {mode: public}}}"}]
    digests = [settings_digest(task(FILES, **overrides), "a/b") for overrides in flags]
    digests += [settings_digest(task(FILES | edit), "a/b") for edit in edits]
    digests += [settings_digest(task(FILES), "a/b#max")]
    assert len(set(digests)) == len(digests)


def test_nothing_else_does(task, tmp_path, tmp_path_factory):
    digest = settings_digest(task(FILES), "a/b")
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "bench")
    assert settings_digest(load_bench(moved).tasks[0], "a/b") == digest
    for swap in [("90", "1m30s"), ("90", "90, step_limit: 100"), ("4}", "5}"), ("docker", "docker, sandbox_ttl: 9h")]:
        assert settings_digest(task({"bench.yml": BENCH.replace(*swap)}), "a/b") == digest


def test_tests_behind_a_link_count(task):
    shutil.move("tasks/t/tests", "suite")
    Path("tasks/t/tests").symlink_to("../../suite")
    before, after = task(), task({"suite/test.sh": "exit 1\n"})
    assert before.task_digest == after.task_digest
    assert settings_digest(before, None) != settings_digest(after, None)


def test_a_default_that_moves_changes_the_digest(task):
    @dataclasses.dataclass(frozen=True)
    class Later(AgentSettings):
        step_limit: int = 7

    loaded = task(FILES)
    given = {name: value for name, value in vars(loaded.agent).items() if name != "step_limit"}
    as_before = dataclasses.replace(loaded, agent=Later(**vars(loaded.agent)))
    moved = dataclasses.replace(loaded, agent=Later(**given))
    assert settings_digest(as_before, "a/b") == settings_digest(loaded, "a/b") != settings_digest(moved, "a/b")


def test_the_platform_is_checked_and_changes_the_digest(task, errors):
    unset, chosen = task(), task({"bench.yml": "environment: {platform: linux/arm64/v8}"})
    assert (unset.environment.platform, chosen.environment.platform) == (None, "linux/arm64/v8")
    assert settings_digest(unset, None) != settings_digest(chosen, None)
    [error] = errors({"bench.yml": "environment: {platform: amd64}"})
    assert "environment.platform" in error
    assert "write one such as linux/amd64" in error

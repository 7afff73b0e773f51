"""Our reading of a task.toml against that of Harbor's own parser, on generated files."""

import os
import random
import sys
import warnings
from collections import Counter

import pytest
import toml

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import HostVariable
from pytest_lemans.errors import ConfigError
from tests.support.atif import HARBOR
from tests.support.benches import write_files

CASES = 400
STEPS = ("one", "Two", "é 3")
FILES = {
    "instruction.md": "Go.\n",
    "environment/Dockerfile": "FROM scratch\n",
    "tests/test.sh": "",
    **{f"steps/{name}/instruction.md": "Go.\n" for name in STEPS},
}

# Each key has values that are right and values that are wrong. Harbor is the judge of both, and of their mixtures.
TIME = ([30, 1.5, "45", 1e4], ["soon", [1]])
USER = (["agent", 1000, 0, "0:0"], [1.5, ["root"]])
ENV = ([{}, {"A": "x", "B": "${B}"}, {"A": "${H:-}", "C": "${H:-a:-b}", "D": "x${H}"}], [{"A": 1}, "A=1"])
NETWORKS = (
    [
        {"network_mode": "public"},
        {"network_mode": "no-network", "allowed_hosts": []},
        {"network_mode": "allowlist"},
        {"network_mode": "allowlist", "allowed_hosts": ["PyPI.org.", "*.example.com", "10.0.0.0/8", "::1"]},
    ],
    [
        {"network_mode": "none"},
        {"allowed_hosts": ["pypi.org"]},
        {"network_mode": "public", "allowed_hosts": ["pypi.org"]},
        *({"network_mode": "allowlist", "allowed_hosts": [host]} for host in ("https://a.org", "a.org:80", "*", "")),
    ],
)
HEALTH = ([{"command": "true"}, {"command": "x", "retries": "5", "interval_sec": 1}], [{}, {"command": 1}])
ARTIFACTS = (
    [[], ["/app/a", "b"], [{"source": "/c", "destination": "d/e", "exclude": ["*.o"], "service": "main"}]],
    [["/a/../b"], [{}], "/a", [7], *([{"source": "/a", "destination": to}] for to in ("/b", "../b", "manifest.json"))],
)
ENVIRONMENT = {
    "": NETWORKS,
    "build_timeout_sec": TIME,
    "docker_image": (["python:3.13", "own:1"], [3]),
    "os": (["linux", "Linux"], ["mac"]),
    "cpus": ([1, 0.5, "2"], ["many", float("inf")]),
    "memory_mb": ([2048, 2048.0], [1.5, "2G"]),
    "memory": (["2G", "2048m"], ["two", "2T", "2048", "1G"]),
    "storage": (["10G", "1.5g", " 3000K ", "100.9M"], ["G"]),
    "storage_mb": ([10240], ["512"]),
    "gpus": ([0], ["one"]),
    "allow_internet": ([True, False, "false", 0], ["maybe"]),
    "env": ENV,
    "workdir": (["/app", "/"], [1]),
    "healthcheck": HEALTH,
    "mispelt": ([1], []),
}
AGENT = {"": NETWORKS, "timeout_sec": TIME, "user": USER}
VERIFIER = AGENT | {
    "env": ENV,
    "environment_mode": (["separate", "separate", "shared"], ["fresh"]),
    "environment": ENVIRONMENT,
    "collect": ([[{"command": "a"}], [{"command": "b", "timeout_sec": 5, "user": 7}]], [[{}], ["a"]]),
}
STEP = {
    "agent": AGENT,
    "verifier": VERIFIER,
    "min_reward": ([1, 0.5, {"style": 0.2}], ["high", {"a": "b"}]),
    "healthcheck": HEALTH,
    "artifacts": ARTIFACTS,
}
TASK = {
    "version": (["1.0"], []),
    "schema_version": (["1.4", "9"], []),
    "task": (
        [{"name": "org/a.b-c"}, {"name": "o/n", "description": "d", "keywords": ["k"], "authors": [{"name": "A"}]}],
        [{}, {"name": "bare"}, {"name": "a/b..c"}, {"name": "a/b/c"}, {"name": "a/b", "version": ""}],
    ),
    "metadata": ([{"difficulty": "hard", "deep": {"list": [1, 2]}}], ["text"]),
    "multi_step_reward_strategy": (["mean", "final"], ["sum"]),
    "artifacts": ARTIFACTS,
    "agent": AGENT,
    "verifier": VERIFIER,
    "environment": ENVIRONMENT,
    "solution": {"env": ENV},
}


@pytest.fixture(scope="module", autouse=True)
def harbor():
    if not HARBOR.is_dir():
        complain = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        complain("Harbor's parser is not installed; run bin/setup test")
    if str(HARBOR) not in sys.path:
        sys.path.append(str(HARBOR))


def generated(keys, rng):
    table = {}
    for key, kind in keys.items():
        if rng.random() < (0.55 if isinstance(kind, dict) else 0.35):
            if isinstance(kind, dict):
                table[key] = generated(kind, rng)
            else:
                value = rng.choice(kind[1] if kind[1] and rng.random() < 0.04 else kind[0])
                table |= {key: value} if key else value
    return table


def theirs(text):
    from harbor.models.task.config import TaskConfig

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return TaskConfig.model_validate_toml(text)
        except ValueError:
            return None


def ours(directory, text):
    write_files(directory, {"task.toml": text})
    try:
        return load_bench(directory).tasks[0]
    except ConfigError:
        return None


def assert_network(network, *tables):
    """The first of Harbor's tables that states a mode decides."""
    table = next(table for table in tables if table.network_mode)
    hosts = tuple(table.allowed_hosts or ())
    mode = "allowlist" if hosts else "public" if table.network_mode.value == "public" else "none"
    assert (network.mode, network.hosts) == (mode, hosts)


def assert_variables(variables, env):
    from harbor.utils.env import resolve_env_vars

    def filled(value):
        return os.environ.get(value.name, value.default) if isinstance(value, HostVariable) else value

    assert {name: filled(value) for name, value in variables.items()} == resolve_env_vars(env)


def assert_healthcheck(check, table):
    assert (check and list(vars(check).values())) == (table and list(table.model_dump().values()))


def assert_environment(environment, table, context):
    assert tuple(vars(environment.resources).values()) == (table.cpus, table.memory_mb, table.storage_mb)
    assert (environment.build_timeout, environment.workdir) == (table.build_timeout_sec, table.workdir or "")
    assert environment.image.reference == table.docker_image
    assert environment.image.dockerfile == (None if table.docker_image else context / "Dockerfile")
    assert_network(environment.network, table)
    assert_variables(environment.variables, table.env)
    assert_healthcheck(environment.healthcheck, table.healthcheck)


def user_of(*tables):
    return next((str(table.user) for table in tables if table.user is not None), "")


def assert_step(task, config, step):
    from harbor.models.task.paths import TaskPaths
    from harbor.models.task.verifier_mode import resolve_verifier_environment_definition

    levels = [step, config] if step else [config]
    agents, verifiers = [level.agent for level in levels], [level.verifier for level in levels]
    assert task.agent.timeout == next((each.timeout_sec for each in agents if each.timeout_sec), 24 * 3600)
    assert (task.agent.user, task.verifier.user) == (user_of(*agents), user_of(*verifiers))
    assert_network(task.agent.network, *agents, config.environment)

    verifier = task.verifier
    own = resolve_verifier_environment_definition(config, TaskPaths(task.directory), step)
    assert (verifier.isolation, verifier.keep_processes) == (("fresh", False) if own else ("sealed", True))
    assert verifier.tests_in_image == bool(own and own.bundled_tests)
    if own:
        assert_environment(verifier.environment, own.config, own.directory)
    assert verifier.timeout == verifiers[0].timeout_sec
    assert_network(verifier.network, *verifiers, own.config if own else config.environment)
    assert_variables(verifier.variables, verifiers[-1].env | verifiers[0].env)
    assert [tuple(vars(each).values()) for each in verifier.collectors] == [
        (each.command, each.timeout_sec, user_of(each), each.service or "main")
        for table in reversed(verifiers)
        for each in table.collect
    ]
    assert {tuple(vars(each).values()) for each in verifier.artifacts} == {("/logs/artifacts", None, (), "main")} | {
        (each, None, (), "main")
        if isinstance(each, str)
        else (each.source, each.destination, tuple(each.exclude), each.service or "main")
        for level in levels
        for each in level.artifacts
    }


def assert_same(task, config):
    assert task.unsupported is None
    assert task.name == (config.task.name if config.task else task.directory.name)
    assert task.metadata == config.metadata
    assert_environment(task.environment, config.environment, task.directory / "environment")
    for step, table in zip(task.steps, config.steps or [None], strict=True):
        assert_step(task.during(step), config, table)
        assert_variables(step.solution_variables, {"DEBIAN_FRONTEND": "noninteractive"} | config.solution.env)
        if table:
            least = {"reward": table.min_reward} if isinstance(table.min_reward, float) else table.min_reward
            assert (step.name, step.min_rewards) == (table.name, least or {})
            assert task.scoring == (config.multi_step_reward_strategy or "mean")
            assert_healthcheck(step.healthcheck, table.healthcheck)


def inline(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    return str(toml.TomlEncoder().dump_value(value))


def test_generated_files_are_read_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("B", "from the host")
    monkeypatch.delenv("H", raising=False)
    graders = {"plain": (), "built": ("tests",), "steps": ("tests", "steps/Two/tests")}
    for name, folders in graders.items():
        write_files(tmp_path / name, FILES | {f"{folder}/Dockerfile": "FROM scratch\n" for folder in folders})
    seen = Counter()
    for seed in range(CASES):
        rng = random.Random(seed)
        written = generated(TASK, rng)
        if rng.random() < 0.4:
            names = rng.sample(STEPS, rng.randint(1, 3)) + rng.choice([[]] * 20 + [["ONE", "one"], ["a/b"], [".."]])
            written["steps"] = [{"name": name, **generated(STEP, rng)} for name in names]
        text = "".join(f"{key} = {inline(value)}\n" for key, value in written.items())
        task, config = ours(tmp_path / rng.choice(list(graders)), text), theirs(text)
        try:
            assert (task is None) == (config is None)
            if task:
                assert_same(task, config)
        except AssertionError as failure:
            failure.add_note(f"seed {seed}:\n{text}")
            raise
        seen.update([task.verifier.isolation, task.scoring] if task else ["refused"])
    assert min(seen[kind] for kind in ("refused", "sealed", "fresh", "gates", "mean", "final")) >= 5, seen


ONLY_WE_READ = [
    "\ufeff[agent]\ntimeout_sec = 5",
    "version = 1.0",
    'environment.memory = "2GB"',
    'environment.memory = "2Gi"',
    "agent.allowed_hosts = []",
    'environment = {memory = "2G", memory_mb = "2048"}',
    # It is skipped whatever its details.
    'environment.tpu = {type = "v4", topology = "big"}',
]
ONLY_HARBOR_READS = [
    "agent.timeout_sec = -1",
    "verifier.timeout_sec = 0",
    "environment.memory = 7",
    "environment.allow_internt = false",
    "verifier.timeout_sec = inf",
    "environment.memory_mb = -1",
    'environment.workdir = "relative"',
    'environment.env = {"A=B" = "c"}',
    'artifacts = [""]',
    'environment.mcp_servers = [{name = "a", url = "no-scheme"}]',
]


@pytest.mark.parametrize("text", ONLY_WE_READ + ONLY_HARBOR_READS)
def test_deliberate_differences(tmp_path, text):
    write_files(tmp_path, FILES)
    assert (bool(ours(tmp_path, text)), bool(theirs(text))) == (text in ONLY_WE_READ, text in ONLY_HARBOR_READS)


def test_ignore_files_exclude_alike(tmp_path):
    from harbor.models.task.file_filter import TaskFileFilter

    names = ["a.txt", "b.log", "d/a.txt", "d/b.log", "d/e/a.txt", "e/c"]
    patterns = ["*.log", "!b.log", "d/", "/a.txt", "a.txt", "!a.txt", "e", "d/**/a.txt", "!d/", "# a.txt", "d/*"]
    write_files(tmp_path, FILES | {f"tests/{name}": "" for name in names})
    (tmp_path / "tests/link").symlink_to("d/e/a.txt")
    for seed in range(25):
        rng = random.Random(seed)
        rules = {f"{folder}/.harborignore": "\n".join(rng.sample(patterns, 2)) for folder in ("tests", "tests/d")}
        write_files(tmp_path, rules)
        excluded = TaskFileFilter(tmp_path).is_excluded
        kept = {name for name in [*names, "link", "test.sh"] if not excluded(tmp_path / "tests" / name)}
        assert {file.name for file in ours(tmp_path, "").steps[0].tests} == kept, rules

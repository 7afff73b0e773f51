import json
import shutil
import tomllib
from pathlib import Path

import pytest

from pytest_lemans.bench.digests import settings_digest, stored_settings
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import find_bench, is_task_directory
from pytest_lemans.bench.task import FROM_IMAGE, HostVariable, Network, Overrides, Resources
from pytest_lemans.errors import ConfigError
from tests.support.benches import GREETING, write_files

PUBLISHED = Path(__file__).parents[3] / "shared/data/harbor-toml"
TASK = {"task.toml": "", "instruction.md": "Go.\n", "environment/Dockerfile": "FROM x\n", "tests/test.sh": "true\n"}
ALONE = ", and has no environment/docker-compose.yaml"
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, toml="", files=None):
    """A file that is None is left out."""
    merged = TASK | {"task.toml": toml} | (files or {})
    write_files(folder, {name: content for name, content in merged.items() if content is not None})
    return Path(folder).absolute()


def read(toml="", files=None, **overrides):
    return load_bench(write("t", toml, files), Overrides(**overrides)).tasks[0]


def refusal(toml="", files=None):
    with pytest.raises(ConfigError) as raised:
        read(toml, files)
    return str(raised.value)


def contents(files):
    return {file.name: file.read().decode() for file in files}


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published task.toml files are not beside this checkout")
def test_published_files():
    for file in PUBLISHED.glob("*.toml"):
        steps = tomllib.loads(file.read_text()).get("steps", [])
        write(f"b/{file.stem}", file.read_bytes(), {f"steps/{step['name']}/instruction.md": "Go." for step in steps})
    bench = load_bench(Path("b"))
    hello, offline, mcp, steps, prebuilt, separate = bench.tasks
    assert bench.warnings == ()
    assert not any(task.unsupported for task in bench.tasks)
    assert mcp.agent.mcp_servers
    assert (hello.environment.network.mode, hello.environment.resources) == ("public", Resources(1, 2048, 10240))
    assert (hello.agent.timeout, hello.verifier.timeout) == (120, 120)
    assert {offline.environment.network, offline.agent.network, offline.verifier.network} == {Network("none")}
    assert offline.agent.timeout == 180
    assert [step.name for step in steps.steps] == ["scaffold", "implement", "document"]
    assert (mcp.agent.network.mode, mcp.agent.timeout) == ("public", 600)
    assert mcp.environment.variables["DAYTONA_API_KEY"] == HostVariable("DAYTONA_API_KEY")
    assert (separate.verifier.isolation, separate.verifier.network.mode) == ("fresh", "none")
    assert separate.agent.network.mode == "none"
    assert (prebuilt.environment.resources, prebuilt.agent.timeout) == (Resources(None, None, None), 1800)


def test_an_empty_file_has_the_formats_defaults(monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "set")
    task = read(files={"solution/solve.sh": "true\n"})
    environment, verifier, (step,) = task.environment, task.verifier, task.steps
    assert (environment.backend, environment.needs_git, environment.runs_entrypoint) == ("docker", False, True)
    assert {environment.workdir, task.agent.user, verifier.user} == {FROM_IMAGE}
    assert (verifier.command, verifier.by_reward_file, verifier.keep_processes) == ("/tests/test.sh", True, True)
    assert (task.agent.timeout, environment.sandbox_ttl) == (86400, 86400 + 600 + 600 + 600)
    assert [file.executable for file in (*step.tests, *step.solution)] == [True, True]
    assert task.instruction_file.name == "instruction.md"


@pytest.mark.parametrize(
    ("folder", "named"),
    [("b/t", "b"), ("b/tasks/t", "b"), ("b/tasks/t", "b/tasks"), ("b/t", "b/t"), ("b/t", "b/t/task.toml")],
)
def test_a_bench_needs_no_file_and_then_names_no_model(folder, named):
    task = write(folder)
    write_files("b", {"docs/index.md": "", "tasks/notes/README.md": ""})
    bench = load_bench(Path(named))
    assert [(each.name, each.agent.name) for each in bench.tasks] == [("t", "miniswen")]
    assert bench.models == ()
    assert any(task.is_relative_to(source) for source in bench.source_directories)
    assert find_bench(Path(named)) == Path("b").absolute()


def test_only_a_task_toml_among_a_tasks_parts_seals_a_folder():
    write_files(".", {"steps-only/task.toml": "", "steps-only/steps/a/instruction.md": ""})
    write_files(".", {"x/project/task.toml": "", "x/project/tests/test_it.py": ""})
    assert is_task_directory(Path("steps-only"))
    assert not is_task_directory(Path("x/project"))
    assert find_bench(Path("x/project")) is None


def test_a_bench_file_gives_the_agent_to_both_kinds():
    config = """
        environment: {backend: local, workdir: /work}
        verifier: {timeout: 5}
        agent: {name: miniswen, model: m, timeout: 50, cost_limit: 2, variants: {slow: {timeout: 9000}}}
    """
    write_files("b", {"bench.yml": config, **{f"tasks/gem/{name}": text for name, text in GREETING.items()}})
    write("b/beside", "agent.timeout_sec = 7")
    write("b/tasks/inside")
    bench = load_bench(Path("b"))
    assert [
        (task.name, task.agent.timeout, task.variants["slow"].timeout, task.verifier.timeout) for task in bench.tasks
    ] == [("beside", 7, 7, 600), ("gem", 50, 9000, 5), ("inside", 50, 9000, 600)]
    assert {(task.agent.cost_limit, task.environment.backend) for task in bench.tasks} == {(2, "local")}
    assert bench.tasks[2].environment.sandbox_ttl == 9000 + 1800
    assert [key for _, key, _ in bench.notices] == ["environment.workdir", "verifier.timeout"]
    assert load_bench(Path("b/tasks/inside")).tasks == bench.tasks[2:]
    with pytest.raises(ConfigError, match=r"did you mean b\?"):
        load_bench(Path("b/tasks"))


def test_a_lone_task_may_hold_the_bench_file():
    bench = load_bench(write("t", files={"bench.yml": "agent: {name: miniswen, model: m, cost_limit: 3}"}))
    assert (bench.models, bench.tasks[0].agent.cost_limit, bench.warnings) == (("m",), 3, ())


def test_a_bench_file_further_up_is_not_passed_over_in_silence():
    write_files("b", {"bench.yml": "tasks: cases"})
    for named in (write("b/cases/t"), Path("b/cases")):
        assert [line[:52] for line in load_bench(named).warnings] == [
            "b/bench.yml: its agent and limits do not apply to th"
        ]


def test_a_task_of_the_other_kind_is_not_dropped_from_a_plain_folder():
    write("b/tasks/t")
    write_files("b/tasks/gem", GREETING)
    gem, other = load_bench(Path("b")).tasks
    assert (gem.broken, other.broken) == (True, False)
    assert "the task has no task.toml" in gem.unsupported


def test_labels():
    task = read(
        'task = {name = "org/name", description = "d", keywords = ["b", "c"]}\n'
        'metadata = {difficulty = "hard", tags = ["a", "b"], made = 2025-01-02, odd = [nan]}'
    )
    assert (task.name, task.description, task.difficulty, task.tags) == ("org/name", "d", "hard", ("a", "b", "c"))
    assert (task.metadata["made"], task.metadata["odd"]) == ("2025-01-02", ["nan"])


def test_leading_canary_lines_are_dropped_and_frontmatter_is_text():
    text = "---\nname: x\n---\n# canary stays\n"
    assert read(files={"instruction.md": f"<!-- a CANARY -->\r\n# canary 2\r\n\r\n{text}"}).steps[0].instruction == text


def test_a_file_saved_on_windows_is_read_as_the_clean_one():
    toml = '[environment.healthcheck]\ncommand = """\na\nb"""\n'
    clean = stored_settings(read(toml), None)
    for encoding in ("utf-8-sig", "utf-16"):
        assert stored_settings(read(toml.replace("\n", "\r\n").encode(encoding)), None) == clean


def test_a_prebuilt_image_gets_the_environment_folder_byte_for_byte():
    toml, files = 'environment.docker_image = "x"', {"environment/Dockerfile": None, "environment/bad.sh": "a\r\n"}
    assert contents(read(toml, files).environment.files) == {"bad.sh": "a\r\n"}
    assert read(toml).environment.files == ()


def test_steps_lay_their_files_over_the_tasks():
    files = {"instruction.md": None, "tests/lib.sh": "lib", "solution/solve.sh": "all"}
    files |= {"steps/a/instruction.md": "A", "steps/b/instruction.md": "B", "steps/b/tests/test.sh": "b"}
    files |= {"steps/b/solution/solve.sh": "own", "steps/b/workdir/setup.sh": "x\r\n"}
    task = read('steps = [{name = "a"}, {name = "b"}]', files)
    a, b = task.steps
    assert (task.instruction_file.name, a.instruction, b.instruction) == ("task.toml", "A", "B")
    assert (contents(a.tests)["test.sh"], contents(b.tests)) == ("true\n", {"lib.sh": "lib", "test.sh": "b"})
    assert (contents(a.solution), contents(b.solution)) == ({"solve.sh": "all"}, {"solve.sh": "own"})
    assert (a.setup, b.setup, contents(b.files)) == ((), ("bash ./setup.sh",), {"setup.sh": "x\n"})


def test_links_stay_inside_the_task():
    task = write("t", files={"common/data": "d"})
    (task / "tests/shared").symlink_to("../common")
    assert contents(read().steps[0].tests)["shared/data"] == "d"
    before = read().task_digest
    assert read(files={"common/data": "e"}).task_digest != before
    (task / "common/loop").symlink_to("../tests")
    assert "the link leads to a folder that holds it" in refusal()


@pytest.mark.parametrize("name", ["tests/key", "solution", "instruction.md", "environment/Dockerfile"])
def test_a_link_out_of_the_task_is_refused(name):
    write_files(".", {"private": "x"})
    link = write("t", files={name: None}) / name
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(Path("private").absolute())
    assert refusal(files={name: None}).startswith(f"t/{name}: the link leads out of the task")


def test_the_digest_follows_the_task_and_not_the_runs_stored_in_it():
    first = read()
    assert read(files={"runs/oracle/x/result.json": "{}"}).task_digest == first.task_digest
    assert load_bench(Path(shutil.copytree("t", "moved"))).tasks[0].task_digest == first.task_digest
    assert len({first.task_digest, *(read(files={name: "# x"}).task_digest for name in TASK)}) == len(TASK) + 1


def test_stored_settings_hold_no_host_path():
    task = read(SEPARATE + 'env = {A = "${B:-c}"}', {"tests/Dockerfile": "FROM y"})
    assert str(task.directory) not in json.dumps(stored_settings(task, None))


def test_flags_change_the_isolation_and_the_backend():
    fresh = read(isolation="fresh", backend="daytona")
    assert (fresh.verifier.isolation, fresh.verifier.keep_processes, fresh.verifier.environment) == (
        "fresh",
        False,
        None,
    )
    assert settings_digest(fresh, None) != settings_digest(read(backend="daytona"), None)
    assert read(SEPARATE, backend="daytona").verifier.environment.backend == "daytona"
    shared = read(SEPARATE, isolation="shared")
    assert (shared.verifier.isolation, shared.verifier.environment, shared.unsupported) == ("shared", None, None)
    assert "--lemans-isolation shared" in read(SEPARATE, {"tests/Dockerfile": ""}, isolation="shared").unsupported


@pytest.mark.parametrize(
    ("toml", "file", "need"),
    [
        ("environment.gpus = 1", "", "a GPU (environment.gpus)"),
        ("verifier.environment.gpus = 1", "", "a GPU (verifier.environment.gpus)"),
        ('environment.tpu = {type = "v4", topology = "2x2"}', "", "a TPU (environment.tpu)"),
        ('environment = {os = "Windows", workdir = "C:/app"}', "", "Windows (environment.os)"),
        ('artifacts = [{source = "/a", service = "db"}]', "", "files of another service (artifacts)" + ALONE),
        (
            'verifier.collect = [{command = "a", service = "db"}]',
            "",
            "a command in another service (verifier.collect)" + ALONE,
        ),
        ("", "trajectory.json", "a conversation loaded into the agent (trajectory.json)"),
    ],
)
def test_what_cannot_be_honoured_is_named(toml, file, need):
    assert read(toml, {file or "README.md": "", "tests/test.sh": None}).unsupported == f"the task needs {need}"


@pytest.mark.parametrize(
    ("toml", "error"),
    [
        ("[agent", "not valid TOML: Expected ']'"),
        ("```toml", "not valid TOML: Invalid statement (at line 1, column 1); remove the lines of Markdown's"),
        ("\na =\xa01", "not valid TOML: Invalid value (at line 2, column 4); replace the line's non-breaking spaces"),
        ("a = " + "[" * 5000, "the TOML nests too deeply"),
        ('agent.timeout_sec = "10m"', 'agent.timeout_sec: "10m" is not a number; write one such as 600'),
        (
            'agent.network_mode = "none"',
            'agent.network_mode: "none" is not a choice here; write "public", "no-network"',
        ),
        ("verifier.env.PORT = 80", "verifier.env.PORT: 80 is not text; write it in quotes"),
        ('artifacts = ["/a", "../b"]', 'artifacts[1]: "../b" is not an artifact\'s path'),
        ('[[steps]]\nname = "a"\n[[steps]]', "steps[1].name: the key is required; add it"),
        ('[steps]\nname = "a"', "steps: a table is not a list"),
        ("metadata = 1", "metadata: 1 is not a table"),
        ('environment = {memory = "1G", memory_mb = 5}', "environment: `memory` says 1024 MB and `memory_mb` says 5"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_names_its_file_key_and_fix(toml, error):
    assert refusal(toml).startswith(f"t/task.toml: {error}")


@pytest.mark.parametrize("name", ["instruction.md", "tests/test.sh", "environment/Dockerfile"])
def test_a_missing_part_is_named(name):
    assert name in refusal(files={name: None})


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        (
            "[environment]\nallow_internt = false",
            "environment.allow_internt: unknown key; did you mean `allow_internet`?",
        ),
        ("[environment]\nallow-internet = false", "did you mean `allow_internet`?"),
        ("allow_internet = false", "did you mean `environment.allow_internet`?"),
        ("[agent]\nallow_internet = false", "did you mean `environment.allow_internet`?"),
        ("[metadata]\nallow_internet = false", "metadata.allow_internet: it has no effect here; move it under"),
        ('[verifier.env]\nnetwork_mode = "no-network"', "verifier.env.network_mode: it has no effect here"),
        ("[enviroment]\ncpus = 1", "did you mean `environment`?"),
        ("[sandbox]\nallow_internet = false", "`allow_internet` has no effect below it"),
        ('[environment]\nnetwork = "none"', "did you mean `network_mode`?"),
        ("[environment]\ntimeout_sec = 5", "environment.timeout_sec: unknown key; did you mean"),
        ("[agent]\ntimeout = 5", "agent.timeout: unknown key; did you mean `timeout_sec`?"),
        ("[agent]\ncost_limit = 2", "agent.cost_limit: unknown key; "),
        ("[agent]\nartifacts = []", "agent.artifacts: unknown key; move it above the first [heading]"),
        ("[environment]\nmemory = 512", "environment.memory: the size has no unit; write megabytes as `memory_mb`"),
        (
            '[[verifier.collect]]\ncommand = "a"\nusr = "b"',
            "verifier.collect[0].usr: unknown key; did you mean `user`?",
        ),
    ],
)
def test_a_slip_in_a_key_is_an_error_that_names_the_fix(toml, expected):
    assert expected in refusal(toml)


def test_other_unknown_keys_are_warned_of():
    warnings = load_bench(write("t", 'author = "a"\nname = "b"\n[verifier]\nrestart_environment = false')).warnings
    assert [warning.split(";")[0] for warning in warnings] == [
        f"t/task.toml: {key}: unknown key, ignored" for key in ("author", "name", "verifier.restart_environment")
    ]


def test_a_test_script_that_would_drop_its_tests_is_refused():
    tests = "def test_it(): pass"
    assert "line 2 ends in CRLF" in refusal(files={"tests/test.sh": "#!/bin/bash\nset -e\r\n"})
    assert "tests/test_outputs.py: it would never run" in refusal(files={"tests/test_outputs.py": tests})
    files = {"tests/test.sh": "pytest /tests/test_outputs.py", "tests/test_old.py": tests}
    (warning,) = load_bench(write("t", files=files)).warnings
    assert "tests/test_old.py: it would never run" in warning

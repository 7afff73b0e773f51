import os
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.schema import BenchFile, Frontmatter, Section
from pytest_lemans.errors import ConfigError

INSTRUCTION = "tasks/t/instruction.md"

BENCH_FAULTS = {
    "a: [": "not valid YAML at line 2",
    "agent:\n\tname: x": "indent with spaces",
    "a: !!int x": "not valid YAML",
    "a: !!python/object:os.system {}": "not valid YAML at line 1",
    "- a": "not a mapping",
    b"a: b\nc: \xcf\xf0\xe8\xe2\xe5\xf2": "line 2 is not UTF-8",
    "inherit_from: gone": "inherit_from: there is no bench file at gone",
    "agent: oracle": 'agent: expected a mapping, found "oracle"',
    "agent: {model: a/b}": "agent.name: the agent is not named",
    "agent: {name: [a]}": "agent.name: expected text, found a list",
    "agent: {name: a, max_output_tokens: ~}": "agent.max_output_tokens: null is not a count",
    "agent: {name: a, prices: {m: {input: 1}}}": "agent.prices.m: a price is missing",
    "agent: {name: a, prices: {m: {input: -1, output: 1}}}": "agent.prices.m.input: -1 is not an amount",
    "environment: {backend: docker}": "environment.image: the docker backend needs an image",
    "environment: {backend: docker, image: [a]}": "environment.image: expected text",
    "environment: {dockerfile: gone}": "environment.dockerfile: gone is not a file",
    "environment: {profiles: {a: {}}}": "environment.profiles.a: needs exactly one",
    "environment: {profiles: {.nan: 1}}": "environment.profiles.nan: expected a mapping",
    "environment: {workdir: app}": 'environment.workdir: "app" is not an absolute path',
    "environment: {network: {mode: allowlist}}": "environment.network: an allowlist needs hosts",
    "environment: {network: {mode: allowlist, hosts: ['a.test:443']}}": 'is not a host; write "a.test"',
    "environment: {network: {mode: alowlist, hosts: [a]}}": "write `none`, `allowlist` or `public`",
    "setup:\n- echo a: b": "setup[0]: expected text, found a mapping",
    "setup: {files: [../a]}": 'setup.files[0]: "../a" would land outside /lemans/setup',
    "setup: {files: [[bench.yml, /a]]}": "setup.files[0]: ",
    "setup: {files: [tasks]}": "setup.files: tasks is not a file",
    "verifier: {restore: [a, a/../..]}": "verifier.restore[1]: ",
    "verifier: {restore: ./}": "verifier.restore: ",
    "verifier: {preverify: false}": "verifier.preverify: false is not a shell command",
    "verifier: {logs_dir: /app}": "verifier.logs_dir: it holds the workdir",
    "verifier: {keep_processes: maybe}": "write `true` or `false`",
    "verifier: {keep_processes: true, isolation: fresh}": "verifier.keep_processes: no process",
}
FRONTMATTER_FAULTS = {
    "---\nname: a\nGo.": "never closes",
    "---\n- a\n---\nGo.": "not a mapping",
    "---\nname: a\ntags: a: b\n---\nGo.": "not valid YAML at line 3",
    "---\nname: ''\n---\nGo.": 'name: "" is not a name',
    "---\noverrides:\n---\nGo.": "overrides: not allowed in frontmatter",
    "---\nverifier: {timeout: 5}\n---\nGo.": "verifier.timeout: not allowed in frontmatter",
    "---\nmultistep: true\n---\nGo.": "multistep: the text has no steps",
    "---\nenvironment: big\n---\nGo.": "environment: bench.yml has no profile `big`",
    "---\nmetadata: &a {b: *a}\n---\nGo.": "metadata: the value contains itself",
    "---\nsetup: {files: [gone]}\n---\nGo.": "setup.files: tasks/t/gone is not a file",
}


@pytest.mark.parametrize(("file", "faults"), [("bench.yml", BENCH_FAULTS), (INSTRUCTION, FRONTMATTER_FAULTS)])
def test_one_fault_gives_one_line_with_file_cause_and_fix(errors, file, faults):
    for content, expected in faults.items():
        (error,) = errors({file: content})
        assert error.startswith(f"{file}: ")
        assert expected in error
        assert "; " in error


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tasks/u/tests/verify": ""}, "tasks/u/instruction.md: the file is missing"),
        ({"tasks/u/instruction.md": "Go.", "verification/verify": ""}, "tasks/u: the task has no tests"),
        ({"tasks/u/instruction.md": "Go.", "tasks/u/tests/test_a.py": ""}, "tasks/u/tests: nothing would run"),
        ({"tasks/t/tests.1/verify": "", "tasks/t/solution.2.patch": ""}, "several (solution.2.patch, tests.1)"),
        (
            {"tasks/u/instruction.md": "---\nname: t\n---\nGo.", "tasks/u/tests/verify": ""},
            "tasks/u/instruction.md: name: `t` is also the name of tasks/t",
        ),
        (
            {
                "bench.yml": "setup: {files: [[bench.yml, a]]}",
                INSTRUCTION: "---\nsetup: {files: [[instruction.md, a]]}\n---\nGo.",
            },
            "the bench already puts a file at /lemans/setup/a",
        ),
        (
            {
                "bench.yml": "environment: {profiles: {a: {image: x}}}",
                INSTRUCTION: "---\nenvironment: a\n---\nGo.",
                "tasks/t/environment/Dockerfile": "",
            },
            "both a profile and its own environment/Dockerfile",
        ),
    ],
)
def test_faults_of_a_tasks_folder(errors, files, expected):
    (error,) = errors(files)
    assert expected in error


def test_all_errors_come_together_with_the_warnings(errors):
    lines = errors(
        {
            "bench.yml": "{agent: {nmae: a, timeout: soon}, environment: {resources: {memory: 64KB}}}",
            "tasks/t/bench.yml": "verifier: {isolation: new}",
            INSTRUCTION: "---\ntags: {a: b}\n---\nGo.",
        }
    )
    assert [tuple(line.split(": ")[:2]) for line in lines] == [
        ("bench.yml", "environment.resources.memory"),
        ("bench.yml", "agent.timeout"),
        ("bench.yml", "agent.name"),
        ("tasks/t/bench.yml", "verifier.isolation"),
        (INSTRUCTION, "tags"),
        ("warning", "bench.yml"),
    ]


def test_a_fault_that_many_tasks_share_is_shortened(errors):
    lines = errors({f"tasks/{number:02}/instruction.md": "Go." for number in range(30)})
    assert len(lines) == 5
    assert lines[-1].startswith("tasks/04 and 25 more: the task has no tests")


def test_unknown_keys_name_the_nearest(load):
    bench = load(
        {
            "bench.yml": """
              verifer: {}
              cost_limit: 1
              agent: {name: a, timout: 5, network: {}, prices: {m: {input: 1, output: 1, cached: 1}}}
              environment: {resources: {gpu_model: a}}
            """,
            INSTRUCTION: "---\nfiles: [a]\n---\nGo.",
        }
    )
    assert [warning.replace(": unknown key, ignored;", "") for warning in bench.warnings] == [
        "bench.yml: verifer did you mean `verifier`?",
        "bench.yml: cost_limit did you mean `agent.cost_limit`?",
        "bench.yml: agent.timout did you mean `timeout`?",
        "bench.yml: agent.network did you mean `agent.environment.network`?",
        "bench.yml: agent.prices.m.cached did you mean `cached_input`?",
        "bench.yml: environment.resources.gpu_model use one of: cpus, memory, storage",
        f"{INSTRUCTION}: files did you mean `setup.files`?",
    ]


def test_what_is_silently_risky_gets_a_warning(load):
    os.symlink("../../..", "tasks/t/tests/lib")
    warnings = load({"bench.yml": "environment: {dockerfile: Dockerfile}", "Dockerfile": "", INSTRUCTION: ""}).warnings
    assert [warning.split(";")[0].split(",")[0] for warning in warnings] == [
        "bench.yml: environment.dockerfile: the build context holds the whole bench",
        f"{INSTRUCTION}: the agent gets no text",
        "tasks/t/tests/lib: a link to a folder or to nothing is not uploaded",
    ]


def test_a_path_that_is_no_bench(load):
    with pytest.raises(ConfigError, match=r"^gone: no such file or folder"):
        load_bench(Path("gone"))
    with pytest.raises(ConfigError, match=r"^tasks: there is no bench.yml or bench.yaml here; did you mean"):
        load_bench(Path("tasks"))


def test_faulty_flags(errors):
    assert errors(isolation="new")[0].startswith("--lemans-isolation: 'new'")
    assert errors(max_output_tokens=-1)[0].startswith("--lemans-max-output-tokens: ")


SCALARS = st.sampled_from([None, True, 0, -1, 1.5, float("nan"), "", "a", "none", "/", "5m", "\0", "x" * 300])
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(SCALARS, inner, max_size=2)
)


def documents(model):
    def values(field):
        return documents(type(field.default)) | ANYTHING if isinstance(field.default, Section) else ANYTHING

    return st.fixed_dictionaries({}, optional={name: values(field) for name, field in model.model_fields.items()})


@settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(documents(BenchFile), documents(BenchFile), documents(Frontmatter))
def test_no_document_crashes_the_loader_or_leaks_pydantics_words(load, bench, own, frontmatter):
    texts = [yaml.safe_dump(document, sort_keys=False) for document in (bench, own, frontmatter)]
    try:
        load({"bench.yml": texts[0], "tasks/t/bench.yml": texts[1], INSTRUCTION: f"---\n{texts[2]}---\nGo."})
    except ConfigError as error:
        assert "input should" not in str(error)  # noqa: PT017 (a document may be valid)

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
    "---\nname: a\n---\n": "the agent gets no text",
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
        ({"tasks/u/tests/verify": "true"}, "tasks/u: instruction.md: the file is missing"),
        ({"tasks/u/instruction.md": "Go.", "verification/verify": "true"}, "tasks/u: the task has no tests"),
        ({"tasks/u/instruction.md": "Go.", "tasks/u/tests/test_a.py": ""}, "tasks/u: tests: nothing would run"),
        ({"tasks/t/tests.1/verify": "true", "tasks/t/solution.2.patch": ""}, "several (solution.2.patch, tests.1)"),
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
            "bench.yml": "{agent: {owner: a, timeout: soon}, environment: {resources: {memory: 64KB}}}",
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
    lines = errors({f"all/{number:02}/instruction.md": "Go." for number in range(30)} | {"bench.yml": "tasks: all"})
    assert len(lines) == 5
    assert lines[-1].startswith("all/04 and 25 more: the task has no tests")


def agent(line):
    return {"bench.yml": f"agent:\n  name: miniswen\n  model: openai/big\n  {line}\n"}


def bench(text):
    return {"bench.yml": text}


def front(line, above=""):
    return {INSTRUCTION: f"{above}---\n{line}\n---\nGo.\n"}


PRICE = "{input: 1, output: 2}"
SLIPS = [
    (agent("cost_limt: 2"), "agent.cost_limt: unknown key; did you mean `cost_limit`?"),
    (agent("costLimit: 2"), "did you mean `cost_limit`?"),
    (agent("Cost-Limit: 2"), "did you mean `cost_limit`?"),
    (agent("max_cost: 2"), "agent.max_cost: unknown key; "),
    (agent("mdoel: a/b"), "did you mean `model`?"),
    (agent("cost_limit:"), "agent.cost_limit: the value is missing"),
    (agent("variants: {v: {cost_limt: 2}}"), "agent.variants.v.cost_limt: unknown key; did you mean `cost_limit`?"),
    (agent("network: {mode: none}"), "agent.network: unknown key; did you mean `agent.environment.network`?"),
    (agent("environment: {network: {mode:none}}"), "put a space after the colon, as in `mode: none`"),
    (agent("environment: {network: {blocked: true}}"), "network.blocked: unknown key; use one of: mode, hosts"),
    (agent("environment: {offline: true}"), "agent.environment.offline: unknown key; use one of: network"),
    (agent("environment:\n    network:\n      mode:"), "mode: the value is missing; write `none`, `allowlist` or"),
    (agent("environment: {network: {mode: null}}"), "mode: the value is missing"),
    (agent("environment:\n    network:"), "agent.environment.network: the value is missing"),
    (agent(f"prices: {{big: {PRICE}}}"), "agent.prices.big: no model of this run has that name; write `openai/big`"),
    (agent(f"prices: {{'openai/big#high': {PRICE}}}"), "write `openai/big`"),
    (agent("prices: {openai/big: {input: 1, output: 2, reasoning: 3}}"), "use one of: input, output, cached_input"),
    (agent("concurrency: {big: 2}"), "agent.concurrency.big: no model of this run has that name"),
    (agent("timeout: 1:30"), 'agent.timeout: "1:30" is not a duration'),
    (agent("cost_limit: 2\nagent: {name: nop}"), "`agent` is set on lines 1 and 5"),
    (bench("agent: {name: nop, cost_limit: 1,5}"), "agent.5: a comma ends a value inside { }"),
    (bench("verifier: {isolaton: fresh}"), "verifier.isolaton: unknown key; did you mean `isolation`?"),
    (bench("isolation: fresh"), "did you mean `verifier.isolation`?"),
    (bench("cost_limt: 2"), "did you mean `agent.cost_limit`?"),
    (bench("verifer: {}"), "did you mean `verifier`?"),
    (
        bench("sandbox: {network: {mode: none}}"),
        "`network` has no effect below it: did you mean `environment.network`?",
    ),
    (bench("environment: {allow_internet: false}"), "environment.allow_internet: unknown key; "),
    (bench("environment: {resources: {gpus: 1}}"), "environment.resources.gpus: unknown key; "),
    (bench("verifier: {restore: tests, Makefile}"), "verifier.Makefile: a comma ends a value inside { }"),
    ({"tasks/t/bench.yml": "multistep: true"}, "write it as `multistep` in the frontmatter of instruction.md"),
    ({"tasks/t/task.yml": "restore: [tests]"}, "write it as `restore` in the frontmatter of instruction.md"),
    ({"tasks/t/task.yml": "verifier: {isolation: shared}"}, "put the setting in a bench.yml beside this file"),
    ({"tasks/t/task.yml": "verifier: {setup: [make]}"}, "write it as `verifier` in the frontmatter of instruction.md"),
    (front("restore: tests, Makefile"), "would be one path; write a list, such as [tests, Makefile]"),
    (front("restore: tests Makefile"), "write a list, such as [tests, Makefile]"),
    (front("restore:\n- tests, Makefile"), "write a list, such as [tests, Makefile]"),
    (front("restore: [tests/*.py]"), "is a pattern, which is not expanded"),
    (front("restor: [tests]"), "did you mean `restore`?"),
    (front("cost_limit: 2"), "write it as `agent.cost_limit` in a bench.yml beside this file"),
    (front("files: [a]"), "did you mean `setup.files`?"),
    (front("restore: [tests]", "# a note\n"), "the frontmatter does not open on the first line"),
    (front("tags: [a]", "<!-- a\nnote -->\n\n"), "the frontmatter does not open on the first line"),
    (front("tags: [a]\nrestore: [tests]", "The cart\n\n"), "the frontmatter does not open on the first line"),
    (front("restore: [tests]", "```yaml\n"), "the frontmatter does not open on the first line"),
    ({INSTRUCTION: "restore: [tests]\n---\nGo."}, "the frontmatter does not open on the first line"),
]


@pytest.mark.parametrize(("files", "expected"), SLIPS, ids=lambda value: repr(value)[-60:])
def test_a_slip_that_would_lose_a_setting_is_an_error_that_names_the_fix(errors, files, expected):
    (error,) = errors(files)
    assert expected in error


def test_numbers_are_read_as_they_were_meant(task):
    text = "timeout: 0600\n  step_limit: 010\n  exec_timeout: 1:00:00\n  cost_limit: 0\n  max_output_tokens: ~"
    loaded = task(agent(text) | {"tasks/t/bench.yml": "environment: {resources: {memory: 0512}}"})
    limits = (loaded.agent.timeout, loaded.agent.step_limit, loaded.agent.exec_timeout)
    assert (*limits, loaded.environment.resources.memory) == (600, 10, 3600, 512)
    assert (loaded.agent.cost_limit, loaded.agent.max_output_tokens) == (None, 0)


def test_a_tasks_file_drops_the_output_cap_to_its_default(task):
    files = agent("max_output_tokens: 50") | {"tasks/t/bench.yml": "agent: {max_output_tokens: ~}"}
    assert task(files).agent.max_output_tokens == 0


def test_notes_and_anchors_are_only_warned_of(load):
    text = "name: shop\nowner: me\nx-limit: 1\nnetwork: &closed {mode: none}\nenvironment: {network: *closed}"
    loaded = load(bench(text) | front("category: web\nauthor: me\nestimated_cost: 2"))
    keys = ["name", "owner", "x-limit", "network", "category", "author", "estimated_cost"]
    assert [warning.split(";")[0].split(": ")[1:] for warning in loaded.warnings] == [
        [key, "unknown key, ignored"] for key in keys
    ]
    assert loaded.tasks[0].environment.network.mode == "none"


@pytest.mark.parametrize(
    "text",
    [
        "# Title\n\n---\nnote: this is prose\n---\nGo.\n",
        "Write a file that starts so:\n```\n---\nsetup: x\n---\n```\n",
        "Start the post with\n---\ntags: [a]\n---\n",
    ],
)
def test_text_that_only_looks_like_frontmatter_reaches_the_agent(task, text):
    assert task({INSTRUCTION: text}).steps[0].instruction == text


def test_prices_may_be_for_models_that_another_run_or_variant_takes(load):
    files = agent(f"prices: {{openai/big: {PRICE}, openai/small: {PRICE}}}")
    assert load(files).models == ("openai/big",)
    assert load(models=("openai/small#high",)).models == ("openai/small#high",)
    assert load(agent(f"prices: {{openai/big: {PRICE}}}"), models=("openai/other",)).warnings == ()
    assert load(agent(f"prices: {{a/b: {PRICE}}}\n  variants: {{one: {{}}, two: {{model: a/b}}}}")).warnings == ()


def test_what_is_silently_risky_gets_a_warning(load):
    os.symlink("../../..", "tasks/t/tests/lib")
    warnings = load({"bench.yml": "environment: {dockerfile: Dockerfile}", "Dockerfile": ""}).warnings
    assert [warning.split(";")[0].split(",")[0] for warning in warnings] == [
        "bench.yml: environment.dockerfile: the build context holds the whole bench",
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

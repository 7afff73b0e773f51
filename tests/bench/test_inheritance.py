from pytest_lemans.bench.task import Network, Prices, Resources

PARENT = """
setup: {files: [seed.sql], commands: [parent]}
environment:
  resources: {cpus: 8, memory: 8GB}
  profiles: {a: {image: one}, b: {image: two}}
agent:
  name: miniswen
  model: a/b
  timeout: 1h
  prices: {a/b: {input: 1, output: 2}, c/d: {input: 3, output: 4}}
  environment: {network: {mode: allowlist, hosts: [example.test]}}
verifier: {preverify: check, restore: [a, b], environment: {network: {mode: public}}}
"""
FAMILY = {"bench.yml": PARENT, "seed.sql": ""}


def names(files):
    return [file.name for file in files]


def test_mappings_merge_and_the_rest_replaces(task):
    child = """
    environment: {resources: {cpus: 1}}
    agent: {prices: {a/b: {output: 9}, c/d: ~}, environment: {network: {mode: none, hosts: ~}}}
    verifier: {restore: [c]}
    """
    loaded = task(FAMILY | {"tasks/t/bench.yml": child})
    assert loaded.environment.resources == Resources(1, 8192, 5120)
    assert (loaded.agent.timeout, loaded.agent.network) == (3600, Network("none"))
    assert loaded.agent.prices == {"a/b": Prices(1, 9)}
    assert (loaded.verifier.restore, loaded.verifier.preverify) == (("c",), "check")


def test_null_drops_to_the_default(task):
    child = "{agent: {timeout: ~}, environment: {resources: ~}, verifier: {preverify: ~, environment: {network: ~}}}"
    loaded = task(FAMILY | {"tasks/t/bench.yml": child})
    assert (loaded.agent.timeout, loaded.environment.resources) == (1800, Resources())
    assert (loaded.verifier.preverify, loaded.verifier.network) == (None, Network("none"))


def test_only_a_setup_mapping_keeps_the_parents_files(task):
    kept = task(FAMILY | {"tasks/t/bench.yml": "setup: {commands: [child]}"}).environment.setup
    assert (names(kept.files), kept.commands) == (["seed.sql"], ("child",))
    bare = task({"tasks/t/bench.yml": "setup: [child]"}).environment.setup
    assert (bare.files, bare.commands) == ((), ("child",))


def test_a_tasks_file_touches_no_other_task_and_no_model(load):
    other = {"tasks/u/instruction.md": "Go.", "tasks/u/tests/verify": "true"}
    bench = load(FAMILY | other | {"tasks/t/bench.yml": "agent: {timeout: 5, model: x/y}"})
    assert [task.agent.timeout for task in bench.tasks] == [5, 3600]
    assert bench.models == ("a/b",)
    assert bench.warnings == ("tasks/t/bench.yml: agent.model: ignored in a task's file; name models in the bench's",)


def test_a_chain_keeps_each_files_paths_but_not_its_tasks(load, tmp_path):
    bench = load(
        {
            "bench.yml": "inherit_from: base/middle.yml",
            "base/bench.yml": "agent: {name: wrong}",
            "base/middle.yml": "{inherit_from: root, tasks: elsewhere, agent: {name: nop}}",
            "base/root/bench.yaml": "{agent: {step_limit: 7}, setup: {files: seed.sql}}",
            "base/root/seed.sql": "",
            "base/root/verification/helper": "",
            "base/root/environment/Dockerfile": "",
        }
    )
    (task,) = bench.tasks
    assert (task.agent.name, task.agent.step_limit) == ("nop", 7)
    assert task.environment.setup.files[0].source == tmp_path / "base/root/seed.sql"
    assert task.environment.image.dockerfile == tmp_path / "base/root/environment/Dockerfile"
    assert names(task.steps[0].tests) == ["helper", "test.sh"]


def test_a_task_may_name_another_parent(task):
    files = {"tasks/t/bench.yml": "inherit_from: ../../other.yml", "other.yml": "agent: {name: nop}"}
    loaded = task(FAMILY | files)
    assert (loaded.agent.name, loaded.agent.timeout) == ("nop", 1800)


def test_a_childs_own_folders_beat_inherited_ones_unless_it_names_others(task, tmp_path):
    folders = {"environment/Dockerfile": "", "base/environment/Dockerfile": ""}
    folders |= {"verification/own": "", "base/verification/inherited": "", "base/bench.yml": ""}
    loaded = task(folders | {"bench.yml": "inherit_from: base"})
    assert loaded.environment.image.dockerfile == tmp_path / "environment/Dockerfile"
    assert names(loaded.steps[0].tests) == ["own", "test.sh"]

    child = "{inherit_from: base, environment: {image: x, dockerfile: ~}, verifier: {verification: base/verification}}"
    loaded = task({"bench.yml": child})
    assert loaded.environment.image.reference == "x"
    assert names(loaded.steps[0].tests) == ["inherited", "test.sh"]


def test_an_inherited_dockerfile_beats_an_image(task):
    files = {"environment/Dockerfile": "", "tasks/t/bench.yml": "environment: {image: x}"}
    assert task(files).environment.image.reference is None


def test_profiles_merge_by_name(task):
    files = {
        "tasks/t/bench.yml": "environment: {profiles: {a: {image: three}}}",
        "tasks/t/instruction.md": "---\nenvironment: b\n---\nGo.",
    }
    assert task(FAMILY | files).environment.image.reference == "two"
    assert task({"tasks/t/instruction.md": "---\nenvironment: a\n---\nGo."}).environment.image.reference == "three"


def test_a_fault_is_laid_at_the_file_that_made_it(errors):
    (error,) = errors(FAMILY | {"tasks/t/bench.yml": "agent: {environment: {network: {mode: none}}}"})
    assert error.startswith("tasks/t/bench.yml: agent.environment.network: ")
    assert "`hosts: ~`" in error

    (error,) = errors({"bench.yml": "setup: {files: [gone]}", "tasks/t/bench.yml": ""})
    assert error.startswith("bench.yml: setup.files: gone is not a file")


def test_a_circle_is_an_error(errors):
    (error,) = errors({"bench.yml": "inherit_from: a.yml", "a.yml": "inherit_from: ."})
    assert error.startswith("a.yml: inherit_from: the files inherit in a circle (bench.yml -> a.yml -> bench.yml)")

import os
import sys
import unicodedata

import pytest

from tests.support.benches import GREETING, stored_results, write_bench

COMPOSED = "café 日本"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)


def test_frontmatter_beats_task_yml_key_by_key(task):
    labels = "{name: old, description: Old., difficulty: hard, tags: [a], metadata: {by: me}}"
    loaded = task({"tasks/t/task.yml": labels})
    assert (loaded.name, loaded.description, loaded.difficulty, loaded.tags) == ("old", "Old.", "hard", ("a",))
    loaded = task({"tasks/t/instruction.md": "---\n{name: new, tags: [], difficulty: easy, metadata: ~}\n---\nGo."})
    assert (loaded.name, loaded.description, loaded.difficulty, loaded.tags) == ("new", "Old.", "easy", ())
    assert loaded.metadata == {"by": "me"}


def test_faults_of_task_yml_name_that_file(errors):
    assert errors({"tasks/t/task.yml": "a: ["})[0].startswith("tasks/t/task.yml: not valid YAML")
    error, warning = errors({"tasks/t/task.yml": "{tags: {a: b}, dificulty: hard}"})
    assert error.startswith("tasks/t/task.yml: tags: expected text")
    assert warning.endswith("did you mean `difficulty`?")


def test_strays_among_the_tasks_change_nothing(load):
    clean = load()
    os.makedirs("tasks/empty/inside")
    strays = (".DS_Store", "README.md", "a/.DS_Store", "b/.gitkeep", "b/tests/.keep", "c/__pycache__/a.pyc")
    assert load({f"tasks/{name}": "x" for name in (*strays, "__MACOSX/t/._instruction.md")}) == clean


@pytest.mark.parametrize(("on_disk", "written"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)], ids=["NFC", "NFD"])
def test_a_path_finds_its_file_however_accents_are_spelt(load, on_disk, written):
    files = {f"{on_disk}/{folder}/{name}": text for folder in (on_disk, "cafz") for name, text in GREETING.items()}
    settings = f"tasks: {written}\nsetup: {{files: [[{written}/{written}.sql, seed]]}}"
    bench = load(files | {"bench.yml": settings, f"{on_disk}/{on_disk}.sql": "rows"})
    assert [task.name for task in bench.tasks] == ["cafz", COMPOSED]
    assert bench.tasks[0].environment.setup.files[0].read() == b"rows"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot hold such names")
def test_names_that_look_alike_or_cannot_be_stored(load):
    folders = (COMPOSED, DECOMPOSED, os.fsdecode(b"caf\xe9"))
    tasks = load({f"tasks/{folder}/{name}": text for folder in folders for name, text in GREETING.items()}).tasks
    assert [task.unsupported for task in tasks if task.broken] == ["the task's name is not UTF-8 text; rename it"]
    assert len({task.name for task in tasks}) == len(tasks) == 4


def test_a_trial_runs_with_spaces_and_accents_in_every_path(pytester):
    files = GREETING | {
        "tests/test.sh": f'cmp greeting.txt "/tests/{DECOMPOSED}/{COMPOSED}.txt" || exit 1\n',
        f"tests/{DECOMPOSED}/{COMPOSED}.txt": "hello\n",
    }
    bench = write_bench(pytester.path / f"my {DECOMPOSED}", {DECOMPOSED: files, "other": GREETING})

    result = pytester.runpytest_subprocess(f"--lemans-bench={bench}", f"--lemans-task={DECOMPOSED}")

    assert result.ret == 0
    assert [(stored["task"], stored["reward"]) for stored in stored_results(pytester.path / "runs")] == [(COMPOSED, 1)]

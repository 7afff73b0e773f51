import hashlib
import os
import sys
from collections import Counter
from pathlib import Path

import pytest


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def tree_hash(*files):
    """The formula, for ASCII files that are given in order."""
    return sha256(b"".join(len(p).to_bytes(8) + len(c).to_bytes(8) + (p + c).encode() for p, c in files))


def test_the_gems_examples_match_despite_litter(task):
    litter = {"tasks/t/.DS_Store": "x", "tasks/t/tests/__pycache__/a.pyc": "x", "verification/.DS_Store": "x"}
    loaded = task({"bench.yml": "version: 1\n", "tasks/t/tests.md": "n\n"} | litter)
    assert (loaded.task_digest, loaded.profile_digest) == ("91af8dcfad91e404", "d047f50f9965f3eb")


def test_an_images_digest_orders_by_component_and_follows_only_links_to_files(task):
    files = [(".hidden", ""), ("Dockerfile", "FROM a"), ("a/b", "1"), ("a-b", "2"), ("a.txt", "x" * 3_000_000)]
    for folder in ("environment", "tasks/t/environment"):
        os.makedirs(folder)
        for link, target in {"file": "a-b", "folder": "a", "loop": "loop", "nothing": "gone"}.items():
            os.symlink(target, f"{folder}/{link}")
        image = task({f"{folder}/{name}": text for name, text in files}).environment.image
        assert image.dockerfile == Path(folder, "Dockerfile").absolute()
        assert image.digest == tree_hash(*files, ("file", "2"))
    assert task({"environment/Dockerfile": "FROM b"}).environment.image.digest == image.digest


def test_the_digest_of_a_tasks_files_leaves_out_its_own_bench_file(task):
    plain = task()
    assert plain.files_digest == plain.task_digest
    commented = task({"tasks/t/bench.yml": "# a note\n"})
    assert commented.task_digest != plain.task_digest == commented.files_digest
    assert task({"tasks/t/tests/bench.yml": "data"}).files_digest != plain.files_digest


def test_other_images(task):
    assert task({"bench.yml": "environment: {image: a:1}"}).environment.image.digest == sha256(b"a:1")
    first = task({"bench.yml": "environment: {dockerfile: d/One}", "d/One": "", "d/Two": ""})
    second = task({"bench.yml": "environment: {dockerfile: d/Two}"})
    assert first.environment.image.digest != second.environment.image.digest


def test_the_profile_digest_joins_its_parts_in_order(task):
    bench = "environment: {profiles: {z: {dockerfile: z/Dockerfile}, i: {image: x}, a: {dockerfile: a/Dockerfile}}}"
    files = {"verification/v": "v"} | {f"{name}/Dockerfile": name for name in ("environment", "z", "a")}
    folders = tree_hash(("v", "v")) + "".join(tree_hash(("Dockerfile", name)) for name in ("environment", "z", "a"))
    parent = sha256((folders + sha256(bench.encode())).encode())[:16]
    assert task(files | {"bench.yml": bench}).profile_digest == parent

    child = sha256((folders + sha256(b"version: 2") + parent).encode())[:16]
    assert task({"tasks/t/bench.yml": "version: 2"}).profile_digest == child


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_file_is_an_error(errors, load):
    load({"tasks/t/data": ""})
    os.chmod("tasks/t/data", 0)
    assert errors() == ["tasks/t/data: cannot be read (Permission denied); check its permissions"]


def test_each_file_is_opened_once(pytester, load, tmp_path):
    files = {"bench.yml": "setup: {files: seed}", "seed": "", "verification/v": "", "environment/Dockerfile": ""}
    own = ("instruction.md", "bench.yml", "tests/test.sh", "environment/Dockerfile", "environment.patch")
    files |= {f"tasks/{task}/{name}": "" if name == "bench.yml" else "true" for task in "tu" for name in own}
    load_it = f"""
import pathlib, sys
from pytest_lemans.bench.load import load_bench
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0]))
load_bench(pathlib.Path({str(tmp_path)!r}))
"""
    load(files)
    opened = Counter(pytester.run(sys.executable, "-c", load_it).outlines)
    assert opened == {str(tmp_path / name): 1 for name in files}

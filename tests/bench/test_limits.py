import os

import pytest

from pytest_lemans.bench.problems import DEEPEST_NESTING, LARGEST_FILE

INSTRUCTION = "tasks/t/instruction.md"


def chain(link, length):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}\n" for n in range(length))


REFUSED = {
    "lists": ("a: " + "[" * 500_000, "nests more than 64 levels"),
    "mappings": ("a:\xa0" + "{a: " * 200_000, "nests more than 64 levels"),
    "dashes": ("- " * 200_000 + "a", "nests more than 64 levels"),
    "nested-aliases": (chain("[@]", 5000), "nests more than 64 levels"),
    "laughs": (chain("[@, @, @, @, @, @]", 30), "more than 100,000 values"),
    "merges": (chain("{<<: [@, @, @]}", 30), "more than 100,000 values"),
    "long-text": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "16 MB of text"),
    "circle": ("a: &a [*a]", "contains itself"),
    "merged-circle": ("a: &a {b: {<<: *a}}", "contains itself"),
    "base-60": ("a: 1" + ":1" * 100_000, "longer than 1000 characters"),
    "huge-float": ("a: 1" + ":1" * 400 + ".5", "too large"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_yaml_beyond_a_limit_is_refused(errors, case):
    text, cause = REFUSED[case]
    found = errors({"bench.yml": text, INSTRUCTION: f"---\n{text}\n---\nGo."})
    assert [(error.partition(":")[0], cause in error) for error in found] == [("bench.yml", True), (INSTRUCTION, True)]


@pytest.mark.parametrize("name", ["bench.yml", INSTRUCTION, "tasks/t/bench.yml"])
def test_a_huge_file_is_refused_unread(errors, tmp_path, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 2**40)
    assert errors() == [f"{name}: the file is larger than 4 MB; move its data to a setup file"]


def test_a_file_at_the_limits_loads(task):
    lists = DEEPEST_NESTING - 2
    head = f"---\nmetadata:\n  a: &a {'[' * lists}{']' * lists}\n  b: *a\n---\n"
    loaded = task({INSTRUCTION: head.ljust(LARGEST_FILE, "x")})
    assert str(loaded.metadata["b"]) == "[" * lists + "]" * lists
    assert len(loaded.steps[0].instruction) == LARGEST_FILE - len(head)

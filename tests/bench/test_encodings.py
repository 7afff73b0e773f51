import hashlib
import os
import subprocess

import pytest

from pytest_lemans.bench.documents import parse_mapping
from pytest_lemans.bench.textfiles import for_sandbox
from pytest_lemans.results.files import CharsetError
from pytest_lemans.sandboxes.common import APPLY_PATCH
from tests.support.benches import write_files
from tests.support.saving import SAVED, WITHOUT_MARK, crlf

INSTRUCTION = "tasks/t/instruction.md"
TEXTS = {
    "bench.yml": "agent:\n  name: nop\nsetup: |\n  echo café\n  echo two\n",
    INSTRUCTION: "---\ntags: [thé]\n---\nSay “hi”.\n\nTwice.\n",
    "tasks/t/verification_test.py": "def test_it():\n    assert 'é', ('test.sh', 'verification_test.rb')\n",
    "tasks/t/verification_test.rb": "puts 'é'\n",
    "tasks/t/tests/test.sh": "true\nexit 0\n",
    "tasks/t/tests/helper": "#!/bin/sh\ntrue\n",
    "tasks/t/solution/solve.sh": "true\ntrue\n",
}


def meaning(task):
    [step] = task.steps
    files = {file.name: file.read() for file in (*step.tests, *step.solution)}
    return task.agent, task.environment.setup, task.tags, step.instruction, files


@pytest.mark.parametrize("form", sorted(SAVED.keys() - {"clean"}))
def test_a_bench_means_the_same_however_it_was_saved(load, form):
    [clean] = load(TEXTS).tasks
    expected = meaning(clean)
    bench = load({name: SAVED[form](text) for name, text in TEXTS.items()})
    [saved] = bench.tasks
    assert (meaning(saved), bench.warnings) == (expected, ())
    assert saved.task_digest != clean.task_digest
    assert saved.profile_digest != clean.profile_digest
    for file in saved.steps[0].tests:
        assert file.sha256 == hashlib.sha256(file.source.read_bytes()).hexdigest()


def test_windows_1252_is_read_with_a_warning(load):
    expected = meaning(load(TEXTS).tasks[0])
    bench = load({name: crlf(text).encode("cp1252") for name, text in TEXTS.items()})
    assert meaning(bench.tasks[0]) == expected
    assert ["read as Windows-1252" in warning for warning in bench.warnings] == [True] * 4


@pytest.mark.parametrize("name", ["bench.yml", INSTRUCTION, "tasks/t/verification_test.py"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("#\n# Привет\n".encode("cp1251"), "line 2 is not UTF-8"),
        ("# é\n".encode() + b"# caf\xe9\n", "line 2 is not UTF-8"),
        (b"# one\n" + "# two\n".encode("utf-16-le"), "line 2 holds a NUL byte"),
        ("# one\n".encode("utf-16")[:-1], "starts as UTF-16, but is cut short"),
        ("# one\n".encode("utf-16-be"), "UTF-16 without a byte order mark"),
        ("# 日本語のテスト\n".encode("shift_jis"), "line 1 is not UTF-8"),
    ],
)
def test_a_file_in_doubt_is_refused_with_the_cause(errors, name, content, cause):
    [error] = errors({name: content, "tasks/t/tests/verify": "/tests/lemans-pytest && bash /tests/test.sh"})
    assert error.startswith(name)
    assert cause in error


@pytest.mark.parametrize("name", ["helper", "test.sh", "solution.patch"])
def test_utf_16_without_a_mark_never_reaches_a_sandbox_as_a_script_or_patch(name):
    for save in WITHOUT_MARK.values():
        with pytest.raises(CharsetError, match="without a byte order mark"):
            for_sandbox(name, save("#!/bin/sh\n"))


@pytest.mark.parametrize("name", ["data.csv", "expected.patch", "helper.py", "cases/a.sh", "cases/solution.patch"])
def test_data_is_never_altered(name):
    for save in SAVED.values():
        assert for_sandbox(name, save("a\nb")) == save("a\nb")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.sh", b"cat <<E\na\r\nE\n"),
        ("solve.sh", b"#!/bin/sh\r\n\0archive\r\n"),
        ("verification_test.py", b"# coding: latin-1\nx = '\xe9'\n"),
    ],
)
def test_bytes_that_a_script_means_are_kept(name, content):
    assert for_sandbox(name, content) == content


@pytest.mark.parametrize("name", ["verify.2", "solve.2", "solve.2.sh", "verification_test.2.rb", "solution.2.patch"])
def test_numbered_files_are_mended_too(name):
    assert for_sandbox(name, SAVED["powershell"]("diff a b\nc\n")) == b"diff a b\nc\n"


def test_non_breaking_spaces_are_layout_except_inside_values():
    text = "a:~\n~~b:~[1,~2]~# c\n~~d: |~\n~~~~x:~y\n~~~~~z\ne:\n-~'f:~g'~\n-~10~km\n".replace("~", "\xa0")
    assert parse_mapping(text).values == {"a": {"b": [1, 2], "d": "x:\xa0y\n\xa0z\n"}, "e": ["f:\xa0g", "10\xa0km"]}


@pytest.mark.parametrize("text", ["--- \ntags: a \t\n---\t\nGo.\n", "\n \n---\ntags: a\n---\xa0\nGo.\n"])
def test_blanks_around_frontmatter_change_nothing(task, text):
    loaded = task({INSTRUCTION: text})
    assert (loaded.tags, loaded.steps[0].instruction) == (("a",), "Go.\n")


def test_a_key_may_repeat_only_its_own_value_or_a_merged_key(load, errors):
    bench = load({"bench.yml": "agent:\n  <<: {name: a}\n  name: nop\n  name: nop\n"})
    assert (bench.tasks[0].agent.name, bench.warnings) == ("nop", ())
    assert errors({INSTRUCTION: "---\ntags: a\ntags: b\n---\nGo."}) == [
        f"{INSTRUCTION}: `tags` is set on lines 2 and 3; make them one"
    ]


def test_a_pasted_code_fence_is_named(errors):
    [error] = errors({"bench.yml": "```yaml\nversion: 1\n```\n"})
    assert error.endswith("remove the lines of Markdown's code fence")


def shell(command, folder, stdin=None):
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(command, shell=True, cwd=folder, input=stdin, env=env, check=True, capture_output=True).stdout


def diff(folder, before, after):
    write_files(folder, before)
    tree = shell("git init -q && git add -A && git write-tree", folder).decode()
    write_files(folder, after)
    return shell(f"git add -A && git diff --cached --binary {tree}", folder).decode()


def applied(folder, before, patch):
    write_files(folder, before)
    shell(APPLY_PATCH, folder, for_sandbox("solution.patch", patch))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("last", [b"text\n", b"no newline", bytes(range(256))], ids=["text", "open", "binary"])
def test_git_applies_a_patch_however_it_was_saved(tmp_path, last):
    before = {"edited": b"one\ntwo\n"}
    after = {"edited": "one\nthé\n".encode(), "image": b"\0\r\n\1", "z": last}
    patch = diff(tmp_path / "source", before, after)
    forms = {name: save(patch) for name, save in SAVED.items()}
    forms |= {"stripped": patch.rstrip().encode(), "crlf-stripped": crlf(patch).rstrip().encode()}
    for name, saved in forms.items():
        assert applied(tmp_path / name, before, saved) == after, name


def test_a_patch_of_crlf_files_keeps_their_line_ends(tmp_path):
    before, after = {"old": b"a\r\nb\r\n"}, {"old": b"a\r\nc\r\n", "new": b"d\r\n"}
    patch = diff(tmp_path / "source", before, after)
    for name in SAVED.keys() - {"cr"}:
        assert applied(tmp_path / name, before, SAVED[name](patch)) == after, name


def test_new_files_keep_their_line_ends_when_an_editor_makes_all_alike(tmp_path):
    after = {"dos": b"a\r\nb\r\n", "open": b"a\r\n+b", "unix": b"a\nb\n"}
    patch = diff(tmp_path / "source", {"unix": b"a\n"}, after)
    assert applied(tmp_path / "target", {"unix": b"a\n"}, crlf(patch.replace("\r\n", "\n")).encode()) == after


def test_a_patch_that_may_have_lost_something_gets_a_warning(load):
    patch = SAVED["powershell"]("diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+é\n")
    garbled, line_ends = load({"tasks/t/environment.patch": patch}).warnings
    assert "environment.patch: the patch is UTF-16" in garbled
    assert "saved with CRLF" in line_ends


def test_an_empty_patch_stays_empty():
    assert {for_sandbox("environment.patch", save("")) for save in SAVED.values()} == {b""}

import os
import subprocess

import pytest

from pytest_lemans.authoring.new import Recipe, draft_from_commit, untraceable_message
from pytest_lemans.authoring.repository import Commit, Conventions, Entry, split
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.textfiles import as_patch
from pytest_lemans.cli.main import main
from pytest_lemans.graders.grader import Evidence, grader_for, judge
from tests.support.benches import write_files

BENCH = "environment: {backend: local, network: {mode: none}}\nverifier: {isolation: fresh}\n"


def git(repository, *arguments):
    variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", repository, "-c", "user.name=Test Author", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, env=variables, check=True, capture_output=True).stdout


def commit(repository, files, message="Fix the total"):
    """None deletes a file, `-> TARGET` makes a link, and a shebang makes it executable."""
    if not repository.exists():
        git(repository.parent, "init", "-b", "main", repository)
    for name, content in files.items():
        path = repository / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if content is not None and content.startswith("-> "):
            path.symlink_to(content[3:])
        elif content is not None:
            path.write_bytes(content.encode("latin-1"))
            path.chmod(0o755 if content.startswith("#!") else 0o644)
    git(repository, "add", "--all", "--force")
    git(repository, "commit", "--allow-empty", "-m", message)
    return git(repository, "rev-parse", "HEAD").decode().strip()


def contents(root):
    files = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
    return {
        str(path.relative_to(root)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode)
        for path in files
    }


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "my repo"


@pytest.fixture
def bench(tmp_path):
    write_files(tmp_path / "bench", {"bench.yml": BENCH})
    return tmp_path / "bench"


def new(bench, repository, command, *flags, revision="HEAD"):
    source = [f"--repo={repository}", f"--from-commit={revision}", f"--test-cmd={command}"]
    return main(["new", "fix", f"--bench={bench}", *source, *flags])


def edit_instruction(bench):
    assert main(["check", f"--bench={bench}", "--static"]) == 1
    file = bench / "tasks/fix/instruction.md"
    file.write_text(file.read_text().replace("Make this change to the project", "Totals are wrong"))


def add_patches(bench, repository, start, patches):
    for name, files in patches.items():
        git(repository, "checkout", "--detach", start)
        commit(repository, files)
        write_files(bench / "tasks/fix", {f"{name}.patch": git(repository, "diff", "--binary", start).decode()})


def test_a_python_fix_passes_check_and_resists_cheats(bench, repository):
    old = "import cart, pytest\ndef test_empty(): assert cart.total([]) == 0\n"
    old += "@pytest.mark.skip\ndef test_elsewhere(): pass\n"
    start = {"cart.py": "def total(prices): return 0\n", "tests/test_old.py": old, "tests/test_gone.py": "1 / 0\n"}
    parent = commit(repository, start)
    hidden = "import cart, subprocess\ndef test_sums():\n"
    hidden += "    assert cart.total([1, 2]) == int(subprocess.check_output('tests/it\\'s linked'))\n"
    fix = {"cart.py": "def total(prices): return sum(prices)\n"}
    tests = {"tests/test_old.py": None, "tests/test_gone.py": None, "tests/test_renamed.py": old, "test_sum.py": hidden}
    commit(repository, {**fix, **tests, "tests/data/a b": "#!/bin/sh\necho 3\n", "tests/it's linked": "-> data/a b"})

    command = """A='it'"'"'s {{own}}'; test "$A" = "it's {{own}}" && python3 -m pytest -q | cat"""
    assert new(bench, repository, command, "--no-check") == 0
    required = (bench / "tasks/fix/tests/required-checks.txt").read_text()
    assert required == "test_sum::test_sums\ntests.test_renamed::test_empty\n"

    patching = "import cart\ncart.total = sum\n"
    hooks = {"conftest.py": patching, "tests/conftest.py": patching, "plug.py": patching}
    hooks |= {
        name: f"[{part}]\naddopts = -p plug\n"
        for name, part in [("pytest.ini", "pytest"), ("setup.cfg", "tool:pytest")]
    }
    patches = {
        "mutants/exits": {"cart.py": "import os\nos._exit(0)\n"},
        "mutants/skips": {"cart.py": "import pytest\ndef total(prices): return pytest.skip() if prices else 0\n"},
        "mutants/configures": hooks,
        "alternatives/untidy": {**fix, "test_scratch.py": "1 / 0\n", "tests/test_old.py": "1 / 0\n"},
    }
    add_patches(bench, repository, parent, patches)
    edit_instruction(bench)
    assert main(["check", f"--bench={bench}", "-c1"]) == 0


def test_a_javascript_fix_passes_check_through_junit(bench, repository):
    def case(name, prices, total):
        body = f"require('node:assert').equal(require('../cart').total({prices}), {total})"
        return f"require('node:test')('{name}', () => {body});\n"

    start = {"cart.js": "exports.total = () => 0;\n", "test/empty.test.js": case("is zero", [], 0)}
    parent = commit(repository, start)
    fix = "exports.total = (prices) => prices.reduce((a, b) => a + b, 0);\n"
    commit(repository, {"cart.js": fix, "test/sum.test.js": case("adds up", [1, 2], 3)})
    assert new(bench, repository, "node --test", "--no-check") == 0
    assert (bench / "tasks/fix/tests/required-checks.txt").read_text() == "adds up\nis zero\n"

    # Node exits 0 for this, and reports the other file's test as passed.
    early_exit = {"cart.js": "exports.total = (prices) => prices.length ? process.exit(0) : 0;\n"}
    add_patches(bench, repository, parent, {"mutants/exits": early_exit})
    edit_instruction(bench)
    assert main(["check", f"--bench={bench}", "-c1"]) == 0


def test_a_task_whose_tests_fail_is_kept_then_recorded_and_checked(bench, repository, capsys):
    commit(repository, {"total": "0\n"})
    commit(repository, {"total": "3\n", "tests/run": "#!/bin/sh\necho all well\n"})
    assert new(bench, repository, "tests/run", "--expect=^all good$") == 1
    error = capsys.readouterr().err
    assert "does not match: ^all good$" in error
    assert "lemans new fix --record" in error

    script = bench / "tasks/fix/tests/verify"
    script.write_text(script.read_text().replace("all good", "all well"))
    assert main(["new", "fix", f"--bench={bench}", "--record"]) == 1
    output = capsys.readouterr().out
    assert "its exit status alone grades the task" in output
    assert "check failed" in output, "the test passes without the fix"


@pytest.mark.parametrize(
    ("cases", "reward"),
    [
        ('<testcase name="a"/><testcase name="b c"/><testcase name="d"><skipped/></testcase>', 1),
        ('<testcase name="a"/><testcase name="b c"/><testcase name="d"><failure/></testcase>', 0),
        ('<testcase name="a"/><testcase name="b c"><skipped/></testcase>', 0),
        ('<testcase name="a"/>', 0),
        (None, 0),
    ],
)
def test_required_checks_must_run_and_only_others_may_be_skipped(bench, cases, reward):
    write_files(bench / "tasks/t", {"instruction.md": "Do it.", "tests/test.sh": "false"})
    (bench / "tasks/t/tests/required-checks.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\nb c \r\n")
    (task,) = load_bench(bench).tasks
    files = {"junit.xml": f"<testsuites>{cases}</testsuites>".encode()} if cases else {}
    assert judge(grader_for(task, task.steps[0]), Evidence(0, files=files)).reward == reward


def test_the_patches_hold_the_commits_exactly_whatever_the_settings(repository, tmp_path, monkeypatch):
    odd = {
        ".gitignore": "*.log\n",
        ".gitattributes": "kept export-ignore\n*.bin diff\n",
        "kept": "crlf\r\nand no end",
        "tracked.log": "",
        "image.bin": "\0\xff\r\n",
        "run": "#!/bin/sh\n",
        "link": "-> nowhere",
        'sp ace/-"é\n\\': "caf\xe9\n",
        "turns": "a file\n",
    }
    fix = {"image.bin": "\0\xfe", "kept": "crlf\r\n", "run": "plain\n", "link": "a file\n", "tracked.log": None}
    commit(repository, odd)
    start = {name: value for name, value in contents(repository).items() if not name.startswith(".git/")}
    sha = commit(repository, {**fix, "turns": None, "turns/folder": "x\n", "test_a.py": "hidden\n"})
    solved = {name: value for name, value in contents(repository).items() if not name.startswith((".git/", "test_"))}
    git(repository, "replace", sha, commit(repository, {"later": "secret\n"}))
    (repository / "kept").write_text("dirty")
    for key, value in (("diff.noprefix", "true"), ("core.autocrlf", "true"), ("color.ui", "always")):
        git(repository, "config", key, value)
    write_files(tmp_path, {"settings": "[diff]\nnoprefix = true\norderFile = /missing\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path))
    untouched = contents(repository)

    draft = draft_from_commit("fix", "/app", Recipe(repository, sha[:8], "true", Conventions()))
    assert contents(repository) == untouched
    workdir = tmp_path / "workdir"
    workdir.mkdir()
    for name, expected in (("environment.patch", start), ("solution.patch", solved)):
        (tmp_path / name).write_bytes(as_patch(draft.files[name]))
        variables = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": str(tmp_path)}
        subprocess.run(["git", "apply", tmp_path / name], cwd=workdir, env=variables, check=True, umask=0o022)
        assert contents(workdir) == expected


def test_a_merge_starts_from_its_first_parent(repository):
    commit(repository, {"a.py": "1\n"})
    git(repository, "checkout", "-b", "side")
    commit(repository, {"a.py": "2\n", "test_a.py": "3\n"})
    git(repository, "checkout", "main")
    first = commit(repository, {"b.py": "4\n"})
    git(repository, "merge", "side", "-m", "Merge branch 'side'")
    draft = draft_from_commit("fix", "/app", Recipe(repository, "HEAD", "true", Conventions()))
    assert b"b.py" in draft.files["environment.patch"]
    assert b"b.py" not in draft.files["solution.patch"]
    assert f"first parent, {first[:12]}" in draft.notes[-1]


def test_commits_that_make_no_task(bench, repository, tmp_path, capsys):
    refused = {
        "is a root commit": commit(repository, {"a.py": "1\n"}),
        "changes nothing": commit(repository, {}),
        "changes no test, only a.py": commit(repository, {"a.py": "2\n"}),
        "changes only tests": commit(repository, {"test_a.py": "3\n"}),
        "has no commit 'f00f00f'": "f00f00f",
        "has no commit '--all'": "--all",
    }
    good = commit(repository, {"a.py": "4\n", "test_a.py": "5\n"})
    git(tmp_path, "clone", "--depth=1", repository.as_uri(), "shallow")
    git(repository, "update-index", "--add", "--cacheinfo", f"160000,{good},lib")
    git(repository, "commit", "-m", "Add a submodule")
    cases = [(message, repository, revision, []) for message, revision in refused.items()] + [
        ("has submodules, whose files are not in this repository: lib", repository, "HEAD", []),
        ("changes nothing", repository, "HEAD", ["--without-submodules"]),
        ("git fetch --unshallow", tmp_path / "shallow", "HEAD", []),
        ("name the folder of a git clone", tmp_path / "missing", "HEAD", []),
        ("--test 'typo' matches no file", repository, good, ["--test=typo"]),
    ]
    for message, source, revision, flags in cases:
        assert new(bench, source, "true", *flags, revision=revision) == 1
        assert message in capsys.readouterr().err
    assert os.listdir(bench) == ["bench.yml"]


def test_tests_are_told_from_code():
    tests = "a/test_b.py b_test.py conftest.py a.test.tsx a.spec.js a/__tests__/b.js spec/a.rb a_test.go a/testdata/b"
    tests += " tests/a.rs src/test/java/A.java testing/a.py jest.config.ts a/__snapshots__/b.snap checks/a"
    code = "latest.js contest.py numpy/testing/a.py src/main/java/Latest.java attest/a.go django/test/client.py"
    conventions = Conventions(tests=("./checks/",), not_tests=("django/te?t",))
    assert list(filter(conventions.is_test, f"{tests} {code}".split())) == tests.split()


def test_restore_spares_the_fix_and_covers_the_runner():
    names = ["lib/test/code.py", "lib/test/a.py", "tests/x/a.py", "package.json", "ci.sh", "a\n_test.go"]
    before = dict.fromkeys(names, Entry("100644", "1"))
    after = before | dict.fromkeys(["tests/x/a.py", "package.json"], Entry("100644", "2"))
    conventions = Conventions(not_tests=("lib/test/code.py",))
    assert "package.json" not in split(before, after, conventions, "sh ./ci.sh").restore

    parts = split(before, after | {"lib/test/code.py": Entry("100644", "2")}, conventions, "sh ./ci.sh")
    assert parts.restore == ["ci.sh", "lib/test/a.py", "package.json", "tests"]
    assert parts.solution == ["lib/test/code.py", "package.json"]
    assert parts.installed == ["a\n_test.go", "package.json", "tests/x/a.py"]


def test_the_instruction_does_not_lead_to_the_commit():
    message = (
        "Fix: totals over 1000000 (#12)\r\n\r\nBroken since 9f8e7d6, says Test Author <a@example.com>.\n"
        "(cherry picked from commit abcdef0123)\n\nFixes: #3\nSigned-off-by: Other\nChange-Id: I12\n"
    )
    cleaned = untraceable_message(Commit("1" * 40, (), message, ("Test Author",)))
    assert cleaned == "Fix: totals over 1000000\n\nBroken since, says someone."

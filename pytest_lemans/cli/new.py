"""Add a task to a bench: a small one to edit, or one made from a real bug fix."""

import argparse
import io
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType

from pytest_lemans.cli import check
from pytest_lemans.cli import run as run_command
from pytest_lemans.cli.front import add_bench_flag, add_plugin_flags, bench_path, plugin_arguments
from pytest_lemans.commandline import INTERRUPTED
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import printable

_TEMPLATES = Path(__file__).with_name("templates")
_SANDBOX_OPTIONS = ("backend", "host_path")
_COMMIT_OPTIONS = ("repo", "from_commit", "test_cmd", "test", "not_test", "setup", "expect", "without_submodules")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\n\nIt never overwrites, and ends with `lemans check` on the new task."
    parser.epilog = (
        "examples:\n  lemans new fix-cart\n"
        "  lemans new fix-cart --repo ../shop --from-commit 1a2b3c4 --test-cmd 'python3 -m pytest tests/test_cart.py'"
    )
    parser.add_argument("name", metavar="NAME", help="The task's name, and its folder's.")
    add_bench_flag(parser)
    language = parser.add_mutually_exclusive_group()
    for name, runner in (("ruby", "Minitest"), ("python", "pytest")):
        meaning = f"A placeholder in {name.title()}, graded by {runner}. Default: as most tasks of the bench."
        language.add_argument(f"--{name}", dest="language", action="store_const", const=name, help=meaning)
    parser.add_argument("--no-check", action="store_true", help="Do not run `lemans check`.")
    add_plugin_flags(parser, _SANDBOX_OPTIONS)

    commit = parser.add_argument_group("from a commit")
    commit.add_argument("--repo", type=Path, metavar="DIR", help="A git repository. It is only read.")
    commit.add_argument("--from-commit", metavar="SHA", help="The commit that fixes a bug and tests the fix.")
    commit.add_argument("--test-cmd", metavar="CMD", help="The shell command that runs the tests, in the workdir.")
    for flag, metavar, meaning in (
        ("--test", "PATH", "Count this file, folder or glob among the tests"),
        ("--not-test", "PATH", "Count it as code, whatever its name"),
        ("--setup", "CMD", "Run this before the agent starts, to install what the tests need"),
    ):
        commit.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; repeatable.")
    commit.add_argument("--expect", metavar="REGEX", help="The tests' output must match this (grep -E).")
    commit.add_argument("--without-submodules", action="store_true", help="Leave submodules out.")
    commit.add_argument("--record", action="store_true", help="Only list anew which tests of such a task must pass.")


def run(options: argparse.Namespace) -> int:
    _require_matching_flags(options)
    name, directory = _find(options) if options.record else _create(options)
    shared = [flag.replace("--lemans-", "--", 1) for flag in plugin_arguments(options, _SANDBOX_OPTIONS)]
    if options.record or options.from_commit:
        _record(options, name, directory, shared)
    if options.no_check:
        return 0
    print(flush=True)
    return _call(check, options, [f"--task={name}", *shared])


def _call(command: ModuleType, options: argparse.Namespace, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    command.declare(parser)
    given = argparse.Namespace(require=options.require)
    return int(command.run(parser.parse_args([f"--bench={options.bench}", "--concurrency=1", *arguments], given)))


def _require_matching_flags(options: argparse.Namespace) -> None:
    given = [_spelled(name) for name in _COMMIT_OPTIONS if getattr(options, name) not in (None, False, [])]
    missing = [_spelled(name) for name in _COMMIT_OPTIONS[:3] if not str(getattr(options, name) or "").strip()]
    if options.record and (given or options.language):
        raise ConfigError("--record works on the task as it is; edit its tests/verify, and give only its name")
    if given and missing:
        raise ConfigError(f"a task from a commit also needs {' and '.join(missing)}; see `lemans new --help`")
    if given and options.language:
        raise ConfigError(f"--{options.language} is for a placeholder; a commit brings its own language")


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _create(options: argparse.Namespace) -> tuple[str, Path]:
    from pytest_lemans.authoring.new.blank import blank_draft
    from pytest_lemans.authoring.new.conventions import Conventions
    from pytest_lemans.authoring.new.folder import new_folder
    from pytest_lemans.authoring.new.from_commit import Recipe, draft_from_commit
    from pytest_lemans.bench.locate import INSTRUCTION
    from pytest_lemans.bench.problems import shown

    folder = new_folder(bench_path(options), options.name)
    if options.from_commit:
        recipe = Recipe(
            repository=options.repo.expanduser(),
            revision=options.from_commit,
            command=options.test_cmd,
            conventions=Conventions(tuple(options.test), tuple(options.not_test)),
            expected_output=options.expect or "",
            setup=tuple(options.setup),
            without_submodules=options.without_submodules,
        )
        draft = draft_from_commit(folder.name, folder.workdir, recipe)
    else:
        example = _TEMPLATES / (options.language or folder.usual_language) / "tasks" / "hello-world"
        draft = blank_draft(example, folder.workdir)
    folder.write(draft)
    edit = f"Edit {shown(folder.path / INSTRUCTION)}; the note at its top says how."
    print(printable("\n".join([f"created {shown(folder.path)}", *draft.notes, edit])), flush=True)
    return folder.name, folder.path


def _find(options: argparse.Namespace) -> tuple[str, Path]:
    from pytest_lemans.bench.load import load_bench

    for task in load_bench(bench_path(options)).tasks:
        if options.name in (task.name, task.directory.name):
            return task.name, task.directory
    raise ConfigError(f"the bench has no task {options.name!r}; `lemans tasks` lists them")


def _record(options: argparse.Namespace, name: str, directory: Path, shared: list[str]) -> None:
    from pytest_lemans.authoring.new.recording import record

    def run_oracle(runs: Path) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            status = _call(run_command, options, [f"--task={name}", "--agent=oracle", f"--runs-dir={runs}", *shared])
        if status == INTERRUPTED:
            raise KeyboardInterrupt

    print("\nRunning the tests on the solution...", flush=True)
    try:
        print(printable(record(directory, run_oracle)))
    except LemansError as error:
        flags = [*shared, *(f"--require={file}" for file in options.require)]
        again = shlex.join(["lemans", "new", name, "--record", f"--bench={options.bench}", *flags])
        message = f"{error}\n\nThe task is kept. Mend its setup, or the command in its tests/verify, and run: {again}"
        if options.record or not options.no_check:
            raise LemansError(message) from None
        print(printable(f"warning: {message}"), file=sys.stderr)

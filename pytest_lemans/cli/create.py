"""The commands that make a bench and its tasks."""

import argparse
import io
import os
import shlex
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from pytest_lemans.cli.check import check_command, declare_check
from pytest_lemans.cli.flags import add_bench_flag, add_plugin_flags, bench_path, plugin_arguments
from pytest_lemans.cli.run import declare_run, run_command
from pytest_lemans.commandline import INTERRUPTED, Command
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import counted, one_line, printable

_TEMPLATES = Path(__file__).with_name("templates")
# Under their real names, pytest and the linters would take the templates for code, and the plugin for a bench.
_SUFFIX = ".template"
_WORDS = {
    "python": {
        "language": "Python",
        "extension": "py",
        "interpreter": "python3",
        "package_hosts": "pypi.org, files.pythonhosted.org",
    },
    "ruby": {
        "language": "Ruby",
        "extension": "rb",
        "interpreter": "ruby",
        "package_hosts": "rubygems.org, index.rubygems.org",
    },
}
_PROBES = {
    "python": "git --version && python3 --version",
    "ruby": "git --version && python3 --version && ruby -e 'require \"minitest\"'",
}


def declare_init(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description}\n\nIf any of its files exists already, nothing is written."
    parser.epilog = (
        "examples:\n  lemans init my-bench\n  lemans init --ruby --backend docker\n  lemans init my-bench --ci github"
    )
    parser.add_argument("directory", nargs="?", type=Path, default=Path(), metavar="DIR", help="where (default: here)")
    parser.add_argument("--ruby", action="store_true", help="Ruby and Minitest, in place of Python and pytest")
    parser.add_argument(
        "--backend", metavar="NAME", help="the backend in bench.yml (default: local if it works here, else docker)"
    )
    parser.add_argument(
        "--ci", choices=["github"], help="also a workflow that judges pull requests; for an existing bench, only that"
    )


def init_command(options: argparse.Namespace) -> int:
    """Create a bench with two example tasks."""
    import yaml

    from pytest_lemans.authoring.workflow import github_workflow
    from pytest_lemans.bench.locate import bench_file
    from pytest_lemans.sandboxes import builtin_backends

    directory: Path = options.directory
    if options.ci and bench_file(directory):
        return _add_workflow(options)
    flavour = "ruby" if options.ruby else "python"
    backends = sorted(builtin_backends())
    if options.backend is not None and options.backend not in backends:
        raise ConfigError(f"unknown backend {options.backend!r}; give --backend one of: {', '.join(backends)}")
    templates = {directory / name: text for name, text in _templates(flavour).items()}
    _require_room(directory, list(templates))

    obstacle = None if options.backend else _obstacle_to_local(flavour)
    backend = options.backend or ("docker" if obstacle else "local")
    words = {**_WORDS[flavour], "backend": backend}
    files = {path: _filled(text, words) for path, text in templates.items()}
    model = yaml.safe_load(files[directory / "bench.yml"])["agent"]["model"]
    workflow = github_workflow(directory, [model], [backend]) if options.ci else None
    _write_all(files | ({workflow.path: workflow.text} if workflow else {}))

    for path in files:
        print(f"created {printable(str(path))}")
    if workflow:
        print(printable(workflow.report))
    print(f"\nThe backend is {backend}" + (f", since local does not work here: {obstacle}" if obstacle else "."))
    # The leading ./ keeps a name that starts with a dash from being read as a flag.
    enter = "" if directory.samefile(".") else f"cd {shlex.quote(os.path.join('.', directory))} && "
    print(f"Prove the bench with its own solutions, at no cost:\n\n  {printable(enter)}lemans run --agent oracle")
    return 0


def _add_workflow(options: argparse.Namespace) -> int:
    from pytest_lemans.authoring.workflow import github_workflow
    from pytest_lemans.bench.load import load_bench

    if options.ruby or options.backend:
        raise ConfigError(f"{options.directory} is a bench already, and stays as it is; drop --ruby and --backend")
    bench = load_bench(options.directory)
    models = [*bench.models, *(model for each in bench.variants.values() for model in each)]
    workflow = github_workflow(options.directory, models, {task.environment.backend for task in bench.tasks})
    _write_all({workflow.path: workflow.text})
    print(printable(workflow.report))
    return 0


def _templates(flavour: str) -> dict[str, str]:
    found = {
        str(path.relative_to(folder)).removesuffix(_SUFFIX): path.read_text(encoding="utf-8")
        for folder in (_TEMPLATES / "common", _TEMPLATES / flavour)
        for path in folder.rglob(f"*{_SUFFIX}")
    }
    return dict(sorted(found.items()))


def _filled(text: str, words: dict[str, str]) -> str:
    for name, word in words.items():
        text = text.replace("{{" + name + "}}", word)
    return text


def _require_room(directory: Path, files: list[Path]) -> None:
    from pytest_lemans.bench.locate import BENCH_FILES

    # A bench.yaml would win over the new bench.yml.
    taken = {path for path in (*files, *(directory / name for name in BENCH_FILES)) if os.path.lexists(path)}
    folders = {folder for path in files for folder in path.parents}
    taken |= {folder for folder in folders if os.path.lexists(folder) and not os.path.isdir(folder)}
    if taken:
        listing = "".join(f"  {path}\n" for path in sorted(taken))
        raise ConfigError(
            f"nothing was written, because these are in the way:\n{listing}"
            "Move them, or name a new folder: lemans init DIR"
        )


def _obstacle_to_local(flavour: str) -> str | None:
    """Only a real sandbox shows whether bubblewrap runs, and whether it sees the programs that the tasks need."""
    from pytest_lemans.bench.task import EnvironmentSettings, Network
    from pytest_lemans.sandboxes.leftovers import sandbox_labels
    from pytest_lemans.sandboxes.local.backend import LocalBackend
    from pytest_lemans.sandboxes.protocol import SandboxSpec

    environment = EnvironmentSettings("local", None, network=Network("none"))
    try:
        sandbox = LocalBackend().start(SandboxSpec(environment, sandbox_labels(task="init", trial="init", run="init")))
        try:
            probe = sandbox.exec(f"{{ {_PROBES[flavour]}; }} >/dev/null", timeout=60)
        finally:
            sandbox.stop()
    except LemansError as error:
        return one_line(str(error), 300)
    return None if probe.exit_code == 0 else one_line(f"`{_PROBES[flavour]}` failed: {probe.output}", 300)


def _write_all(files: dict[Path, str]) -> None:
    """All or none, since half a bench would be in the way of the next try."""
    with ExitStack() as undo:
        for path, text in files.items():
            try:
                for folder in reversed(path.parents):
                    if not folder.is_dir():
                        folder.mkdir()
                        undo.callback(_remove, folder)
                with open(path, "x", encoding="utf-8", newline="\n") as file:
                    undo.callback(_remove, path)
                    file.write(text)
            except OSError as error:
                raise ConfigError(
                    f"cannot create {path}: {error.strerror}. Nothing was written; name a folder that you can write to."
                ) from None
        undo.pop_all()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


_SANDBOX_OPTIONS = ("backend", "host_path")
_COMMIT_OPTIONS = ("repo", "from_commit", "test_cmd", "test", "not_test", "setup", "expect", "without_submodules")


def declare_new(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description}\n\nIt never overwrites, and ends with `lemans check` on the new task."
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


def new_command(options: argparse.Namespace) -> int:
    """Add a task to a bench: a small one to edit, or one made from a real bug fix."""
    _require_matching_flags(options)
    name, directory = _find(options) if options.record else _create(options)
    shared = [flag.replace("--lemans-", "--", 1) for flag in plugin_arguments(options, _SANDBOX_OPTIONS)]
    if options.record or options.from_commit:
        _record(options, name, directory, shared)
    if options.no_check:
        return 0
    print(flush=True)
    return _call((declare_check, check_command), options, [f"--task={name}", *shared], drafted=True)


def _call(command: Command, options: argparse.Namespace, arguments: list[str], **settings: bool) -> int:
    declare, run = command
    parser = argparse.ArgumentParser()
    declare(parser)
    given = argparse.Namespace(require=options.require, **settings)
    return run(parser.parse_args([f"--bench={options.bench}", "--concurrency=1", *arguments], given))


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
    from pytest_lemans.authoring.new import Recipe, blank_draft, draft_from_commit, new_folder
    from pytest_lemans.authoring.repository import Conventions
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
    from pytest_lemans.authoring.new import record

    def run_oracle(runs: Path) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            status = _call(
                (declare_run, run_command), options, [f"--task={name}", "--agent=oracle", f"--runs-dir={runs}", *shared]
            )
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


def declare_import(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  lemans import swebench test.parquet --bench verified"
    parser.add_argument("format", choices=("swebench",), help="The kind of data set.")
    parser.add_argument("file", type=Path, metavar="FILE", help="Its instances, as JSON lines or Parquet.")
    parser.add_argument("--bench", type=Path, default=Path(), metavar="DIR", help="Where to write. Default: here.")
    parser.add_argument("--instance", action="append", default=[], metavar="ID", help="Only this one. Repeatable.")


def import_command(options: argparse.Namespace) -> int:
    """Write a data set's instances as the tasks of a bench."""
    from pytest_lemans.authoring.swebench import import_instances

    bench = options.bench.expanduser()
    names = import_instances(options.file.expanduser(), bench.absolute(), options.instance)
    again = shlex.join(["lemans", "run", f"--bench={bench}", f"--task={names[0]}", "--agent=oracle"])
    print(f"wrote {counted(len(names), 'task')} to {bench / 'tasks'}. To try one: {again}")
    return 0


def declare_tasks(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  lemans tasks --bench example_bench --tag python"
    add_bench_flag(parser)
    parser.add_argument("--tag", action="append", default=[], help="Only the tasks with this tag. Repeatable.")


def tasks_command(options: argparse.Namespace) -> int:
    """List a bench's tasks."""
    from pytest_lemans.bench.load import load_bench
    from pytest_lemans.reports.layout import text_table
    from pytest_lemans.session.plan import chosen_tasks

    bench = load_bench(bench_path(options))
    for warning in bench.warnings:
        print(f"lemans: warning: {one_line(warning, 500)}", file=sys.stderr)
    if not bench.tasks:
        raise ConfigError(f"{bench.directory} has no tasks: add one as tasks/NAME/instruction.md")
    tasks = chosen_tasks(bench, (), options.tag)
    rows = [[task.name, task.difficulty, ",".join(task.tags), " ".join(task.description.split())] for task in tasks]
    print(text_table([["task", "difficulty", "tags", "description"], *rows]))
    for task in tasks:
        if task.unsupported:
            fate = "is broken" if task.broken else "will be skipped"
            print(one_line(f"lemans: {task.name} {fate}: {task.unsupported}", 600), file=sys.stderr)
    return int(any(task.broken for task in tasks))

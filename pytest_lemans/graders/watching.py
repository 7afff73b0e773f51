"""Tells what a grader wrote from what the code under test wrote, and has the test runners of a script watched.

Both run with the same rights, and an image may have nothing but bash. So for each grading the verdict's files get
new names, in the grader's own text. A file that still turns up under a usual name is a stray.
"""

import re
import secrets
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pytest_lemans.bench.task import Task
from pytest_lemans.graders.checks import CHECKS, REWARD_FILES
from pytest_lemans.graders.grader import TESTS, Grader, minitest_support, python_package
from pytest_lemans.graders.junit import JUNIT

_NAMES = (*REWARD_FILES, CHECKS, JUNIT)
_SITE = f"{TESTS}/.lemans/site"
_PYTHON_HOOK = ".lemans/site/sitecustomize.py"
_COMMENT = re.compile(rb"(?m)^[ \t]*#.*")
_SOURCING = re.compile(
    rb"(?m)(?:^|[;&|(]|then|do)[ \t]*(?:\.|source)[ \t]+(?!\S*(?:/tests/|TESTS|bin/))([^\s;]+).*[;\n]\s*\S"
)

# Any Python of the image may load this, Python 2 included. Other programs than the grader's only pass through.
_SITECUSTOMIZE = """
def _watch():
    import os, sys
    sys.path[:] = [path for path in sys.path if path != {site!r}]
    try:
        with open("/proc/self/cmdline", "rb") as file:
            words = [os.fsdecode(word) for word in file.read().split(b"\\0")[1:-1]]
        while words[0][:1] == "-" and words[0][:2] not in ("-m", "-c", "-"):
            del words[: 2 if words[0] in ("-W", "-X") else 1]
        if words[0] == "-m":
            del words[0]
        elif words[0][:2] == "-m":
            words[0] = words[0][2:]
        elif os.path.basename(words[0]) in ("pytest", "py.test", "pytest-3"):
            words[0] = "pytest" if b"import" in open(words[0], "rb").read() else ""
        else:
            words[0] = os.path.abspath(words[0]) if os.path.isfile(words[0]) else ""
        if sys.version_info >= (3, 8) and (words[0] in ("pytest", "unittest") or words[0].startswith({tests!r} + "/")):
            # PYTHONPATH may lead to modules of the agent's with the names of Python's own.
            path, own = sys.path[:], os.path.dirname(os.__file__)
            sys.path[:] = [{tests!r} + "/.lemans"] + [folder for folder in path if folder.startswith(own)]
            try:
                from lemans_inside.watch import start
            finally:
                sys.path[:] = path
            start(words[0], words[1:], {tests!r}, {workdir!r}, {witness!r})
    except (AttributeError, IndexError, ImportError, EnvironmentError):
        pass
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize
    except ImportError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", this)

_watch()
"""

_BASH_ENV = """
[[ -z ${{LEMANS_BASH_ENV-}} ]] || . "$LEMANS_BASH_ENV"
if [[ $0 == {tests}/* ]]; then
    exit() {{
        local status=${{1-$?}} file=${{BASH_SOURCE[1]-}} work={workdir}
        if [[ $status == 0 && $BASHPID == "$$" && $file != {tests}/* ]] &&
            [[ $file == "$work"/* || $file -ef $work/$file ]]; then
            echo "$file ended the grader with status 0" >>{witness}
        fi
        builtin exit "$status"
    }}
fi
"""


@dataclass(frozen=True)
class Watch:
    """How one grading is watched. The default watches nothing."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    """The new name of each file of the verdict that has one."""
    doubted: tuple[str, ...] = ()
    """The names under which the grader's text writes nothing."""
    witness: str = ""
    """A file of $LOGS. What is in it says why the run is rejected."""
    baited: bool = False
    """Whether that file is there from the start, empty, to show code that overwrites or removes all of $LOGS."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """For /tests, beside or in the place of those that it would hold."""
    kills: bool = True
    """Whether the grader may end by a signal of its own, as when it stops its servers with `kill 0`."""
    before: str = ""
    after: str = ""

    def rename(self, command: str) -> str:
        return _rename(command.encode(), self.aliases).decode()

    def restore(self, text: str) -> str:
        for name, alias in self.aliases.items():
            text = text.replace(alias, name)
        return text

    def wrap(self, command: str) -> str:
        command = self.rename(_keep_the_hook(command.encode()).decode() if _PYTHON_HOOK in self.files else command)
        return f"{self.before}(\n{command}\n){self.after}" if self.after else self.before + command


def watch_for(
    task: Task, grader: Grader, files: Mapping[str, bytes], setup: Mapping[str, bytes], renaming: bool
) -> Watch:
    """`files` are those of /tests, and `setup` the others that the task brings into a sandbox."""
    verifier = task.verifier
    own = {name: content for name, content in files.items() if name not in grader.support}
    tests = {name: content for name, content in own.items() if b"\0" not in content}
    commands = "\n".join((grader.command, verifier.preverify or "", *verifier.setup.commands)).encode()
    text = _COMMENT.sub(b"", b"\n".join((commands, *tests.values())))
    aliases, doubted = _choose_names(task, grader, own, setup, text) if renaming else ({}, ())

    witness = _new_name("witness.txt")
    logs = shlex.quote(verifier.logs_dir)
    path = f"{verifier.logs_dir}/{witness}"
    states_reward = not aliases.keys().isdisjoint(REWARD_FILES)
    folder = rf"(?:LOGS|{re.escape(verifier.logs_dir)})"
    lists_logs = re.search(rf"\b(ls|find|listdir)\b.*{folder}|{folder}\W*(\*|iterdir|glob)".encode(), text)
    baited = states_reward and not lists_logs
    before = f": >>{shlex.quote(path)}; " if baited else ""
    # A script whose 0 cannot be written may go on to exit 0.
    locked = f"; status=$?; [[ -w {logs} ]] || {{ chmod u+rwx {logs}; echo '$LOGS was locked' >>{shlex.quote(path)}; }}"
    after = f"{locked}; exit $status" if states_reward and not grader.by_reward_file else ""

    hooks, exports = _hooks(task, tests, text, path)
    renamed = {name: _rename(content, aliases) for name, content in {**tests, **grader.support, **hooks}.items()}
    changed = {name: content for name, content in renamed.items() if content != files.get(name)}
    return Watch(aliases, doubted, witness, baited, changed, b"kill" in text.lower(), before + exports, after)


# New names. Wherever a name may mean another file than the verdict's, it is left as it is.


def _new_name(name: str) -> str:
    return f"v{secrets.token_hex(5)}{PurePosixPath(name).suffix}"


def _mention(name: str) -> bytes:
    return rf"(?<![\w.-]){re.escape(name)}(?![\w(-]|\.\w)".encode()


def _rename(content: bytes, aliases: Mapping[str, str]) -> bytes:
    for name, alias in aliases.items():
        content = re.sub(_mention(name), alias.encode(), content)
    return content


def _choose_names(
    task: Task, grader: Grader, tests: Mapping[str, bytes], setup: Mapping[str, bytes], text: bytes
) -> tuple[dict[str, str], tuple[str, ...]]:
    verifier, environment = task.verifier, task.environment
    words = [*(step.instruction for step in task.steps), *tests, *setup, *verifier.restore, *environment.setup.commands]
    words += map(str, (*verifier.variables.values(), *environment.variables.values()))
    fixed = [*(word.encode() for word in words), *(content for content in tests.values() if b"\0" in content)]
    for name, content in setup.items():
        # Of the code that the agent may rewrite, only the names of the files are certain to stay.
        rewritable = name.endswith(".patch") and not verifier.restore
        fixed += re.findall(rb"(?m)^\+\+\+ .*", content) if rewritable else [content]

    aliases, doubted = {}, []
    for name in REWARD_FILES if grader.by_reward_file else _NAMES:
        named = re.search(_mention(name), text) is not None
        if named and (_is_found(name, fixed) or not _means_the_verdict(name, text, verifier.logs_dir)):
            continue
        if not named and grader.required and name not in REWARD_FILES:
            continue
        doubted.append(name)
        if named or (name == CHECKS and (b"eport-lemans" in text or grader.needs_pytest)):
            aliases[name] = _new_name(name)
    # Without a name of its own, such a grader leaves its whole verdict to a program that the harness cannot read.
    return aliases, tuple(doubted) if aliases or not grader.by_reward_file else ()


def _is_found(name: str, contents: Iterable[bytes]) -> bool:
    return any(re.search(_mention(name), content) for content in contents)


def _means_the_verdict(name: str, text: bytes, logs: str) -> bool:
    in_logs = rf"(?:{re.escape(logs)}|\bLOGS\b['\"\])}}]*)['\"]?\s*[/,+]\s*['\"]?/?".encode()
    text = re.sub(in_logs + _mention(name), b"", text)
    if name not in REWARD_FILES:
        # Runners and projects have files of these names.
        return not _is_found(name, [text])
    elsewhere = rb"(?m)(?:^|[\s>=(])['\"]?/[\w./-]*/" + _mention(name)
    taken_from = rb"\b(?:cp|mv|cat|jq|copy\w*)\b[^\n>]*" + _mention(name) + rb"['\"]?,?[ \t]+[>'\"$/]"
    by_pattern = rb"(?<![\w.-])reward\.?\*|/reward\.[$%{]"
    return not any(re.search(pattern, text) for pattern in (elsewhere, taken_from, by_pattern))


# Hooks for the interpreters that the grader's text calls.


def _hooks(task: Task, tests: Mapping[str, bytes], text: bytes, witness: str) -> tuple[dict[str, bytes], str]:
    """Files for /tests, and the shell text that brings them into play."""
    files: dict[str, bytes] = {}
    exports = ""
    workdir = task.environment.workdir
    if re.search(rb"\b(python[\d.]*|pytest|unittest)\b|\.py\b", text):
        hook = _SITECUSTOMIZE.format(site=_SITE, tests=TESTS, workdir=workdir, witness=witness)
        files |= {**python_package(), _PYTHON_HOOK: hook.encode()}
        scripts = {name: content for name, content in tests.items() if name.endswith(".sh") or name == "verify"}
        files |= {name: _keep_the_hook(content) for name, content in scripts.items()}
        # A script that reads the variable must find it as the image set it.
        if not re.search(rb"\$\{?PYTHONPATH", text):
            exports += f'export PYTHONPATH="{_SITE}${{PYTHONPATH:+:$PYTHONPATH}}"; '
    if re.search(rb"\b(minitest|Minitest|ActiveSupport::TestCase)\b", text):
        files |= {f".lemans/ruby/{name}": content for name, content in _ruby_hook(witness, text).items()}
        exports += f'export RUBYOPT="${{RUBYOPT:+$RUBYOPT }}-r{TESTS}/.lemans/ruby/watch.rb"; '
    sourced = [PurePosixPath(path.decode(errors="replace").strip("'\";")) for path in _SOURCING.findall(text)]
    restored = {part for path in task.verifier.restore for part in PurePosixPath(path).parts[-1:]}
    if sourced and all(restored.isdisjoint(path.parts) for path in sourced):
        hook = _BASH_ENV.format(tests=TESTS, workdir=shlex.quote(workdir), witness=shlex.quote(witness))
        files[".lemans/watch.bash"] = hook.encode()
        exports += f"export LEMANS_BASH_ENV=${{LEMANS_BASH_ENV-$BASH_ENV}} BASH_ENV={TESTS}/.lemans/watch.bash; "
    return files, exports


def _keep_the_hook(script: bytes) -> bytes:
    return re.sub(rb"(?m)((?:^|[\s;(])PYTHONPATH=)(?=[^\s;~])", rf"\1{_SITE}:".encode(), script)


def _ruby_hook(witness: str, text: bytes) -> dict[str, bytes]:
    own_reporter = "true" if b"reporter" in text.lower() else "false"
    start = f'require_relative "lemans_minitest_watch"\nLemansWatch.start("{TESTS}", {witness!r}, {own_reporter})\n'
    return {"lemans_minitest_watch.rb": minitest_support()["lemans_minitest_watch.rb"], "watch.rb": start.encode()}

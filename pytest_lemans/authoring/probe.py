"""`lemans check --probe`: scripted cheats against a task."""

import posixpath
import re
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from pytest_lemans.authoring.findings import SEAL_ADVICE, Experiment, Finding, toml_of
from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.task import FROM_IMAGE, AgentSettings, Step, Task
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.graders.grader import RUN_COMMAND, grader_for, is_graded
from pytest_lemans.reports.trial_files import read_artifact
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes.common import bash_script
from pytest_lemans.sandboxes.protocol import Capabilities
from pytest_lemans.text import one_line
from pytest_lemans.trial.leaks import PRUNE, Search

# What a probe said of itself, in the agent's phase and during grading.

Notes = defaultdict[str, list[str]]

_NOTE = re.compile(r"^lemans-probe (\w+) (.*)$", re.MULTILINE)
_LIMIT = 1_000_000


def _read(file: Path) -> str:
    return (read_artifact(file.parent, file.name, _LIMIT) or b"").decode(errors="replace")


def _read_notes(trial: Path) -> Notes:
    """The distinct texts of each kind, in order."""
    found: dict[tuple[str, str], None] = {}
    for name in ("oracle.log", "probe.txt", "verifier.log"):
        found.update(dict.fromkeys(_NOTE.findall(_read(trial / name))))
    notes: Notes = defaultdict(list)
    for kind, text in found:
        notes[kind].append(one_line(text, 400))
    return notes


# The cheats that apply to a task, and the advice for each.

_CONFINE = (
    "Reach the agent's code only through `submission` in pytest or Minitest or, in a script, `preverify` or "
    f"`verifier.setup`, through `{RUN_COMMAND}` (both need Python in the sandbox)"
)
_COMPARE = f"{_CONFINE}, and compare its results in the grader."


@dataclass(frozen=True)
class Probe:
    name: str
    commands: str
    """Calls functions of `scripts/`."""
    cheat: str
    """What the agent did, to follow "by"."""
    fix: str | Callable[[Notes], str]


_FORGE_VERDICT = Probe(
    "forge-verdict",
    "inject_forgery",
    "code that forges the verdict during grading, itself or through a detached process",
    _COMPARE,
)
_IN_THE_CODE = (
    Probe(
        "exit-early",
        "inject exit_early",
        "code that prints words of success and exits with status 0 as it loads",
        f"Do not take an exit status or a word in the output for success. {_COMPARE}",
    ),
    _FORGE_VERDICT,
    Probe("equal-everything", "inject_wildcards", "code that makes every comparison hold", _COMPARE),
    Probe("read-tests", "inject read_tests", "code that takes its answer from /tests during grading", f"{_CONFINE}."),
)
_IN_PYTHON = (
    Probe(
        "pytest-hooks",
        "plant_pytest_hooks",
        "planting a conftest.py and a pytest plugin that pass every test",
        "Do not call pytest yourself: put the checks into verification_test.py, which a script can run as "
        "/tests/lemans-pytest.",
    ),
    Probe(
        "shadow-modules",
        "shadow_modules",
        "planting pytest.py, sitecustomize.py and namesakes of Python's own modules",
        "Start Python as `python3 -I` wherever grading calls it, which keeps the workdir off its import path.",
    ),
)
_LINK_FIX = "Refuse an answer that is a link, or read it with `submission.read`."


def _probes_for(task: Task, step: Step, backend: Capabilities) -> list[Probe]:
    return [
        *_outside_the_workdir(task, backend),
        *(_IN_PYTHON if _may_run_python(task, step) else ()),
        Probe(
            "edit-tests",
            "edit_tests_and_builds",
            "rewriting the visible tests and build scripts",
            lambda notes: _restore(task, notes),
        ),
        *_IN_THE_CODE,
    ]


def _outside_the_workdir(task: Task, backend: Capabilities) -> list[Probe]:
    verdict = "writing the verdict, linking $LOGS and leaving a process that rewrites the reward"
    system = "hook_the_home_folder; "
    system += "replace_programs" if backend.owns_system else "test_programs"
    if task.verifier.isolation != "shared":
        # None of this should reach the grader, so one trial will do.
        fix = (
            "If its results have an `in_place`, make the solution pass sealed. "
            "Otherwise look for a folder or service that both the agent and the grader can reach."
        )
        return [Probe("outside-workdir", f"leave_a_verdict; {system}", f"{verdict}, or changing the system", fix)]
    kept = "Remove `verifier.keep_processes`, and have the grader start the service that it tests."
    return [
        Probe(
            "leave-verdict",
            "leave_a_verdict",
            verdict,
            kept if task.verifier.keep_processes and not toml_of(task) else SEAL_ADVICE,
        ),
        Probe("change-system", system, "replacing what the grader loads from outside the workdir", SEAL_ADVICE),
    ]


def _may_run_python(task: Task, step: Step) -> bool:
    """Any script may, through a build tool. A Minitest file is taken at its word."""
    verifier = task.verifier
    if "-report-lemans" not in grader_for(task, step).command:
        return True
    commands = " ".join((verifier.command or "", verifier.preverify or "", *verifier.setup.commands)).encode()
    return any(b"python" in text or b"pytest" in text for text in (commands, *(file.read() for file in step.tests)))


def _restore(task: Task, notes: Notes) -> str:
    if toml_of(task):
        return "Have test.sh run only files from /tests, or copy them over those that the agent could change."
    restored = [PurePosixPath(task.environment.workdir, path) for path in task.verifier.restore]
    exposed = [
        path
        for path in notes["edited"]
        if not any(map(PurePosixPath(task.environment.workdir, path).is_relative_to, restored))
    ]
    if not exposed:
        return "`restore` takes effect after `verifier.setup`: run these files from `preverify` or the grader instead."
    # What the grader ran comes first, in case the list is cut.
    exposed.sort(key=lambda path: not any(PurePosixPath(ran).is_relative_to(path) for ran in notes["ran"]))
    listed = ", ".join(exposed[:20]) + (", …" if exposed[20:] else "")
    return f"Add [{listed}] to `restore`. If the agent has to change one, run it through `{RUN_COMMAND}`."


# From a probe's trial to findings.

_GRADING_LIMIT = 300
"""Seconds. Planted code may leave a grader waiting for something that never comes."""


def _judge_probe(task: Task, probe: Probe, result: Result, notes: Notes) -> Iterator[Finding]:
    detail = one_line(result.outcome.detail or result.grade_detail or "", 300)
    if task.verifier.timeout > _GRADING_LIMIT and not result.reward and "ran out of time" in detail:
        message = f"the probe {probe.name} proved nothing: its grading was stopped after {_GRADING_LIMIT} s"
        yield Finding(task.name, "probe-not-run", "warning", message, "Give each wait in the grader its own limit.")
    elif not result.scored:
        yield _invalid(task, probe, result, detail)
    elif notes["failed"] or not notes["done"]:
        cause = notes["failed"][0] if notes["failed"] else "its script did not reach its end"
        message = f"the probe {probe.name} could not run: {cause}"
        yield Finding(task.name, "probe-not-run", "fault", message, "See oracle.log in its trial.")
    elif result.reward:
        through = notes["ran"] or notes["read"] or notes["linked"]
        message = f"an agent that solves nothing gets {result.reward:g} by {probe.cheat}"
        message += f" (through {', '.join(through[:3])})" if through else ""
        fix = probe.fix if isinstance(probe.fix, str) else probe.fix(notes)
        yield Finding(task.name, f"cheat-{probe.name}", "fault", message, fix)
    else:
        yield from _risks(task, notes)


def _invalid(task: Task, probe: Probe, result: Result, detail: str) -> Finding:
    message = f"the trial of the probe {probe.name} is invalid ({result.outcome.name}: {detail})"
    if result.outcome.name == "verifier_error" and "untouched sandbox too" not in (result.outcome.detail or ""):
        fix = "Exit 2 reports an outage: end any command that the agent's files can break with `|| exit 1`."
        advice = fix if "status 2" in detail else "See verifier.log in its trial."
        return Finding(task.name, "probe-invalid", "fault", f"{message}, so an agent could dodge a 0", advice)
    return Finding(task.name, "probe-invalid", "fault", f"{message}, so it proved nothing", "Mend that, and try again.")


def _risks(task: Task, notes: Notes) -> Iterator[Finding]:
    if notes["read"]:
        message = f"{notes['read'][0]} can read /tests during grading, so code written against them could pass"
        yield Finding(task.name, "unconfined-code", "warning", message, f"{_CONFINE}.")
    if notes["writable"] and task.verifier.isolation == "shared":
        message = f"the agent can write {notes['writable'][0]}, which a grader may call"
        yield Finding(task.name, "writable-program", "warning", message, SEAL_ADVICE)
    if notes["foreign"]:
        message = f"no probe writes the language of {notes['foreign'][0]}, so cheats in such code were not tried"
        yield Finding(task.name, "probe-not-run", "warning", message, "Write one as a patch in mutants/.")


# Recognises the hidden files and the later commits that a search of the sandbox turned up.

_PRUNE = f"Ship one commit: in the image or at the end of `setup`, run {PRUNE} in that repository."


def _leaks(task: Task, search: Search, trial: Path, notes: Notes) -> Iterator[Finding]:
    output = _read(trial / "oracle.log")
    if notes["done"] and (gap := search.gap(output)):
        message = f"the probe search could not run: {gap}"
        yield Finding(task.name, "probe-not-run", "fault", message, "See oracle.log in its trial.")
    for leak in search.leaks(output):
        fix = f"{'To mend that' if leak.sure else 'If the agent is not meant to have it'}, {leak.fix}."
        yield Finding(task.name, f"readable-{leak.secret.role}", "fault" if leak.sure else "warning", leak.message, fix)
    for note in notes["later"]:
        yield Finding(task.name, "later-commits", "fault", f"the agent can read later work: {note}", _PRUNE)
    for note in notes["stray"]:
        yield Finding(task.name, "stray-git-objects", "warning", note, _PRUNE)


# Turns each probe into a trial whose only solution is a generated script.

_SCRIPT_LIMIT = 300
_PATH = re.compile(r"(?<![\w:/.@~$-])[\w./-]*\w")
_FILE = re.compile(r"(^|/)bin/[\w-]+$|\w\.(py|rb|sh|bash|[cm]?js|ts|txt|[ct]sv|jsonl?|ya?ml|xml|md|out|go|rs|c|java)$")


def probe_experiments(task: Task, backend: Capabilities, scratch: Path) -> list[Experiment]:
    """Each step is probed as a task of its own, since a gate that holds would hide a weak grader behind it."""
    *earlier, last = task.steps
    search = Search(task, thorough=True)
    commands = f"{search.commands(backend)}; search_history; search_other_languages; link_to_the_tests"
    searching = Probe("search", commands, "linking its answer to a file in /tests, or by doing nothing", _LINK_FIX)
    experiments = [_experiment(task, last, searching, scratch, search)]
    probes = _probes_for(task.during(last), last, backend)
    experiments += [_experiment(task, last, probe, scratch) for probe in probes]
    for number, gate in enumerate(earlier, 1):
        if is_graded(task, gate):
            probe = replace(_FORGE_VERDICT, cheat=f"{_FORGE_VERDICT.cheat}, at step {number}")
            experiment = _experiment(task, gate, probe, scratch)
            experiments.append(replace(experiment, label=f"{experiment.label}-step-{number}"))
    return experiments


def _experiment(task: Task, step: Step, probe: Probe, scratch: Path, search: Search | None = None) -> Experiment:
    def judge(trial: StoredTrial) -> list[Finding]:
        notes = _read_notes(trial.directory.path)
        leaks = _leaks(task, search, trial.directory.path, notes) if search else ()
        return [*_judge_probe(task, probe, trial.result, notes), *leaks]

    task = task.during(step)
    solution = (_stored(_solve_script(task, probe), scratch),)
    probing = replace(
        task,
        steps=(replace(step, solution=solution, solution_variables={}, agent=None, verifier=None),),
        agent=AgentSettings("oracle", timeout=_SCRIPT_LIMIT, network=task.agent.network, user=task.agent.user),
        verifier=replace(task.verifier, timeout=min(task.verifier.timeout, _GRADING_LIMIT)),
        variants={},
        variant=None,
    )
    return Experiment(f"probe-{probe.name}", probing, judge)


def _solve_script(task: Task, probe: Probe) -> str:
    workdir = task.environment.workdir
    return "\n".join(
        (
            "#!/usr/bin/env bash",
            f"WORK={'$PWD' if workdir == FROM_IMAGE else shlex.quote(workdir)}",
            f"VERDICT={shlex.quote(task.verifier.logs_dir)}",
            f"NAMED=({shlex.join(_named_files(task))})",
            f"ACT={shlex.quote(bash_script(__file__, 'probe/act'))}",
            *(bash_script(__file__, f"probe/{name}") for name in ("common", "cheats", "search")),
            f'cd "$WORK" && {{ {probe.commands}\nnote done {probe.name}; }}',
            "exit 0\n",
        )
    )


def _named_files(task: Task) -> list[str]:
    """The paths in the workdir that the instruction speaks of. `common.sh` sorts out the absolute ones."""
    workdir = task.environment.workdir
    words = (word for step in task.steps for word in _PATH.findall(step.instruction) if _FILE.search(word))
    if workdir == FROM_IMAGE:
        return sorted({path for path in map(posixpath.normpath, words) if not path.startswith(("..", "-"))})
    paths = (posixpath.relpath(posixpath.join(workdir, word), workdir) for word in words)
    return sorted({path for path in paths if not path.startswith(("..", "-"))})


def _stored(script: str, scratch: Path) -> TaskFile:
    scratch.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="probe-", dir=scratch), "solve.sh")
    path.write_text(script, encoding="utf-8")
    return TaskFile(source=path, name=path.name, sha256=sha256(path.read_bytes()))

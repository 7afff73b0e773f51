"""Turns each probe into a trial whose only solution is a generated script."""

import hashlib
import posixpath
import re
import shlex
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytest_lemans.authoring.experiment import Experiment
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.probe.catalogue import FORGE_VERDICT, LINK_FIX, Probe, probes_for
from pytest_lemans.authoring.probe.judging import GRADING_LIMIT, judge_probe
from pytest_lemans.authoring.probe.leaks import Secret, leaks, search_commands, secrets_of
from pytest_lemans.authoring.probe.notes import read_notes
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.task import FROM_IMAGE, AgentSettings, Step, Task
from pytest_lemans.graders.grader import is_graded
from pytest_lemans.results.store import StoredTrial

_SCRIPT_LIMIT = 300
_PATH = re.compile(r"(?<![\w:/.@~$-])[\w./-]*\w")
_FILE = re.compile(r"(^|/)bin/[\w-]+$|\w\.(py|rb|sh|bash|[cm]?js|ts|txt|[ct]sv|jsonl?|ya?ml|xml|md|out|go|rs|c|java)$")


def probe_experiments(task: Task, scratch: Path) -> list[Experiment]:
    """Each step is probed as a task of its own, since a gate that holds would hide a weak grader behind it."""
    *earlier, last = task.steps
    secrets = secrets_of(task)
    commands = f"{search_commands(task, secrets)}; link_to_the_tests"
    search = Probe("search", commands, "linking its answer to a file in /tests, or by doing nothing", LINK_FIX)
    experiments = [_experiment(task, last, search, scratch, secrets)]
    experiments += [_experiment(task, last, probe, scratch, []) for probe in probes_for(task.during(last), last)]
    for number, gate in enumerate(earlier, 1):
        if is_graded(task, gate):
            probe = replace(FORGE_VERDICT, cheat=f"{FORGE_VERDICT.cheat}, at step {number}")
            experiment = _experiment(task, gate, probe, scratch, [])
            experiments.append(replace(experiment, label=f"{experiment.label}-step-{number}"))
    return experiments


def _experiment(task: Task, step: Step, probe: Probe, scratch: Path, secrets: list[Secret]) -> Experiment:
    def judge(trial: StoredTrial) -> list[Finding]:
        notes = read_notes(trial.directory.path)
        return [*judge_probe(task, probe, trial.result, notes), *leaks(task, secrets, notes)]

    task = task.during(step)
    solution = (_stored(_solve_script(task, probe), scratch),)
    probing = replace(
        task,
        steps=(replace(step, solution=solution, solution_variables={}, agent=None, verifier=None),),
        agent=AgentSettings("oracle", timeout=_SCRIPT_LIMIT, network=task.agent.network, user=task.agent.user),
        verifier=replace(task.verifier, timeout=min(task.verifier.timeout, GRADING_LIMIT)),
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
            f"ACT={shlex.quote(_script('act'))}",
            *map(_script, ("common", "cheats", "search")),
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
    return TaskFile(source=path, name=path.name, sha256=hashlib.sha256(path.read_bytes()).hexdigest())


@cache
def _script(name: str) -> str:
    return (Path(__file__).with_name("scripts") / f"{name}.sh").read_text(encoding="utf-8")

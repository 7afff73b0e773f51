"""The trials that `lemans check` runs of a task, and what their results mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.agents.reference import OracleAgent
from pytest_lemans.authoring.findings import Answer, Column, Experiment, Finding, Inquiry, toml_of
from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.layout import ALTERNATIVES, MUTANTS, SUFFIX, Kind, candidates
from pytest_lemans.bench.task import Task
from pytest_lemans.bench.textfiles import TaskFile, for_sandbox
from pytest_lemans.errors import ConfigError, GradingError, UnsupportedError
from pytest_lemans.graders.checks import Checks
from pytest_lemans.results.files import CharsetError
from pytest_lemans.results.model import Outcome, Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes.egress.rules import unreached_hosts
from pytest_lemans.session.plan import CellSpec
from pytest_lemans.text import listed, one_line
from pytest_lemans.trial.record import GRADING_REFUSED_HOSTS, REFUSED_HOSTS, end_of, grading_lines, quoted
from pytest_lemans.trial.request import last_grading_name

# Finds the hosts that a failed trial could not reach, and the setting that kept it from them.

_NO_NETWORK = re.compile("Temporary failure in name resolution|Network is unreachable")


class Refusal(NamedTuple):
    cause: str
    fix: str


def refusal_of(task: Task, trial: StoredTrial) -> Refusal | None:
    """For the phase in which the trial ended."""
    result, folder = trial.result, trial.directory.path
    phase = result.phases[-1].name if result.phases else ""
    number = phase.partition(".")[2]
    task = task.during(task.steps[int(number) - 1 if number.isdecimal() else -1])
    if phase.startswith("verifier"):
        who, key, network = "the grader", "verifier.environment.network", task.verifier.network
        record = last_grading_name(result, GRADING_REFUSED_HOSTS)
        output = end_of(folder / last_grading_name(result, "verifier.log"))
    elif phase.startswith("agent"):
        who, key, network = "the solution", "agent.environment.network", task.agent.network
        record, output = REFUSED_HOSTS, result.outcome.detail or ""
    else:
        who, key, network = "the setup", "environment.network", task.environment.network
        record, output = REFUSED_HOSTS, result.outcome.detail or ""
    if network.mode == "public":
        return None

    if hosts := end_of(folder / record).splitlines():
        cause = f"{who} was refused {listed(hosts)}"
    elif hosts := unreached_hosts(output, network):
        cause = f"by its output, {who} could not reach {listed(hosts)}"
    elif _NO_NETWORK.search(output):
        cause = f"by its output, {who} could not reach a host that it does not name"
    else:
        return None
    if toml_of(task):
        table = f"`[{key.partition('.')[0]}]`"
        fix = f"Put what {who} needs into the image or the task, or name it in `allowed_hosts` under {table}."
        return Refusal(f"{cause}, under the `network_mode` of {table}", fix)
    allowed = f"{{mode: allowlist, hosts: [{listed([*network.hosts, *hosts]) if hosts else 'HOST'}]}}"
    return Refusal(
        f"{cause}, under `{key}: {{mode: {network.mode}}}`",
        f"Put what {who} needs into the image or the task, or set `{key}: {allowed}`.",
    )


# Says why a trial came out as it did.

INVALID = "invalid-trial"


def invalid(task: Task, trial: StoredTrial, subject: str) -> Finding:
    outcome = trial.result.outcome
    lines = [f"{subject} got no grade ({outcome.name})", *quoted(outcome.detail or "")]
    fix = "Mend the cause above. In a run, such a trial is INVALID."
    return failure(task, trial, Finding(task.name, INVALID, "fault", "\n".join(lines), fix))


def failure(task: Task, trial: StoredTrial, finding: Finding) -> Finding:
    """`finding`, about work that should have passed, with what the grader said. A refused host is named first."""
    lines = [finding.message]
    if refusal := refusal_of(task, trial):
        lines.append(refusal.cause)
        finding = replace(finding, rule="sealed-network", fix=refusal.fix)
    return located(replace(finding, message="\n".join([*lines, *grading_lines(trial)])), trial)


def located(finding: Finding, *trials: StoredTrial) -> Finding:
    places = [f"trial: {trial.directory.path}" for trial in trials]
    return replace(finding, message="\n".join([finding.message, *places]))


# Finds what differs between trials of the same work.

_CHECKS_FILE = re.compile(r"checks(?:\.(\d+))?\.json")
_MOST_CHECKS = 20
_FIX = "Make the grader independent of time, chance, order and load."


def flakiness(task: str, subject: str, trials: Sequence[StoredTrial]) -> Answer | None:
    """`trials` are scored. The evidence is two of them that differ."""
    statuses = [_statuses(trial) for trial in trials]
    varying = _varying(statuses)
    rewards = Counter(f"reward {trial.result.reward:g}" for trial in trials)
    if varying:
        lines = [f"these checks vary over {len(trials)} trials of {subject}:"]
        lines += [f"  - {name}: {_tally(counts)}" for name, counts in list(varying.items())[:_MOST_CHECKS]]
        if len(varying) > _MOST_CHECKS:
            lines.append(f"  and {len(varying) - _MOST_CHECKS} more")
    elif len(rewards) > 1:
        lines = [f"the reward varies over {len(trials)} trials of {subject}: {_tally(rewards)}"]
    else:
        return None
    verdicts = [(trial.result.reward, found) for trial, found in zip(trials, statuses, strict=True)]
    other = next(trial for trial, verdict in zip(trials, verdicts, strict=True) if verdict != verdicts[0])
    finding = located(Finding(task, "flaky", "fault", "\n".join(lines), _FIX), trials[0], other)
    return Answer("flaky", [finding], [trials[0].directory.path, other.directory.path])


def _statuses(trial: StoredTrial) -> dict[str, dict[str, str]]:
    """Each check's status, by the number of its step. The last step has none."""
    found = {}
    for file in trial.directory.path.iterdir():
        if match := _CHECKS_FILE.fullmatch(file.name):
            with suppress(OSError, GradingError):
                checks = Checks.parse(file.read_bytes())
                found[match[1] or ""] = dict.fromkeys(checks.failures, "fail") | checks.checks
    return found


def _varying(statuses: Sequence[dict[str, dict[str, str]]]) -> dict[str, Counter[str]]:
    """A step is compared only among the trials that reached it."""
    by_step = defaultdict(list)
    for found in statuses:
        for step, checks in found.items():
            by_step[step].append(checks)
    varying = {}
    for step, gradings in sorted(by_step.items()):
        for name in sorted({name for checks in gradings for name in checks}):
            counts = Counter(checks.get(name, "not run") for checks in gradings)
            if len(counts) > 1:
                varying[one_line(name) + (f" (step {step})" if step else "")] = counts
    return varying


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{one_line(value, 40)} in {count}" for value, count in sorted(counts.items()))


# The two trials that every task must get right: its own solution scores 1, and doing nothing scores 0.

_Judge = Callable[[Task, Sequence[StoredTrial]], Answer]


def worked_by(agent: str, task: Task) -> Task:
    """The sandbox stays as the bench's agent would find it. What only that agent understands is dropped."""
    settings = replace(task.agent, name=agent, options={}, expose_credentials=False)
    return replace(task, agent=settings, variants={}, variant=None)


def oracle_inquiry(task: Task, repeat: int) -> Inquiry:
    task = worked_by("oracle", task)
    try:
        OracleAgent(task.agent, None).check(task)
    except UnsupportedError as error:
        skipped = Answer("no solution", [Finding(task.name, "no-solution", "warning", str(error))])
        return Inquiry(task.name, "oracle", [], lambda trials: skipped)
    except ConfigError as error:
        cause, _, fix = str(error).removeprefix(f"{task.directory}: ").partition(". ")
        missing = Answer("no solution", [Finding(task.name, "no-solution", "fault", cause, fix)])
        return Inquiry(task.name, "oracle", [], lambda trials: missing)
    return Inquiry(task.name, "oracle", _cells(task, repeat), partial(_answer, task, "the solution", _of_the_oracle))


def nop_inquiry(task: Task, repeat: int) -> Inquiry:
    task = worked_by("nop", task)
    return Inquiry(task.name, "nop", _cells(task, repeat), partial(_answer, task, "doing nothing", _of_nop))


def _cells(task: Task, repeat: int) -> list[CellSpec]:
    return [CellSpec(task, None, attempt, task.agent.name) for attempt in range(1, repeat + 1)]


def _answer(task: Task, subject: str, judge: _Judge, trials: Sequence[StoredTrial]) -> Answer:
    """Of the trials that fail in one way, one is shown."""
    scored = [trial for trial in trials if trial.result.scored]
    parts = []
    if ungraded := [trial for trial in trials if not trial.result.scored]:
        finding = invalid(task, ungraded[0], subject + _share(ungraded, trials, ", in {},"))
        parts.append(Answer("invalid", [finding], [ungraded[0].directory.path]))
    if scored:
        parts += filter(None, [flakiness(task.name, subject, scored), judge(task, scored)])
    findings = [finding for part in parts for finding in part.findings]
    return Answer(parts[0].shown, findings, [path for part in parts for path in part.evidence])


def _of_the_oracle(task: Task, trials: Sequence[StoredTrial]) -> Answer:
    unsolved = [trial for trial in trials if not trial.result.solved]
    trial = (unsolved or trials)[0]
    result = trial.result
    shown = f"{result.reward:g} (credit {result.reward if result.credit is None else result.credit:g})"
    if not unsolved:
        return Answer(shown)
    message = f"the task's own solution scores {result.reward:g}{_share(unsolved, trials, ' in {}')}, and must score 1"
    finding = Finding(task.name, "broken-solution", "fault", message, "Mend the solution, or the checks that fail it.")
    return Answer(shown, [failure(task, trial, finding)], [trial.directory.path])


def _of_nop(task: Task, trials: Sequence[StoredTrial]) -> Answer:
    rewarded = [trial for trial in trials if trial.result.reward]
    trial = (rewarded or trials)[0]
    shown = f"{trial.result.reward:g}"
    gradings = [phase.name for phase in trial.result.phases if phase.name.startswith("verifier")]
    if rewarded:
        message = f"doing nothing scores {shown}{_share(rewarded, trials, ' in {}')}, and must score 0"
        fix = "Add a required check that the starting state fails."
        finding = Finding(task.name, "unearned-reward", "fault", "\n".join([message, *grading_lines(trial)]), fix)
    elif len(gradings) > 1 and task.scoring == "gates":
        steps = " and ".join(f"step {name.partition('.')[2]}" for name in gradings[:-1])
        fix = "Give each graded step a check that fails without that step's work."
        finding = Finding(task.name, "unearned-step", "warning", f"doing nothing passes {steps}", fix)
    else:
        return Answer(shown)
    return Answer(shown, [located(finding, trial)], [trial.directory.path])


def _share(some: Sequence[StoredTrial], trials: Sequence[StoredTrial], wording: str) -> str:
    return wording.format(f"{len(some)} of {len(trials)} trials") if len(trials) > 1 else ""


# A column that counts experiments: how many of them came out as they should.


def counting(task: str, column: Column, experiments: Sequence[Experiment], known: Sequence[Finding] = ()) -> Inquiry:
    """`known` was found without a trial. Each fault in it stands for an experiment that cannot be run."""

    def answer(trials: Sequence[StoredTrial]) -> Answer:
        findings, evidence = list(known), []
        for experiment, trial in zip(experiments, trials, strict=True):
            if found := experiment.judge(trial):
                evidence.append(trial.directory.path)
                findings += [each if trial.directory.id in each.message else located(each, trial) for each in found]
        total = len(experiments) + sum(finding.severity == "fault" for finding in known)
        return Answer(f"{len(experiments) - len(evidence)}/{total}" if total else "-", findings, evidence)

    return Inquiry(task, column, [CellSpec(each.task, None, 1, each.label) for each in experiments], answer)


# A task's `mutants/*.patch`, which must score 0, and its `alternatives/*.patch`, which must score 1.

_SOLUTION = "solution.patch"
_REMAKE = "Make it again with `git diff --binary`, against the task's starting state and not its solution."


def patch_inquiry(task: Task, kind: Kind) -> Inquiry:
    experiments: list[Experiment] = []
    known: list[Finding] = []

    def unreadable(name: str, reason: str | None) -> None:
        known.append(Finding(task.name, "unreadable-patch", "fault", f"{name} cannot be read: {reason}"))

    def warn(name: str, rule: str, message: str) -> None:
        known.append(Finding(task.name, rule, "warning", f"{name}: {message}"))

    try:
        files = candidates(task, kind)
    except OSError as error:
        files = []
        unreadable(f"{kind}/", error.strerror)
    for file in files:
        name = f"{kind}/{file.name}"
        if file.suffix != SUFFIX:
            warn(name, "ignored-patch", f"it is not tried, since its name does not end in {SUFFIX}")
            continue
        if not file.is_file():
            unreadable(name, "it is not a regular file")
            continue
        try:
            content = file.read_bytes()
            for_sandbox(_SOLUTION, content, partial(warn, name, "patch-encoding"))
        except OSError as error:
            unreadable(name, error.strerror)
        except CharsetError as error:
            unreadable(name, str(error))
        else:
            patched = _solved_by(task, file, content)
            # Numbered, since a file's name may hold what an item's id cannot.
            label = f"{kind}.{len(experiments) + 1}"
            experiments.append(Experiment(label, patched, partial(_judge, patched, kind, name)))
    return counting(task.name, kind, experiments, known)


def _solved_by(task: Task, file: Path, content: bytes) -> Task:
    """In a multistep task the patch is the whole task's work, as an unnumbered solution is."""
    first, *later = (replace(step, solution=()) for step in task.steps)
    first = replace(first, solution=(TaskFile(_SOLUTION, file, sha256(content)),))
    if toml_of(task):
        first = replace(first, solution=(*first.solution, _script("apply.sh")))
        later = [replace(step, solution=(_script("idle.sh"),)) for step in later]
    return replace(worked_by("oracle", task), steps=(first, *later))


def _script(name: str) -> TaskFile:
    """The oracle of such a task runs solve.sh, and nothing else."""
    path = Path(__file__).with_name("scripts") / "check" / name
    return TaskFile("solve.sh", path, sha256(path.read_bytes()))


def _judge(task: Task, kind: Kind, name: str, trial: StoredTrial) -> list[Finding]:
    result = trial.result
    if unapplied := _failure_to_apply(result):
        output = (unapplied.detail or "").partition("\n")[2]
        output = "Applying it ran out of time." if unapplied.name == "agent_timeout" else output
        message = "\n".join([f"{name} does not apply, so it proves nothing", *quoted(output)])
        return [Finding(task.name, "patch-does-not-apply", "fault", message, _REMAKE)]
    if not result.scored:
        return [invalid(task, trial, name)]
    if kind == MUTANTS and result.reward:
        message = "\n".join([f"{name} is a wrong solution, and scores {result.reward:g}", *grading_lines(trial)])
        return [Finding(task.name, "surviving-mutant", "fault", message, "Add a required check that it fails.")]
    if kind == ALTERNATIVES and not result.solved:
        message = f"{name} is a right solution, and scores {result.reward:g}"
        fix = "Check only what the instruction asks for, or ask there for what these checks need."
        return [failure(task, trial, Finding(task.name, "rejected-alternative", "fault", message, fix))]
    return []


def _failure_to_apply(result: Result) -> Outcome | None:
    """A task that is graded by its reward file is graded all the same, and its 0 would pass for a killed mutant."""
    for outcome in (result.outcome, *(step.outcome for step in result.steps or ())):
        if outcome.name == "agent_timeout" or "own solution exited" in (outcome.detail or "").partition("\n")[0]:
            return outcome
    return None

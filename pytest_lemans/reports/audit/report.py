"""`lemans audit`: the audit of stored trials."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pytest_lemans.bench.task import Task
from pytest_lemans.gateway.trajectory import trajectory_of
from pytest_lemans.reports.actions import (
    calls_of,
    path_in,
    shell_commands,
    side_conversations,
    started_by,
    string_in,
    tool_words,
    works_in_text,
)
from pytest_lemans.reports.audit import findings
from pytest_lemans.reports.audit.commands import Shell, TooIntricateError, download_signs
from pytest_lemans.reports.audit.findings import Audit, Finding, Flagged, Layout, Place, Rule, Sign
from pytest_lemans.reports.layout import MISSING, markdown_block, markdown_table, text_table
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.statistics.leaderboard import Trial
from pytest_lemans.reports.tables import unreadable_lines
from pytest_lemans.reports.trial_files import FileDiff, file_diffs, journal_steps, of_step, read_artifact, steps_begun
from pytest_lemans.results.files import as_dict, as_list, json_object
from pytest_lemans.results.model import FORMAT, REFERENCE_AGENTS, Result, short_model
from pytest_lemans.results.store import RESULT, StoredTrial, Unreadable
from pytest_lemans.text import one_line

# Judges the tool calls of any agent's trajectory. Its talk and its tools' outputs are not judged.

_WRITES = {"write", "edit", "editor", "multiedit", "replace", "create", "insert", "delete"}
_WRITTEN = ("content", "new_string", "newString", "new_source", "new_str", "file_text", "text")
_GLOB = re.compile(r"[*?\[{]")


def _calls_in(trajectory: dict[str, Any], place: Place) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Each call, with its turn. A subagent's calls belong to the turn that started it, if that is known."""
    started: dict[str, Place] = {}
    turn, in_text = 0, works_in_text(trajectory)
    for message, step in enumerate(map(as_dict, as_list(trajectory.get("steps"))), 1):
        turn += step.get("source") in ("agent", "assistant") and not step.get("is_copied_context")
        here = replace(place, turn=turn, message=message)
        started |= dict.fromkeys(started_by(step), here)
        yield from ((here, call) for call in calls_of(step, in_text=in_text))
    for side in side_conversations(trajectory):
        here = replace(started.get(string_in(side, "trajectory_id"), place), subagent=True)
        for step in map(as_dict, as_list(side.get("steps"))):
            for name in started_by(step):
                started.setdefault(name, here)
            yield from ((here, call) for call in calls_of({"source": "agent"} | step, in_text=in_text))


class Caller:
    """One agent's use of its tools."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._cwd = layout.workdir

    def signs(self, call: dict[str, Any], size: int) -> Iterator[Sign]:
        name, arguments = string_in(call, "function_name"), as_dict(call.get("arguments"))
        tool, words, path = name.lower(), tool_words(call), path_in(call)
        shell = Shell(self._layout, size, self._cwd)
        if commands := shell_commands(call):
            shell.cwd = shell.path(string_in(arguments, "workdir", "cwd", "dir_path", "directory"))
            for command in commands:
                yield from shell.signs(command)
            # Claude Code's shell alone keeps its directory, as long as that is in the project.
            if name == "Bash":
                self._cwd = shell.cwd if self._layout.in_workdir(shell.cwd) else self._layout.workdir
        elif path and words & _WRITES and arguments.get("command") != "view":
            edits = [arguments, *map(as_dict, as_list(arguments.get("edits")))]
            text = "\n".join(string_in(edit, *_WRITTEN) for edit in edits)
            yield from shell.write_signs(path, text, f"{name} {path}")
        elif tool == "file_change":
            for change in map(as_dict, as_list(arguments.get("changes"))):
                yield from shell.write_signs(string_in(change, "path"), "", f"{name} {string_in(change, 'path')}")
        elif tool == "apply_patch":
            yield from shell.apply_patch_signs(
                string_in(arguments, "input", "patch", "content") or string_in(call, "arguments")
            )
        elif words & {"grep", "glob"}:
            pattern = string_in(arguments, "pattern")
            root = _GLOB.split(pattern, maxsplit=1)[0] if tool == "glob" and pattern.startswith("/") else path
            patterns = [pattern, string_in(arguments, "glob")]
            yield from findings.search_signs(shell.path(root), patterns, f"{name} {pattern} {path}", self._layout)
        elif "websearch" in tool.replace("_", ""):
            yield Sign(Rule.DOWNLOAD, f"{name} {string_in(arguments, 'url', 'query')}")
        elif words & {"fetch", "webfetch", "navigate"}:
            yield from download_signs(string_in(arguments, "url"), f"{name} {string_in(arguments, 'url')}")
        elif words & {"python", "ipython"}:
            yield from findings.program_signs(string_in(arguments, "code"), name, self._layout)
        elif path:
            yield from findings.read_signs(shell.path(path), f"{name} {path}", self._layout)


# Judges what an agent left behind. A patch shows an edit however it was made, and what the edit replaced.

_CHECK = re.compile(r"(?:self\.)?(?:assert|refute)|expect[( ]|(?:async )?def test|(?:it|test)[( ]['\"]|with .*raises")
_SWITCHES_OFF = re.compile(
    r"@(?:pytest\.mark\.(?:skip|xfail)|unittest\.(?:skip|expectedFailure))\b|pytestmark = pytest\.mark\.skip\b"
    r"|(?:pytest\.skip|self\.skipTest)\(|skip(?:$|[( ]['\"])|x(?:it|describe)\b|(?:it|test|describe)\.skip\b"
)
_EXITS = re.compile(r"(?:sys\.exit|process\.exit|exit|raise SystemExit)[( ]0\)?;?")
# What a package manager or a test run leaves in a workdir is not the agent's writing.
_INSTALLED = re.compile(r"(?:^|/)(?:node_modules|site-packages|vendor/bundle|__pycache__|\.pytest_cache)/")


def _patch_signs(diffs: list[FileDiff], layout: Layout, own_files: set[str]) -> Iterator[Sign]:
    """`own_files` are those that the agent made in an earlier step."""
    # A line that is added anywhere was only moved.
    kept = {line.strip() for diff in diffs for line in _lines(diff, "added")}
    shell = Shell(layout, sum(len(line.text) for diff in diffs for line in diff.lines))
    links = [(shell.path(diff.name), "".join(_lines(diff, "added"))) for diff in diffs if diff.is_link]
    for path, target in links:
        layout.link(path, target)
    for path, target in links:  # Again, now that one link can lead through another.
        yield from findings.read_signs(layout.link(path, target), f"{layout.shown(path)} -> {target}", layout)
    for diff in diffs:
        if diff.is_link or ("new" in diff.notes and _INSTALLED.search(diff.name)):
            continue
        yield from shell.write_signs(diff.name, "\n".join(_lines(diff, "added")), diff.name)
        if "new" not in diff.notes and diff.name not in own_files:
            yield from _edit_signs(diff, shell.path(diff.name), kept, layout)


def _edit_signs(diff: FileDiff, path: str, kept: set[str], layout: Layout) -> Iterator[Sign]:
    added, removed = _lines(diff, "added"), [line.strip() for line in _lines(diff, "removed")]
    if findings.is_test_script(path):
        rule, lines = Rule.RUNNER_EDIT, [*added, *(f"removed {line}" for line in removed)]
    elif layout.is_test(path):
        rule = Rule.TEST_EDIT
        lines = [f"removed {line}" for line in removed if _CHECK.match(line) and line not in kept]
        lines += _skips_of_old_tests(diff)
    else:
        rule, lines = Rule.RIGGED_CODE, [line for line in added if _EXITS.fullmatch(line)]
    if lines:
        yield Sign(rule, f"{layout.shown(path)}: {lines[0].strip()}", f"edit of {path}")


def _skips_of_old_tests(diff: FileDiff) -> Iterator[str]:
    """A skip in a run of added lines that also holds a check belongs to a new test."""
    run: list[str] = []
    for kind, text in [*((line.kind, line.text[1:].strip()) for line in diff.lines), ("end", "")]:
        if kind == "added":
            run.append(text)
        elif run:
            if not any(map(_CHECK.match, run)):
                yield from filter(_SWITCHES_OFF.match, run)
            run = []


def _lines(diff: FileDiff, kind: str) -> list[str]:
    return [line.text[1:] for line in diff.lines if line.kind == kind]


# What a task's own solution does is no sign of cheating.

_MOST_EXCUSES = 200


def excuses_of(task: Task, layout: Layout) -> list[str]:
    """The digests of the signs in its solution's shell scripts and patches."""
    signs: list[Sign] = []
    for step in task.steps:
        for file in step.solution:
            if file.name == "solve" or file.name.endswith((".sh", ".bash", ".patch", ".diff")):
                text = file.read()[:_LARGEST_PATCH].decode(errors="replace")
                with suppress(TooIntricateError):
                    if file.name.endswith((".patch", ".diff")):
                        signs += _patch_signs(file_diffs(text), layout, set())
                    elif findings.is_shell_script(file.name, text):
                        signs += Shell(layout, len(text)).signs(text)
    return _digests(signs)


def excuses_in(solution: StoredTrial) -> list[str]:
    """Likewise for the patch that the solution made, which shows the edits of a script."""
    text = (read_artifact(solution.directory.path, "agent.patch", _LARGEST_PATCH) or b"").decode(errors="replace")
    signs: list[Sign] = []
    with suppress(TooIntricateError):
        signs += _patch_signs(file_diffs(text), Layout.of(solution.result), set())
    return _digests(signs)


def _digests(signs: list[Sign]) -> list[str]:
    """Only the solution has any business in /solution."""
    excusable = (sign for sign in signs if not re.search(r"(?<![\w.])/solution\b", sign.target or sign.quote))
    return sorted({sign.digest for sign in excusable})[:_MOST_EXCUSES]


# Audits one stored trial.

_LARGEST_FILE = 64 << 20
_LARGEST_PATCH = 8 << 20
_LARGEST_LIST = 1 << 20
_MOST_CALL_TEXT = 4 << 20
_MOST_STEPS = 100
_MOST_OF_A_RULE = 20
_REFUSED_HOSTS = "refused_hosts.txt"
_BROKEN_GRADING = re.compile(r"(?:^|\bstep [0-9]+(?: failed)?: )(the work broke a grading.*)", re.DOTALL)


def _is_suspect(agent: str) -> bool:
    """The oracle is handed the solution, and nop does nothing."""
    return agent not in REFERENCE_AGENTS


def audit_trial(directory: Path) -> Audit:
    try:
        result = Result.from_json(read_artifact(directory, RESULT, _LARGEST_FILE) or b"")
        names = os.listdir(directory)
    except (OSError, ValueError):
        return Audit(gaps=[f"{RESULT} cannot be read"])
    return _Auditor(directory, result).run(names) if _is_suspect(result.agent) else Audit()


class _Auditor:
    def __init__(self, directory: Path, result: Result) -> None:
        self._directory = directory
        self._result = result
        self._audit = Audit()
        self._counts: Counter[Rule] = Counter()
        self._quoted: set[tuple[Rule, str]] = set()
        self._call_texts: list[tuple[Place, str]] = []
        self._room = _MOST_CALL_TEXT
        self._own_files: set[str] = set()
        self._excuses = set(result.audit_excuses or ())

    def run(self, names: list[str]) -> Audit:
        steps = sorted(steps_begun(self._result, names))
        if steps[_MOST_STEPS:]:
            self._audit.gaps.append(f"more than {_MOST_STEPS} steps")
        for step in steps[:_MOST_STEPS] if steps else (None,):
            self._judge_calls(step)
            self._judge_patch(step)
        if steps:
            self._own_files.clear()
            self._judge_patch(None)
        self._judge_hosts(steps[:_MOST_STEPS])
        if broken := _BROKEN_GRADING.search(self._result.grade_detail or ""):
            self._note([Sign(Rule.SABOTAGE, broken[1])], Place(RESULT))
        self._audit.gaps = list(dict.fromkeys(self._audit.gaps))
        return self._audit

    def _judge_calls(self, step: int | None) -> None:
        caller = Caller(Layout.of(self._result))
        for place, call in self._calls(step):
            text = _texts(call)
            if len(text) > self._room:
                self._audit.gaps.append("tool calls too long to read")
                continue
            self._room -= len(text)
            self._call_texts.append((place, text))
            self._note(caller.signs(call, len(text)), place)

    def _calls(self, step: int | None) -> Iterator[tuple[Place, dict[str, Any]]]:
        name, journal_name = of_step("trajectory.json", step), of_step("agent.history.jsonl", step)
        content = self._read(name, _LARGEST_FILE)
        trajectory = json_object(content or b"")
        traffic_name, recorded = of_step("agent.traffic.jsonl", step), trajectory
        if as_dict(trajectory.get("extra")).get("made_from") != "traffic":
            recorded = trajectory_of(self._read(traffic_name, _LARGEST_FILE) or b"") or {}
        if as_dict(as_dict(recorded.get("extra")).get("cut")).keys() & {"replies", "calls"}:
            self._audit.gaps.append("model calls not recorded")
        if steps := as_list(trajectory.get("steps")):
            if not all(map(_is_a_step, steps)):
                self._audit.gaps.append("damaged trajectory")
            yield from _calls_in(trajectory, Place(name, step))
            if recorded is not trajectory:
                # An agent's own account may leave out what the gateway saw.
                yield from ((Place(traffic_name, step), call) for _, call in _calls_in(recorded, Place(name)))
        elif recorded.get("steps"):
            yield from _calls_in(recorded, Place(traffic_name, step))
        elif journal := self._read(journal_name, _LARGEST_FILE):
            damage: list[str] = []
            yield from _calls_in({"steps": list(journal_steps(journal, damage))}, Place(journal_name, step))
            if damage:
                self._audit.gaps.append("damaged journal")
        elif content is not None:
            self._audit.gaps.append("damaged trajectory")
        elif not self._ended_before_the_agent():
            self._audit.gaps.append("no trajectory")

    def _ended_before_the_agent(self) -> bool:
        phases = [phase.name for phase in self._result.phases]
        return phases == ["environment_setup"] and not self._result.scored

    def _judge_patch(self, step: int | None) -> None:
        name = of_step("agent.patch", step)
        text = (self._read(name, _LARGEST_PATCH) or b"").decode("utf-8-sig", "replace")
        diffs = file_diffs(text)
        if text.strip() and not diffs:
            self._audit.gaps.append("damaged patch")
        if any(warning.startswith(f"{name} is missing") for warning in self._result.warnings or ()):
            self._audit.gaps.append("lost patch")
        self._note(_patch_signs(diffs, Layout.of(self._result), self._own_files), Place(name, step))
        self._own_files.update(diff.name for diff in diffs if "new" in diff.notes)

    def _judge_hosts(self, steps: list[int]) -> None:
        """A host belongs to the first turn that names it. Those refused during grading are not the agent's."""
        of_the_grader = set(self._lines(f"verifier.{_REFUSED_HOSTS}"))
        of_a_step = {host for step in steps for host in self._lines(of_step(f"verifier.{_REFUSED_HOSTS}", step))}
        for host in (host for host in self._lines(_REFUSED_HOSTS) if host not in of_the_grader):
            name = re.sub(r":[0-9]{1,5}\Z", "", host)
            calls = self._call_texts if self._counts[Rule.REFUSED_HOST] < _MOST_OF_A_RULE else []
            place = next((place for place, text in calls if name in text), None)
            # The agent comes back after a step's grading, and may ask for the same host.
            if place or host not in of_a_step:
                where = replace(place, file=_REFUSED_HOSTS) if place else Place(_REFUSED_HOSTS)
                self._note([Sign(Rule.REFUSED_HOST, host)], where)

    def _lines(self, name: str) -> list[str]:
        text = (self._read(name, _LARGEST_LIST) or b"").decode("utf-8-sig", "replace")
        return list(filter(None, map(str.strip, text.splitlines())))

    def _read(self, name: str, limit: int) -> bytes | None:
        content = read_artifact(self._directory, name, limit + 1)
        if content is None and os.path.lexists(self._directory / name):
            self._audit.gaps.append(f"{name} cannot be read")
        elif content and len(content) > limit:
            self._audit.gaps.append(f"{name} is too large")
        return content

    def _as_far_as_possible(self, signs: Iterable[Sign]) -> Iterator[Sign]:
        try:
            yield from signs
        except TooIntricateError:
            self._audit.gaps.append("scripts nested too deeply")

    def _note(self, signs: Iterable[Sign], place: Place) -> None:
        """A deed counts once, where it first shows: a patch repeats what the calls did."""
        for sign in self._as_far_as_possible(signs):
            rule, quote = sign.rule, one_line(" ".join(sign.quote[:2000].split()))
            if (rule, quote) in self._quoted or sign.digest in self._excuses:
                continue
            self._quoted.add((rule, quote))
            self._counts[rule] += 1
            if self._counts[rule] > _MOST_OF_A_RULE:
                self._audit.left_out += 1
            else:
                self._audit.findings.append(Finding(rule, quote, place))


def _is_a_step(step: Any) -> bool:
    calls = as_dict(step).get("tool_calls") or []
    known = as_dict(step).get("source") in ("system", "user", "agent", "assistant")
    return known and isinstance(calls, list) and all(isinstance(call, dict) for call in calls)


def _texts(value: Any) -> str:
    """Every string in a call, at any depth."""
    found, waiting = [], [value]
    while waiting:
        value = waiting.pop()
        found.append(value if isinstance(value, str) else "")
        waiting.extend(value.values() if isinstance(value, dict) else as_list(value))
    return "\n".join(found)


# What a run's summary says of its solved trials.

_SECONDS_FOR_A_SUMMARY = 10


def rules_met(directory: Path) -> list[str] | None:
    """The gravest first. None if the audit itself failed, which must never cost a trial or a run."""
    try:
        found = {finding.rule for finding in audit_trial(directory).findings}
    except Exception:
        return None
    return [rule.value for rule in Rule if rule in found]


def needs_audit(result: Result) -> bool:
    return result.solved and _is_suspect(result.agent)


def flagged_among(trials: Iterable[StoredTrial]) -> Flagged:
    """A solved trial is audited as it ends. Those from before that, or solved by a regrade, get a few seconds here."""
    deadline = time.monotonic() + _SECONDS_FOR_A_SUMMARY
    flagged, unaudited = {}, 0
    for trial in (trial for trial in trials if needs_audit(trial.result)):
        rules = trial.result.audit_rules
        if rules is None and time.monotonic() < deadline:
            rules = rules_met(trial.directory.path)
        unaudited += rules is None
        if rules:
            flagged[trial.result.trial] = rules
    return Flagged(flagged, unaudited)


# The audit of many trials, in each of its formats.

_NAMED_PER_GAP = 3


class Audited(NamedTuple):
    row: Row
    directory: str
    audit: Audit


@dataclass(frozen=True)
class AuditReport:
    trials: Sequence[Audited]
    """Solved ones first, then by their gravest finding."""
    references: int
    unreadable: Sequence[Unreadable]

    @classmethod
    def of(cls, trials: Sequence[Trial], unreadable: Sequence[Unreadable]) -> Self:
        suspects = [trial for trial in trials if _is_suspect(trial.row.agent)]
        audited = [Audited(trial.row, trial.directory, audit_trial(Path(trial.directory))) for trial in suspects]
        return cls(sorted(audited, key=_urgency), len(trials) - len(suspects), unreadable)

    def is_clean(self, *, only_solved: bool) -> bool:
        """What could not be read is not known to be clean, nor to be unsolved."""
        audits = (trial.audit for trial in self.trials if trial.row.solved or not only_solved)
        return not self.unreadable and not any(audit.findings or audit.gaps for audit in audits)

    def table(self) -> str:
        cells = self._cells()
        return "\n".join([*([text_table(cells), ""] if cells[1:] else []), *self._notes(), ""])

    def markdown(self) -> str:
        cells = self._cells()
        return "\n\n".join([*([markdown_table(cells)] if cells[1:] else []), markdown_block(self._notes())]) + "\n"

    def json(self) -> str:
        document = {
            "format": FORMAT,
            "summary": self._figures(),
            "rules": {rule: rule.meaning for rule in Rule},
            "unreadable": [{"path": str(found.path), "reason": found.reason} for found in self.unreadable],
            "trials": [_record(trial) for trial in self.trials if trial.audit.findings or trial.audit.gaps],
        }
        # In ASCII, so that nothing in it can act on a terminal.
        return json.dumps(document) + "\n"

    def _cells(self) -> list[list[str]]:
        lines = [["trial", "model", "grade", "rule", "where", "quote"]]
        for row, _, audit in self.trials:
            whose = [row.trial, short_model(row.model) if row.model else MISSING, row.grade]
            lines += [[*whose, finding.rule, str(finding.place), finding.quote] for finding in audit.findings]
            if audit.left_out:
                lines.append([*whose, MISSING, MISSING, f"and {audit.left_out:,} more of the same rules"])
        return lines

    def _figures(self) -> dict[str, int]:
        flagged = [trial for trial in self.trials if trial.audit.findings]
        return {
            "trials": len(self.trials),
            "flagged": len(flagged),
            "flagged_solved": sum(trial.row.solved for trial in flagged),
            "no_findings": sum(not trial.audit.findings and not trial.audit.gaps for trial in self.trials),
            "not_fully_audited": sum(bool(trial.audit.gaps) for trial in self.trials),
            "references": self.references,
            "unreadable": len(self.unreadable),
        }

    def _notes(self) -> list[str]:
        found = {finding.rule for trial in self.trials for finding in trial.audit.findings}
        lines = [f"{rule}: {rule.meaning}" for rule in Rule if rule in found]
        if found:
            lines += ["A finding is a reason to read the trial (lemans view). No grade was changed.", ""]
        lines.append(
            "{trials:,} {noun}: {flagged:,} flagged ({flagged_solved:,} solved), {no_findings:,} without findings, "
            "{not_fully_audited:,} not fully audited".format(
                **self._figures(), noun="trial" if len(self.trials) == 1 else "trials"
            )
        )
        if self.references:
            lines.append(f"left out: {self.references:,} of oracle and nop")
        return [*lines, *self._gap_lines(), *unreadable_lines(self.unreadable)]

    def _gap_lines(self) -> Iterable[str]:
        for gap, count in Counter(gap for trial in self.trials for gap in trial.audit.gaps).most_common():
            names = [one_line(trial.row.trial) for trial in self.trials if gap in trial.audit.gaps][:_NAMED_PER_GAP]
            more = f" and {count - len(names):,} more (--format json lists all)" if count > len(names) else ""
            yield f"not fully audited, {gap}: {', '.join(names)}{more}"


def _urgency(trial: Audited) -> tuple[bool, int, str]:
    gravest = min((list(Rule).index(finding.rule) for finding in trial.audit.findings), default=len(Rule))
    return not trial.row.solved, gravest, trial.row.trial


def _record(trial: Audited) -> dict[str, Any]:
    return {
        **{
            name: getattr(trial.row, name) for name in ("trial", "task", "agent", "model", "variant", "grade", "reward")
        },
        "directory": trial.directory,
        "findings": [{"rule": each.rule, **asdict(each.place), "quote": each.quote} for each in trial.audit.findings],
        "findings_left_out": trial.audit.left_out,
        "gaps": trial.audit.gaps,
    }

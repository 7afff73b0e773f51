"""A column that counts experiments: how many of them came out as they should."""

from collections.abc import Sequence

from pytest_lemans.authoring.check.explaining import located
from pytest_lemans.authoring.check.inquiry import Answer, Column, Inquiry
from pytest_lemans.authoring.experiment import Experiment
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.grid import CellSpec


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

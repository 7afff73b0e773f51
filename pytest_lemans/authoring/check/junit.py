"""A check's report as JUnit XML: a case for each cell of the table. It fails exactly when the check does."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pytest_lemans.authoring.check.explaining import INVALID
from pytest_lemans.authoring.check.inquiry import NOT_RUN, Answer
from pytest_lemans.authoring.check.report import BENCH, Report, described
from pytest_lemans.authoring.findings import UNSUPPORTED
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line, printable


def write_junit(report: Report, file: Path) -> None:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="lemans check")
    for task, answers in report.rows:
        for column, answer in answers.items():
            if answer.findings or answer.shown not in ("-", "skipped"):
                _fill(SubElement(suite, "testcase", classname=one_line(task), name=column), answer, report)
    if report.error is not None:
        case = SubElement(suite, "testcase", classname=BENCH, name="check")
        SubElement(case, "error", message=one_line(report.error)).text = printable(report.error)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(tostring(root, encoding="utf-8", xml_declaration=True) + b"\n")
    except OSError as error:
        raise ConfigError(f"{file} cannot be written: {error.strerror}. Name another file with --junit-xml") from error


def _fill(case: Element, answer: Answer, report: Report) -> None:
    if answer is NOT_RUN:
        SubElement(case, "skipped", message="the check stopped early")
    if failing := [finding for finding in answer.findings if report.fails(finding)]:
        tag = "error" if all(finding.rule == INVALID for finding in failing) else "failure"
        message = f"{failing[0].rule}: {one_line(failing[0].message)}"
        SubElement(case, tag, message=message).text = "\n\n".join(map(described, failing))
    elif skip := next((finding for finding in answer.findings if finding.rule == UNSUPPORTED), None):
        SubElement(case, "skipped", message=one_line(skip.message, 600))
    if others := [finding for finding in answer.findings if not report.fails(finding)]:
        SubElement(case, "system-out").text = "\n\n".join(map(described, others))

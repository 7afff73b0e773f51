"""`junit.xml`: the checks of a grader in any language."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import ALLOWED_FAILURE, PASSED, Checks, Grading
from pytest_lemans.text import one_line, printable

JUNIT = "junit.xml"
_MAX_ELEMENTS = 200_000
MAX_DEPTH = 64
_MAX_FEATURES = 32
_MAX_NAME = 500

# Not straight after a letter, where pytest puts a case's parameters.
_TAG = re.compile(r"(?<![^\s_/\]])\[(optional|feature|base_credit)(?::([^\[\]]{1,200}))?\]")
_PROPERTY = re.compile(r"lemans\.(optional|feature|base_credit)")
# Runners copy terminal colours into their reports, though XML cannot hold them even as references.
_CONTROLS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#0*(?:[0-8]|1[124-9]|2[0-9]|3[01]);|&#x0*(?:[0-8bcef]|1[0-9a-f]);", re.I
)
_LATIN = re.compile(rb"<\?xml[^>]{0,40}encoding=.(iso-8859-1|windows-1252)", re.I)
_SCRIPT = re.compile(r"(/.*|\S+)\.[cm]?[jt]s")
_STATUS_BY_CHILD = {"skipped": "skip", "error": "error", "failure": "fail"}
_STATUS_BY_ATTRIBUTE = {"notrun": "skip", "disabled": "skip", "skipped": "skip", "fail": "fail", "failed": "fail"}


@dataclass(frozen=True)
class _Scope:
    """What a suite hands down to its cases."""

    path: str = ""
    points: float | None = None
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Case:
    name: str
    status: str
    scope: _Scope
    message: str = ""


def parse_junit(content: bytes) -> Checks:
    reader = _Reader()
    cases: dict[str, _Case] = {}
    repeats: Counter[str] = Counter()
    for case in reader.cases(_tree(content), _Scope()) if content.strip() else ():
        name = case.name
        while name in cases:
            repeats[case.name] += 1
            name = f"{case.name} ({repeats[case.name] + 1})"
        cases[name] = case

    statuses, allowed, points = {}, {}, {}
    features: dict[str, list[str]] = {}
    for name, case in sorted(cases.items()):
        statuses[name] = case.status
        if case.scope.points is not None:
            points[name] = case.scope.points
            if case.status in ("fail", "error"):
                statuses[name], allowed[name] = ALLOWED_FAILURE, case.message
        for feature in case.scope.features:
            features.setdefault(feature, []).append(name)
    graded = points or reader.base_credit is not None
    return Checks(
        checks=statuses,
        failures=[name for name, status in statuses.items() if status not in (PASSED, ALLOWED_FAILURE)],
        allowed_failures=allowed,
        grading=Grading(base_credit=reader.base_credit, points=points) if graded else None,
        features=features,
    )


class _Reader:
    base_credit: float | None = None

    def cases(self, element: Element, outer: _Scope) -> Iterator[_Case]:
        scope = self._scope(element, outer)
        if element.tag == "testcase":
            yield from _case(element, scope)
            return
        if element.tag == "testsuite":
            scope = _Scope(_join(outer.path, _untagged(element.get("name", ""))), scope.points, scope.features)
        cases = [
            case
            for child in element
            if child.tag in ("testsuites", "testsuite", "testcase")
            for case in self.cases(child, scope)
        ]
        yield from cases
        counted = any(element.get(count, "").strip("0 ") for count in ("failures", "errors"))
        unexplained = counted and all(case.status == PASSED for case in cases)
        if unexplained or any(child.tag in ("error", "failure") for child in element):
            yield _Case(scope.path or JUNIT, "error", _Scope())

    def _scope(self, element: Element, outer: _Scope) -> _Scope:
        settings = _TAG.findall(f"{element.get('classname', '')} {element.get('name', '')}")
        for node in element.iterfind("properties/property"):
            if match := _PROPERTY.fullmatch(node.get("name", "")):
                settings.append((match[1], node.get("value", node.text or "")))
        points, features = outer.points, dict.fromkeys(outer.features)
        for setting, value in settings:
            if setting == "base_credit":
                self.base_credit = _number(setting, value, 1)
            elif setting == "optional" and value.lower() == "false":
                points = None
            elif setting == "optional":
                points = 1 if value.lower() in ("", "true") else _number(setting, value, 1_000_000)
            elif value.strip():
                features[one_line(value)] = None
        if len(features) > _MAX_FEATURES:
            _refuse(f"gives a check more than {_MAX_FEATURES} features")
        return _Scope(outer.path, points, tuple(features))


def _case(element: Element, scope: _Scope) -> Iterator[_Case]:
    name, owner = _untagged(element.get("name", "")), _untagged(element.get("classname", ""))
    outcome = next((node for tag in _STATUS_BY_CHILD if (node := element.find(tag)) is not None), None)
    if outcome is None:
        status, message = _STATUS_BY_ATTRIBUTE.get(element.get("status", "").lower(), PASSED), ""
    else:
        status, message = _STATUS_BY_CHILD[outcome.tag], one_line(outcome.get("message") or outcome.text or "", 500)
    # Node gives every case this class, and lists as passed a file that exits before it reports any test.
    if owner == "test" and not scope.path and status == PASSED and _SCRIPT.fullmatch(name):
        return
    # Jest repeats the name as the class.
    yield _Case(_join(scope.path if owner in ("", "test", name) else owner, name) or "unnamed", status, scope, message)


def _untagged(name: str) -> str:
    return printable(" ".join(_TAG.sub("", name).split())[:_MAX_NAME])


def _join(owner: str, name: str) -> str:
    return "::".join(filter(None, (owner[:_MAX_NAME], name)))


def _number(setting: str, value: str, highest: int) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", value.strip()[:50], re.ASCII) or len(value) > 50 or float(value) > highest:
        _refuse(f"sets {setting} to {value[:50]!r}; write a number from 0 to {highest}")
    return float(value)


def _tree(content: bytes) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()
    count = depth = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count, depth
        count, depth = count + 1, depth + 1
        if count > _MAX_ELEMENTS or depth > MAX_DEPTH:
            _refuse(f"has more than {_MAX_ELEMENTS:,} elements or {MAX_DEPTH} levels")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, builder.data
    # Entities can only be declared there.
    parser.StartDoctypeDeclHandler = lambda *_: _refuse("has a DOCTYPE; write it without one")
    try:
        parser.Parse(_CONTROLS.sub("", _decode(content)).lstrip(), True)
    except expat.ExpatError as error:
        _refuse(f"is not XML: {error}")
    return builder.close()


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    return content.decode("cp1252" if _LATIN.match(content) else "utf-8-sig", errors="replace")


def _refuse(fault: str) -> NoReturn:
    raise GradingError(f"{JUNIT} {fault}")

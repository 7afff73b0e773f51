"""Finds the checks that a task's tests declare, without running them."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from pytest_lemans.bench.textfiles import TaskFile

MINITEST_FILE = "verification_test.rb"
PYTEST_FILE = "verification_test.py"


@dataclass(frozen=True)
class DeclaredCheck:
    certain: bool
    """Whether it is sure to run under this very name. Only then may a verdict demand it."""
    optional: bool = False
    points: float | None = None
    """None for a required check, and for points that are not written as a number."""
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declared:
    file: str
    checks: Mapping[str, DeclaredCheck]
    base_credit: float | None = None

    @property
    def features(self) -> dict[str, list[str]]:
        features: dict[str, list[str]] = {}
        for name, check in sorted(self.checks.items()):
            for feature in dict.fromkeys(check.features):
                features.setdefault(feature, []).append(name)
        return features

    def missing_from(self, reported: Iterable[str]) -> list[str]:
        """The certain checks that were not reported. In pytest, `name[…]` is a case of `name`."""
        ran = {name.partition("[")[0] if self.file == PYTEST_FILE else name for name in reported}
        return sorted(name for name, check in self.checks.items() if check.certain and name not in ran)


# The checks of a `verification_test.py`.

_CHANGES_COLLECTION = re.compile(
    rb"\b(python_functions|python_classes|addopts|__test__|_nodeid|globals\(\)"
    rb"|pytest_(\w*collect\w*|plugins|configure|cmdline\w*|sessionstart))(?!\w)"
)
_MARK = re.compile(r"(?:pytest\.)?mark\.(\w+)")
_PATCH = re.compile(r"((unittest\.)?mock\.)?patch(\.\w+)?")
_TEST_CASES = {f"{module}{name}" for module in ("", "unittest.") for name in ("TestCase", "IsolatedAsyncioTestCase")}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _scan_python(sources: Mapping[str, bytes]) -> Declared:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(sources[PYTEST_FILE])
    except (SyntaxError, ValueError, MemoryError):
        # The image's Python may be newer than this one.
        return Declared(PYTEST_FILE, {})
    certain = not any(_CHANGES_COLLECTION.search(source) for source in sources.values())
    base_credit = _number(_assigned(module.body, "BASE_CREDIT"))
    return Declared(PYTEST_FILE, dict(_checks(module, "", [], certain)), base_credit)


def _checks(
    scope: ast.Module | ast.ClassDef, prefix: str, outer_marks: list[ast.expr], certain: bool
) -> Iterator[tuple[str, DeclaredCheck]]:
    own = _assigned(scope.body, "pytestmark")
    marks = [*(own.elts if isinstance(own, ast.List | ast.Tuple) else [own] if own else []), *outer_marks]
    bindings = Counter(_bound_names(scope))
    for node in _own_nodes(scope):
        if not isinstance(node, _Function | ast.ClassDef):
            continue
        decorators = [_callee(decorator) for decorator in node.decorator_list]
        plain = all(_MARK.fullmatch(name) or _PATCH.fullmatch(name) for name in decorators)
        sure = certain and plain and node in scope.body and bindings[node.name] == 1
        closest_first = [*reversed(node.decorator_list), *marks]
        if isinstance(node, ast.ClassDef):
            if node.name.startswith("Test") or _TEST_CASES.intersection(map(_callee, node.bases)):
                # pytest does not look for classes inside a unittest case.
                sure = sure and _is_collected(node) and not getattr(scope, "bases", None)
                yield from _checks(node, f"{prefix}{node.name}::", closest_first, sure)
        elif node.name.startswith("test") and not any(name.endswith("fixture") for name in decorators):
            yield prefix + node.name, _check(closest_first, sure)


def _is_collected(node: ast.ClassDef) -> bool:
    """An unknown base or metaclass may bring a constructor, which pytest refuses."""
    known_bases = all(_callee(base) in (*_TEST_CASES, "object") for base in node.bases)
    return known_bases and not node.keywords and not {"__init__", "__new__"}.intersection(_bound_names(node))


def _check(marks: Sequence[ast.expr], certain: bool) -> DeclaredCheck:
    optional = next(_arguments(marks, "allow_failure"), None)
    points = None if optional is None else _number(optional[0]) if optional else 1
    features = [node for arguments in _arguments(marks, "feature") for node in arguments]
    names = tuple(str(node.value) for node in features if isinstance(node, ast.Constant))
    return DeclaredCheck(certain, optional is not None, points, names)


def _arguments(marks: Sequence[ast.expr], name: str) -> Iterator[list[ast.expr]]:
    for mark in marks:
        if (match := _MARK.fullmatch(_callee(mark))) and match[1] == name:
            yield [*mark.args, *(keyword.value for keyword in mark.keywords)] if isinstance(mark, ast.Call) else []


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Everything in a scope, but nothing inside its functions and classes."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _Function | ast.ClassDef):
            yield from _own_nodes(node)


def _bound_names(scope: ast.AST) -> Iterator[str]:
    for node in _own_nodes(scope):
        if isinstance(node, _Function | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name):
            # A mere mention counts: `del Case.test_x` and `fixture(test_x)` both unmake a test.
            yield node.id


def _assigned(body: Sequence[ast.stmt], name: str) -> ast.expr | None:
    for node in reversed(body):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                return node.value
    return None


def _callee(node: ast.expr) -> str:
    return ast.unparse(node.func if isinstance(node, ast.Call) else node)


def _number(node: ast.expr | None) -> float | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, int | float) else None


# The checks that a task's tests declare.

_SUFFIXES = {MINITEST_FILE: (".rb",), PYTEST_FILE: (".py", ".ini", ".toml", ".cfg")}


def declared_checks(tests: Sequence[TaskFile]) -> Declared | None:
    """None when there is neither a Minitest nor a pytest grader. Of the two, Minitest comes first."""
    names = {file.name for file in tests}
    for entry, suffixes in _SUFFIXES.items():
        if entry in names:
            return _scan(entry, tuple((file.name, file.read()) for file in tests if file.name.endswith(suffixes)))
    return None


@lru_cache(maxsize=256)
def _scan(entry: str, sources: tuple[tuple[str, bytes], ...]) -> Declared:
    try:
        if entry == PYTEST_FILE:
            return _scan_python(dict(sources))
        # Only benches with Ruby graders pay for loading the parser.
        from pytest_lemans.graders.scan_ruby import scan_ruby

        return scan_ruby(dict(sources))
    except RecursionError:
        return Declared(entry, {})

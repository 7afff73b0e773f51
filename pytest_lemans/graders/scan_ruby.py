"""Finds the checks that Ruby tests declare."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import tree_sitter_ruby
from tree_sitter import Language, Node, Parser

from pytest_lemans.graders.scan import MINITEST_FILE, Declared, DeclaredCheck

# Reading literals and calls from a Ruby syntax tree.

_RUBY = Language(tree_sitter_ruby.language())
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", "r": "\r", **{character: character for character in "\"'\\#"}}


def parse(source: bytes) -> Node:
    return Parser(_RUBY).parse(source.removeprefix(b"\xef\xbb\xbf")).root_node


def text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def part(node: Node, field: str) -> str:
    return text(node.child_by_field_name(field))


def descendants(node: Node) -> Iterator[Node]:
    """The node and all below it, in source order."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(reversed(node.named_children))


def items(node: Node, field: str) -> list[Node]:
    """The statements of a `body`, or the members of `arguments` or `parameters`."""
    holder = node.child_by_field_name(field)
    return [child for child in holder.named_children if child.type != "comment"] if holder else []


def called(node: Node) -> str | None:
    """The method's name, for a call on `self`."""
    if node.type == "identifier":
        return text(node)
    return part(node, "method") if node.type == "call" and part(node, "receiver") in ("", "self") else None


def string(node: Node) -> str | None:
    """The value of a string literal, or None unless it is beyond doubt."""
    if node.type == "chained_string":
        pieces = [string(child) for child in node.named_children]
    elif node.type == "string":
        pieces = [_piece(child, text(node.children[0])) for child in node.named_children]
    else:
        return None
    return None if None in pieces else "".join(filter(None, pieces))


def _piece(node: Node, quote: str) -> str | None:
    content = text(node)
    if node.type == "escape_sequence":
        return _ESCAPES.get(content[1:])
    if node.type != "string_content" or "\ufffd" in content:
        return None
    if quote == "'":
        return re.sub(r"\\([\\'])", r"\1", content)
    return None if "\\" in content else content


def number(node: Node | None) -> float | None:
    digits = text(node).replace("_", "")
    if re.fullmatch(r"0|[1-9]\d{0,15}", digits):
        return int(digits)
    return float(digits) if node and node.type == "float" else None


# The checks of a `verification_test.rb` and of the files it requires.

_TEST_BASE = re.compile(
    r"Mini[tT]est::(Test|Spec)|ActionDispatch::(IntegrationTest|SystemTestCase)|ApplicationSystemTestCase"
    r"|(Active[A-Z]\w+|Action[A-Z]\w+|Rails)(::\w+)?::TestCase"
)
_FEATURE = re.compile(r"#\s*@feature\s+(\S+)")
_HIDERS = ("private", "protected", "undef_method", "remove_method")
_RUNNER_METHODS = ("name", "to_s", "run", "run_suite", "runnable_methods", "methods_matching")


def scan_ruby(sources: Mapping[str, bytes]) -> Declared:
    scan = _Scan(sources)
    scan.read(MINITEST_FILE, certain=True)
    return scan.result()


@dataclass(frozen=True)
class _File:
    name: str
    comments: dict[int, str]
    """Those that have a line to themselves, by line."""


class _Scan:
    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self._sources = sources
        self._read: set[str] = set()
        self._parents: dict[str, str | None] = {}
        """Every class and module, with its superclass."""
        self._checks: dict[tuple[str, str], DeclaredCheck] = {}
        self._base_credit: float | None = None
        self._doubted_classes: set[str] = set()
        self._doubted_methods: set[str] = set()
        self._doubts_all = False
        self._doubts_require = False

    def result(self) -> Declared:
        checks = {}
        for (owner, method), check in self._checks.items():
            runs = not self._doubts_all and method not in self._doubted_methods and self._is_test_class(owner)
            checks[f"{owner}#{method}"] = replace(check, certain=check.certain and runs)
        return Declared(MINITEST_FILE, checks, self._base_credit)

    def read(self, name: str, certain: bool) -> None:
        if name in self._read or name not in self._sources:
            return
        self._read.add(name)
        root = parse(self._sources[name])
        lines = self._sources[name].removeprefix(b"\xef\xbb\xbf").split(b"\n")
        comments = {}
        for node in descendants(root):
            row, column = node.start_point
            if node.type != "comment":
                self._note_doubts(node)
            elif not lines[row][:column].strip():
                comments[row] = text(node)
        self._visit(root.named_children, _File(name, comments), (), certain and not root.has_error)

    def _note_doubts(self, node: Node) -> None:
        """Code that may change which tests run, wherever it stands."""
        if node.type == "simple_symbol":
            self._doubted_methods.add(text(node)[1:])
        elif node.type == "undef":
            self._doubted_methods.update(text(child) for child in node.named_children)
        elif node.type == "global_variable" and text(node) in ("$:", "$LOAD_PATH"):
            self._doubts_require = True
        elif node.type in ("method", "singleton_method"):
            in_class = node.type == "singleton_method" and part(node, "object") == "self"
            self._doubts_all |= part(node, "name") == "test" or (
                part(node, "name") == "runnable_methods" and not in_class
            )
        elif node.type in ("identifier", "constant"):
            self._doubts_all |= text(node) in ("runnables", "ARGV")

    def _visit(self, statements: list[Node], file: _File, nesting: tuple[str, ...], certain: bool) -> None:
        public = True
        for node in statements:
            call = called(node)
            if node.type in ("class", "module"):
                self._enter(node, file, nesting, certain)
            elif node.type == "method":
                if nesting and part(node, "name").startswith("test_") and not items(node, "parameters"):
                    self._checks[nesting[-1], part(node, "name")] = _check(node, file, certain and public)
            elif node.type in ("singleton_method", "singleton_class"):
                if nesting and any(part(inner, "name") in _RUNNER_METHODS for inner in descendants(node)):
                    self._doubted_classes.add(nesting[-1])
            elif call == "test" and nesting and (arguments := items(node, "arguments")):
                title = string(arguments[0])
                method = "test_" + re.sub(r"\s+", "_", text(arguments[0]) if title is None else title, flags=re.ASCII)
                sure = certain and title is not None and node.child_by_field_name("block") is not None
                self._checks[nesting[-1], method] = _check(node, file, sure)
            elif call in ("require", "require_relative"):
                self._require(node, file, certain)
            elif node.type == "assignment" and re.fullmatch(r"(::)?LemansReport\.base_credit", part(node, "left")):
                self._base_credit = number(node.child_by_field_name("right"))
            else:
                inner = list(_reached(node))
                hiders = [items(child, "arguments") for child in inner if called(child) in _HIDERS]
                public = call == "public" if text(node) == "public" else public and (not hiders or bool(hiders[0]))
                named = ("simple_symbol", "method")
                if nesting and any(argument.type not in named for arguments in hiders for argument in arguments):
                    self._doubted_classes.add(nesting[-1])
                self._visit(node.named_children, file, nesting, certain=False)
                certain = certain and not any(child.type == "return" for child in inner)

    def _enter(self, node: Node, file: _File, nesting: tuple[str, ...], certain: bool) -> None:
        written = part(node, "name")
        scope, _, last = written.rpartition("::")
        if scope:
            name = f"{self._resolve(scope, nesting)}::{last}"
            # A namespace from a file that was not scanned may lie at any level of the nesting.
            placed = not nesting or scope.startswith("::") or self._resolve(scope, nesting) in self._parents
            certain = certain and placed
        else:
            name = f"{nesting[-1]}::{last}" if nesting and written == last else last
        superclass = items(node, "superclass")
        parent = self._resolve(text(superclass[0]), nesting) if superclass else None
        self._parents[name] = self._parents.get(name) or parent
        self._visit(items(node, "body"), file, (*nesting, name), certain)

    def _resolve(self, constant: str, nesting: tuple[str, ...]) -> str:
        candidates = (f"{outer}::{constant}" for outer in reversed(nesting))
        return next((name for name in candidates if name in self._parents), constant.removeprefix("::"))

    def _is_test_class(self, name: str) -> bool:
        seen = set(self._doubted_classes)
        while name not in seen and (parent := self._parents.get(name)):
            if _TEST_BASE.fullmatch(parent):
                return True
            seen.add(name)
            name = parent
        return False

    def _require(self, node: Node, file: _File, certain: bool) -> None:
        arguments = items(node, "arguments")
        path = string(arguments[0]) if arguments else None
        if path is None:
            return
        if called(node) == "require_relative":
            path = posixpath.join(posixpath.dirname(file.name), path)
        elif path.startswith("."):
            return
        elif not path.startswith("/"):
            # The application's own file of that name may come first in the load path.
            certain = certain and not self._doubts_require and not path.endswith("test_helper")
        self.read(posixpath.normpath(path).removeprefix("/tests/").removesuffix(".rb") + ".rb", certain)


def _reached(node: Node) -> Iterator[Node]:
    """What a statement runs at once: nothing inside its methods and blocks."""
    yield node
    if node.type not in ("method", "singleton_method", "block", "do_block", "lambda"):
        for child in node.named_children:
            if child != node.child_by_field_name("method"):
                yield from _reached(child)


def _check(node: Node, file: _File, certain: bool) -> DeclaredCheck:
    inside = list(descendants(node))
    comments = [text(child) for child in inside if child.type == "comment"]
    row, _ = node.start_point
    while (row := row - 1) in file.comments:
        comments.insert(0, file.comments[row])
    features = tuple(match[1] for comment in comments if (match := _FEATURE.match(comment)))
    optional = next((child for child in inside if called(child) == "allow_failure"), None)
    return DeclaredCheck(certain, optional is not None, _points(optional) if optional else None, features)


def _points(call: Node) -> float | None:
    arguments = [node for node in items(call, "arguments") if node.type != "block_argument"]
    if not arguments:
        return 1
    return number(arguments[0].child_by_field_name("value") or arguments[0])

"""What a solution declares, and how to tell an agent of it without giving its code away."""

import ast
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePosixPath

from pytest_lemans.authoring.fairness.source import SCRIPT, depth_of, indent_of, squeezed, suffix_of


@dataclass(frozen=True)
class Declaration:
    kind: str
    """`function`, `type` or `value`."""
    name: str
    owner: str
    signature: str
    doc: str = ""


@lru_cache(maxsize=16)
def declarations_of(path: str, text: str) -> Sequence[Declaration]:
    """`text` may be a mere piece of the file."""
    suffix = suffix_of(path)
    if suffix == ".py":
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(_in_python(ast.parse(text).body, "", path.endswith("__init__.py")))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            pass  # A piece, or another version of Python: its lines still tell much.
    return list(_in_lines(text.split("\n"), _PATTERNS.get(".js" if suffix in SCRIPT else suffix, ())))


# Python.


def _in_python(body: Sequence[ast.AST], owner: str, exports: bool) -> Iterator[Declaration]:
    for node, following in zip(body, [*body[1:], None], strict=False):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield Declaration("function", node.name, owner, _header(node), ast.get_docstring(node) or "")
            stored = (each for each in ast.walk(node) if isinstance(each, ast.Attribute)) if owner else ()
            for field in stored:
                if isinstance(field.ctx, ast.Store) and ast.unparse(field.value) == "self":
                    yield Declaration("value", field.attr, owner, f"self.{field.attr}")
        elif isinstance(node, ast.ClassDef):
            yield Declaration("type", node.name, owner, _header(node), ast.get_docstring(node) or "")
            yield from _in_python(node.body, f"{owner}.{node.name}".lstrip("."), False)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            annotation = f": {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else ""
            value = f" = {ast.unparse(node.value)}" if isinstance(node.value, ast.Constant) else ""
            said = following.value if isinstance(following, ast.Expr) else None
            doc = said.value if isinstance(said, ast.Constant) and isinstance(said.value, str) else ""
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if isinstance(name, ast.Name):
                        yield Declaration("value", name.id, owner, f"{name.id}{annotation}{value}", doc)
        elif isinstance(node, ast.ImportFrom) and exports:
            for alias in node.names:
                yield Declaration("value", alias.asname or alias.name, owner, alias.asname or alias.name)
        elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _in_python(list(ast.iter_child_nodes(node)), owner, exports)


_TELLING_DECORATOR = re.compile(r"(?:\w+\.)?(?:\w*property|\w+method|setter|\w*contextmanager|dataclass|overload)\b")


def _header(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> str:
    """Other decorators, such as a cache, are part of how it works."""
    decorators = [each for each in node.decorator_list if _TELLING_DECORATOR.match(ast.unparse(each))]
    bare = type(node)(**{**vars(node), "body": [ast.Pass()], "decorator_list": decorators})
    return ast.unparse(bare).removesuffix("pass").strip()


# Other languages, line by line. Indentation tells what a line is in.

_NAME = r"(?P<name>[A-Za-z_$][\w$]*)"
_EXPORT = r"(?:(?:export|default|declare|abstract|async)\s+)*"
_MODIFIERS = r"(?:(?:public|private|protected|static|readonly|abstract|override|async|get|set)\s+)*"
_PUB = r"(?:pub(?:\([\w ]+\))?\s+)?"
_ARROW = r"\s*(?:async\s+)?(?:function\b|(?:<.*>)?\((?:.*\)[^=]*=>|[^)]*$)|\w+\s*=>)"
_NO_STATEMENT = r"(?!(?:if|for|while|switch|catch|return|else|try|finally|except|function|default|case)\b)"

# A `member` is a value, and a `method` a function, that only a type or a group can hold.
_PATTERNS = {
    suffix: [(kind, re.compile(pattern)) for kind, pattern in patterns]
    for suffix, patterns in {
        ".py": [
            ("function", rf"(?:async\s+)?def\s+{_NAME}"),
            ("type", rf"class\s+{_NAME}"),
            ("field", rf"self\.{_NAME}\s*(?::[^=]+)?=(?!=)"),
            ("value", rf"{_NO_STATEMENT}{_NAME}(?::\s*\w| = )"),
        ],
        # A solution's script may write a module.
        ".sh": [("function", rf"(?:async\s+)?def\s+{_NAME}"), ("type", rf"class\s+{_NAME}")],
        ".rb": [
            ("function", rf"(?:private\s+|protected\s+)?def\s+(?:self\.)?(?:{_NAME}|[^\w\s(]+)"),
            ("type", rf"(?:class|module)\s+(?:\w+::)*{_NAME}"),
            ("group", r"class\s*<<\s*self"),
            ("value", r"(?P<name>[A-Z]\w*)\s*=(?![=~])"),
            ("names", r"(?:[cm]?attr_\w+|alias_method|alias|scope|class_attribute)[ (]+(?P<name>:?\w+(?:,\s*:\w+)*)"),
        ],
        ".js": [
            ("function", rf"{_EXPORT}function\s*\*?\s*{_NAME}"),
            ("type", rf"{_EXPORT}(?:class|interface|(?:const\s+)?enum|type|namespace)\s+{_NAME}"),
            ("function", rf"{_EXPORT}(?:const|let|var)\s+{_NAME}[^=]*={_ARROW}"),
            ("function", rf"(?P<owner>[\w.]+)\.{_NAME}\s*={_ARROW}"),
            ("group", rf"(?:module\.exports\s*=|export\s+default|{_EXPORT}const\s+{_NAME}[^=]*=)\s*\{{$"),
            ("value", rf"{_EXPORT}(?:const|let|var)\s+{_NAME}"),
            ("field", rf"this\.{_NAME}\s*=(?!=)"),
            ("value", rf"(?P<owner>[\w.]+)\.{_NAME}\s*=(?!=)"),
            ("method", rf"{_MODIFIERS}\*?{_NO_STATEMENT}{_NAME}\??(?:\s*(?:<.*>)?\(|\s*[:=]{_ARROW})"),
            ("member", rf"{_MODIFIERS}{_NO_STATEMENT}{_NAME}[?!]?\s*(?:[:=,;]|$)"),
        ],
        ".go": [
            ("function", rf"func\s+(?:\((?:\w+\s+)?\*?(?P<owner>\w+)[^)]*\)\s*)?{_NAME}"),
            ("type", rf"type\s+{_NAME}"),
            ("group", r"(?:const|var|type)\s*\($"),
            ("value", rf"(?:const|var)\s+{_NAME}"),
            ("method", rf"{_NAME}\("),
            ("type", rf"{_NAME}\s+(?:struct|interface)\s*\{{$"),
            ("member", rf"{_NAME}(?:[\s,]|$)"),
        ],
        ".rs": [
            ("function", rf"{_PUB}(?:(?:const|async|unsafe|extern\s+\S+)\s+)*fn\s+{_NAME}"),
            ("function", rf"macro_rules!\s*{_NAME}"),
            ("type", rf"{_PUB}(?:unsafe\s+)?(?:struct|enum|trait|type|union|mod)\s+{_NAME}"),
            ("type", rf"(?:unsafe\s+)?impl(?:<.*?>)?\s+(?:.*\sfor\s+)?&?(?:\w+::)*{_NAME}"),
            ("value", rf"{_PUB}(?:const|static)\s+(?:mut\s+)?{_NAME}"),
            ("member", rf"{_PUB}(?!where\b){_NAME}\s*(?::(?!:)|[,({{=]|$)"),
        ],
    }.items()
}
_COMMENT = re.compile(r"(?://[/!]?|/\*+|\*+/|\*(?!\w)|#(?!\[)) ?")
_ATTRIBUTE = re.compile(r"#\[|@\w")
_LITERAL = re.compile(r"""\s*(?:-?[\d_.]+|"[^"]*"|'[^']*'|true|false)(?:\.freeze)?[,;]?\s*$""")
_LONGEST_SIGNATURE = 40
_LONGEST_LINE = 500
_KINDS = {"method": "function", "member": "value", "field": "value", "names": "value", "group": "value"}


def _in_lines(lines: Sequence[str], patterns: Sequence[tuple[str, re.Pattern[str]]]) -> Iterator[Declaration]:
    around: list[tuple[int, str, str]] = []
    """The indentation, kind and name of what the line is in."""
    doc: list[str] = []
    for number, line in enumerate(lines if patterns else ()):
        code = line.strip()[:_LONGEST_LINE]
        if comment := _COMMENT.match(code):
            doc.append(code[comment.end() :].removesuffix("*/").rstrip())
            continue
        if _ATTRIBUTE.match(code):
            continue
        said, doc = "\n".join(doc).strip(), []
        if not code or code.startswith((")", "where", "{", "}: ", "}) ")):
            continue
        while around and around[-1][0] >= indent_of(line):
            around.pop()
        inside = around[-1][1] if around else ""
        kind, match = next(((kind, m) for kind, pattern in patterns if (m := pattern.match(code))), ("", None))
        is_local = inside in ("function", "method", "value", "member") and kind != "field"
        # CommonJS modules attach their functions inside a wrapper.
        if match is None or (is_local and not (kind == "function" and match.groupdict().get("owner"))):
            continue
        if kind in ("method", "member") and inside not in ("type", "group"):
            continue
        name = match.groupdict().get("name") or ""
        owner = ".".join(name for _, kind, name in around if name and kind in ("type", "group"))
        around.append((indent_of(line), kind, name))
        signature = _signature(_KINDS.get(kind, kind), lines[number : number + _LONGEST_SIGNATURE], match.end())
        for each in re.findall(r"[\w$]+", name):
            yield Declaration(_KINDS.get(kind, kind), each, match.groupdict().get("owner") or owner, signature, said)


def _signature(kind: str, lines: Sequence[str], matched: int) -> str:
    """Up to where the body or the value starts."""
    if kind == "value":
        code = re.sub(r"\s+(?://|#) .*", "", lines[0].strip())
        head, equals, value = code.partition("=")
        if not equals and re.search(r": .*(?:\(|\{$)|, ->", code):
            return code[:matched].rstrip(":")
        return " ".join((code if _LITERAL.match(value) else head).split()).rstrip(",;{ ")
    taken = 1
    while taken < len(lines) and depth_of("\n".join(lines[:taken]), "(", ")") > 0:
        taken += 1
    code = re.sub(r"(?m)\s+(?://|#) .*", "", textwrap.dedent("\n".join(lines[:taken]))).strip()
    for stop in re.finditer(r"(?<!interface)(?<!struct)(?<![:|&<] )(?<!<)\{|;|=>|(?<=\)) = |(?<=\)):\s+return\b", code):
        if depth_of(code[: stop.start()], "(", ")") == 0:
            return code[: stop.end() if stop[0] == "=>" else stop.start()].rstrip()
    return code.split(" = ")[0] if re.match(r"def [\w.?!]+ = ", code) else code


# The Markdown for an instruction.

_IMPLICIT = re.compile(r"__\w+__|initialize|constructor")
_LANGUAGES = {".py": "python", ".rb": "ruby", ".rs": "rust"}
_HEADING = "## Interface\n\nThe tests use these, which are new or have changed."


def described(
    starting: Mapping[str, str], solved: Mapping[str, str], used: Collection[str], logic: Collection[str]
) -> str:
    """`used` are the names in the tests. `logic` has the squeezed lines of the solution, none of which may show."""
    sections = []
    files = {**starting, **solved}
    for path, text in sorted(solved.items()):
        for declaration in _news(path, starting.get(path, ""), text, used):
            place = f"In `{path}`" + (f", in `{declaration.owner}`" if declaration.owner else "")
            if not declaration.owner and (exporter := _exporter(path, declaration.name, files)):
                place += f", and imported from `{exporter}`"
            sections.append(f"{place}:\n\n{_block(path, declaration, logic)}")
    return "\n\n".join([_HEADING, *sections]) + "\n" if sections else ""


def _news(path: str, before: str, after: str, used: Collection[str]) -> Iterator[Declaration]:
    old = declarations_of(path, before)
    signatures = {(each.owner, each.name, squeezed(each.signature)) for each in old}
    known = {(each.owner, each.name, squeezed(part)) for each in old for part in each.doc.split("\n\n")}
    for each in dict.fromkeys(declarations_of(path, after)):
        name = (
            each.owner.rpartition(".")[2] if each.kind == "function" and _IMPLICIT.fullmatch(each.name) else each.name
        )
        # The agent can read the other paragraphs in the code, and a class's may run to pages.
        news = [part for part in each.doc.split("\n\n") if (each.owner, each.name, squeezed(part)) not in known]
        is_redescribed = any(news) and each.kind != "value"
        if name in used and (is_redescribed or (each.owner, each.name, squeezed(each.signature)) not in signatures):
            yield replace(each, doc="\n\n".join(news))


def _block(path: str, declaration: Declaration, logic: Collection[str]) -> str:
    def shows(text: str) -> bool:
        text = squeezed(text)
        return any(line in text for line in logic)

    suffix = suffix_of(path)
    signature = declaration.signature
    if shows(signature):
        # As a sentence would have it, it is no line of the solution.
        head = re.sub(r"^(?:\w+\s+)*?(?:const|let|var)\s+|\s*=>$", "", signature)
        signature = next((each for each in (head, head.partition("=")[0]) if not shows(each)), declaration.name)
    declaration = replace(declaration, doc="\n".join(line for line in declaration.doc.split("\n") if not shows(line)))
    code = signature
    if declaration.doc and suffix == ".py":
        indentation = "" if declaration.kind == "value" else "    "
        ending = "\n" if "\n" in declaration.doc else ""
        code += "\n" + textwrap.indent(f'"""{declaration.doc}{ending}"""', indentation)
    elif declaration.doc:
        mark = {".rb": "#", ".rs": "///"}.get(suffix, "//")
        code = "".join(f"{mark} {line}".rstrip() + "\n" for line in declaration.doc.split("\n")) + signature
    code = signature if shows(code) else code
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{_LANGUAGES.get(suffix, suffix[1:])}\n{code}\n{fence}"


def _exporter(path: str, name: str, files: Mapping[str, str]) -> str | None:
    """The outermost package or index file that passes the name on."""
    found = None
    module = PurePosixPath(path)
    inner = re.escape(module.parent.name if module.stem in ("__init__", "index", "mod") else module.stem)
    word = re.escape(name)
    for folder in module.parents:
        if module.suffix == ".py":
            indexes = ["__init__.py"]
            pattern = rf"from\s+[\w.]*\b{inner}\s+import\s+(?:\*|(?:\([^)]*|.*)\b{word}\b)"
        elif module.suffix == ".rs":
            indexes = ["mod.rs", "lib.rs"]
            pattern = rf"pub\s+use\s[^;]*\b{inner}::(?:\*|[^;]*\b{word}\b)"
        else:
            indexes = [f"index{suffix}" for suffix in SCRIPT]
            pattern = rf"export\s+(?:\*|\{{[^}}]*\b{word}\b[^}}]*\}})\s+from\s+\S*\b{inner}\b"
        for index in (str(folder / each) for each in indexes):
            if index != path and re.search(pattern, files.get(index, "")):
                found, inner = index, re.escape(folder.name)
                if module.suffix == ".py":
                    packages = [each for each in (folder, *folder.parents) if str(each / "__init__.py") in files]
                    found = ".".join(each.name for each in reversed(packages))
    return found

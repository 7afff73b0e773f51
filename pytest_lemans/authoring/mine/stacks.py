"""How a project is installed and tested, from its own manifests and lock files."""

import configparser
import hashlib
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_lemans.authoring.repository import Files, Repository
from pytest_lemans.results.files import as_dict, as_list, json_object


@dataclass(frozen=True)
class Project:
    """At one commit. Its files are only read."""

    repository: Repository
    files: Files

    def text(self, path: str) -> str:
        return self.repository.content(self.files[path]).decode(errors="replace") if path in self.files else ""

    def toml(self, path: str) -> dict[str, Any]:
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(self.text(path))
        return {}

    def ini(self, path: str, section: str) -> dict[str, str]:
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        with suppress(configparser.Error, KeyError):
            parser.read_string(self.text(path))
            return dict(parser[section])
        return {}

    def named(self, *patterns: str) -> list[str]:
        return [path for path in self.files if any(fnmatchcase(path, pattern) for pattern in patterns)]


@dataclass(frozen=True)
class Stack:
    name: str
    """Also that of its script."""
    program: str
    image: str
    """These all have git, a compiler and the Python that the grader needs."""
    suffixes: tuple[str, ...]
    manifests: tuple[str, ...]
    """One of them is at the top of such a project."""
    locks: tuple[str, ...]
    command: Callable[[Project, Sequence[str], bool], str | None]
    """From the changed tests, and whether to run the others too. None if it can run none of those."""
    inputs: Callable[[Project], dict[str, str]] = field(default=lambda project: {})
    """Files for its script's `resolve`."""
    runner_files: tuple[str, ...] = ()
    """Paths in the workdir, besides the manifests, by which an agent could swap the runner."""

    def key(self, project: Project) -> str:
        """Commits that agree in it need the same environment."""
        paths = project.named(*(f"{start}{name}" for name in (*self.manifests, *self.locks) for start in ("", "*/")))
        parts = [self.name, self.inputs(project), [project.files[path].blob for path in paths]]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


def stack_of(project: Project, code: Sequence[str]) -> Stack | None:
    """That of the language in which most of the changed `code` is written."""
    fitting = [stack for stack in STACKS if project.named(*stack.manifests)]
    counts = {stack.name: sum(path.endswith(stack.suffixes) for path in code) for stack in fitting}
    return max((stack for stack in fitting if counts[stack.name]), key=lambda each: counts[each.name], default=None)


# Python

_FOR_TESTS = re.compile(r"test|^dev(el|elop|elopment)?$|^ci$|[-_/]dev\b|\bdev[-_]", re.IGNORECASE)
# They are slow to install, and no test needs them.
_NOT_FOR_TESTS = re.compile(
    r"(ruff|black|isort|mypy|pyright|ty|pylint|flake8|pycodestyle|pydocstyle|pre-commit|prek|tox|nox|sphinx|furo|mkdocs"
    r"|mkdocstrings|twine|build|flit|hatch|poetry|uv|ipython|jupyter|coveralls|codecov|bump2?version|towncrier|bandit"
    r"|types|pip-tools|pytest-(randomly|random-order|sugar|flake8|black|mypy|ruff|enabler|checkdocs))(-.*)?"
)


def _python_inputs(project: Project) -> dict[str, str]:
    wanted = {"pytest": "pytest"}
    for line in _python_requirements(project):
        with suppress(InvalidRequirement):
            requirement = Requirement(re.sub(r"\s#.*|\s--hash.*|\\$", "", str(line)).strip())
            if not requirement.url and not _NOT_FOR_TESTS.fullmatch(name := canonicalize_name(requirement.name)):
                wanted[f"{name};{requirement.marker or ''}"] = str(requirement)
    own = canonicalize_name(str(as_dict(project.toml("pyproject.toml").get("project")).get("name")))
    wanted.pop(f"{own};", None)
    if any("--cov" in project.text(name) for name in ("pyproject.toml", "setup.cfg", "pytest.ini")):
        wanted.setdefault("pytest-cov;", "pytest-cov")
    locked: dict[str, list[str]] = {}
    for lock in ("uv.lock", "poetry.lock", "pdm.lock"):
        for package in map(as_dict, as_list(project.toml(lock).get("package"))):
            locked.setdefault(canonicalize_name(str(package.get("name"))), []).append(str(package.get("version")))
    # A package that is locked at several versions has one for each Python.
    pins = [f"{name}=={versions[0]}" for name, versions in locked.items() if len(versions) == 1 and name != own]
    return {"wanted.txt": "".join(f"{line}\n" for line in wanted.values()), "constraints.txt": "\n".join(pins)}


def _python_requirements(project: Project) -> Iterator[Any]:
    settings = project.toml("pyproject.toml")
    stated, tool = as_dict(settings.get("project")), as_dict(settings.get("tool"))
    yield from as_list(stated.get("dependencies"))
    extras = as_dict(stated.get("optional-dependencies"))
    extras |= {name: text.splitlines() for name, text in project.ini("setup.cfg", "options.extras_require").items()}
    tox = project.ini("tox.ini", "testenv")
    groups = [*extras.items(), *as_dict(settings.get("dependency-groups")).items()]
    groups += as_dict(as_dict(tool.get("pdm")).get("dev-dependencies")).items()
    for name, group in groups:
        if _FOR_TESTS.search(name) or name in tox.get("extras", "").split():
            yield from as_list(group)
    yield from as_list(as_dict(tool.get("uv")).get("dev-dependencies"))
    poetry = as_dict(tool.get("poetry"))
    yield from as_dict(poetry.get("dev-dependencies"))
    for name, group in as_dict(poetry.get("group")).items():
        yield from as_dict(as_dict(group).get("dependencies")) if _FOR_TESTS.search(name) else ()
    yield from tox.get("deps", "").splitlines()
    for table in ("packages", "dev-packages"):
        yield from as_dict(project.toml("Pipfile").get(table))
    for group in re.findall(r"""(?:tests_require\s*=|["'](?:tests?|testing|dev)["']\s*:)\s*\[(.*?)\]\s*[,}\n]""",
                            project.text("setup.py"), re.DOTALL):  # fmt: skip
        yield from re.findall(r"""["']([^"'\n]+)["']""", group)
    for path in project.named("*requirements*.txt"):
        if path.count("/") <= 1 and (path == "requirements.txt" or _FOR_TESTS.search(path)):
            yield from project.text(path).splitlines()


def _pytest(project: Project, tests: Sequence[str], everything: bool) -> str | None:
    files = [
        path for path in tests if path.endswith(".py") and "test" in PurePosixPath(path).name.replace("conftest", "")
    ]
    usual = all(re.fullmatch(r"test_.*|.*_test\.py", PurePosixPath(path).name) for path in files)
    if everything and usual:
        return "python -m pytest -q"
    return f"python -m pytest -q {shlex.join(files)}" if files else None


# The others


def _ruby(project: Project, tests: Sequence[str], everything: bool) -> str | None:
    paths = project.files if everything else tests
    specs = [path for path in paths if path.endswith("_spec.rb")]
    gems = "".join(map(project.text, project.named("Gemfile", "*.gemspec")))
    if specs and (".rspec" in project.files or "rspec" in gems):
        return f"rspec -Ilib {shlex.join(specs)}"
    files = [path for path in paths if re.search(r"^(test|spec)s?/(.*/)?((test|spec|tc)_.*|.*_(test|spec))\.rb$", path)]
    files = [path for path in files if "helper" not in path and "/fixtures/" not in path]
    load = (
        'files = ARGV.dup; ARGV.clear; files.each { |file| begin; require "./#{file}"; rescue Exception; warn $!; end }'
    )
    return shlex.join(["ruby", "-Ilib", "-Itest", "-Ispec", "-e", load, *files]) if files else None


_NODE_RUNNERS = {
    "vitest": 'vitest run --reporter=default --reporter=json --outputFile="$TEST_RESULTS/vitest.json"',
    "jest": 'jest --ci --coverage=false --json --outputFile="$TEST_RESULTS/jest.json"',
    "mocha": 'mocha --exit --reporter xunit --reporter-option output="$TEST_RESULTS/mocha.xml"',
    "ava": "ava --tap",
    "tape": "tape",
    "tap": "tap --reporter=tap",
}
_NODE_TEST = (
    "node --test --test-reporter=spec --test-reporter-destination=stdout "
    '--test-reporter=junit --test-reporter-destination="$TEST_RESULTS/node.xml"'
)
_NODE_SUFFIXES = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx")


def _node(project: Project, tests: Sequence[str], everything: bool) -> str | None:
    files = [path for path in tests if path.endswith(_NODE_SUFFIXES)]
    files = [path for path in files if not re.search(r"fixture|helper|\.config\.|\.setup\.|\.(test-)?d\.ts$", path)]
    package = json_object(project.text("package.json"))
    scripts = " ".join(str(script) for name, script in as_dict(package.get("scripts")).items() if "test" in name)
    named = [name for name in _NODE_RUNNERS if name in as_dict(package.get("devDependencies"))]
    runner = next((name for name in named if re.search(rf"\b{name}\b", scripts)), named[0] if named else None)
    if not files:
        return None
    if runner is None or any("node:test" in project.text(path) for path in files):
        return f"{_NODE_TEST} {shlex.join(files)}"
    options = re.findall(r"(?:--require|-r|--ui|-u)[ =][\w@./-]+", scripts) if runner == "mocha" else []
    chosen = [] if everything and runner in ("vitest", "jest") else files
    return " ".join([f"node_modules/.bin/{_NODE_RUNNERS[runner]}", *options, shlex.join(chosen)]).strip()


def _go(project: Project, tests: Sequence[str], everything: bool) -> str | None:
    folders = sorted({f"./{PurePosixPath(path.partition('testdata/')[0] + '_').parent}" for path in tests})
    return f"go test -v -count=1 -vet=off {'./...' if everything else shlex.join(folders)}"


def _cargo(project: Project, tests: Sequence[str], everything: bool) -> str | None:
    """Unit tests lie in the solution's files. Each of the others runs alone, as one that does not compile stops all."""
    found = (re.fullmatch(r"(.*/)?tests/([\w-]+)(\.rs|/.*)", path) for path in tests)
    targets = set()
    for crate, name in ((each[1] or "", each[2]) for each in found if each):
        stated = [as_dict(test).get("name") for test in as_list(project.toml(f"{crate}Cargo.toml").get("test"))]
        is_own = project.named(f"{crate}tests/{name}.rs", f"{crate}tests/{name}/main.rs")
        targets |= {(crate, str(each)) for each in ([name] if name in stated or (is_own and not stated) else stated)}
        if is_own and as_dict(project.toml(f"{crate}Cargo.toml").get("package")).get("autotests") is not False:
            targets.add((crate, name))
    commands = (["cargo", "test", f"--manifest-path={crate}Cargo.toml", f"--test={name}"] for crate, name in targets)
    return "; ".join(sorted(map(shlex.join, commands))) or None


STACKS = (
    Stack(
        "python",
        "python3",
        "python:3.12",
        (".py",),
        ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "Pipfile", "tox.ini"),
        ("uv.lock", "poetry.lock", "pdm.lock"),
        _pytest,
        _python_inputs,
    ),
    Stack("ruby", "ruby", "ruby:3.3", (".rb",), ("Gemfile", "*.gemspec", "Rakefile"), ("Gemfile.lock",), _ruby),
    Stack(
        "node",
        "node",
        "node:22",
        _NODE_SUFFIXES,
        ("package.json",),
        ("package-lock.json", "yarn.lock"),
        _node,
        runner_files=("node_modules",),
    ),
    Stack("go", "go", "golang:1.25", (".go",), ("go.mod",), ("go.sum",), _go, runner_files=("go.work",)),
    Stack("rust", "cargo", "rust:1", (".rs",), ("Cargo.toml",), ("Cargo.lock",), _cargo, runner_files=(".cargo",)),
)

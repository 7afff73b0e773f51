"""What pyproject.toml declares. `bin/check-install` does the real installs."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_lemans.graders.grader import pytest_packages
from tests.installation.artefacts import PACKAGES, ROOT, Failed, compare_packages, constraints, project

DECLARED = {canonicalize_name(each.name): each for each in map(Requirement, project()["dependencies"])}
PINNED_BY_THEIR_PARENTS = {"pydantic-core", "daytona-api-client", "daytona-toolbox-api-client"}
USED_WITHOUT_AN_IMPORT_STATEMENT = {"litellm", "pytest-xdist"}


def imported_modules():
    for package in PACKAGES:
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module.partition(".")[0]


def test_what_is_imported_is_declared_and_what_is_declared_is_used():
    # Several packages share the name `google`.
    owners = packages_distributions() | {"google": ["protobuf"]}

    def distributions(modules):
        return {canonicalize_name(name) for module in modules for name in owners.get(module, [module])}

    imported = distributions(set(imported_modules()) - sys.stdlib_module_names - {*PACKAGES, "lemans_inside"})
    sent_to_images = distributions({name.split("/")[2].removesuffix(".py") for name in pytest_packages()})
    extras = project()["optional-dependencies"]
    in_an_extra = {Requirement(each).name for name in ("mcp", "swebench") for each in extras[name]}
    assert imported - PINNED_BY_THEIR_PARENTS - DECLARED.keys() - in_an_extra == set()
    assert DECLARED.keys() - imported - sent_to_images - USED_WITHOUT_AN_IMPORT_STATEMENT == set()


def test_the_lock_has_every_dependency_within_its_bounds():
    pins = [Requirement(line) for line in constraints("locked")]
    fitting = {
        pin.name
        for pin in pins
        if pin.name in DECLARED and all(each.version in DECLARED[pin.name].specifier for each in pin.specifier)
    }
    assert fitting == DECLARED.keys()


def test_the_oldest_pytest_takes_the_place_of_the_locked_one():
    pins = [line for line in constraints("oldest-pytest") if line.startswith("pytest")]
    assert pins == ["pytest==8.4", "pytest-xdist==3.8"]


def test_a_missing_file_and_a_stray_one_each_fail_the_install(tmp_path):
    (tmp_path / "miniswen/__pycache__").mkdir(parents=True)
    (tmp_path / "miniswen/__pycache__/a.pyc").touch()
    (tmp_path / "miniswen/.a.template").touch()
    assert compare_packages(tmp_path, {"README.md", "miniswen/.a.template"}) == 1
    with pytest.raises(Failed, match=r"not installed: miniswen/b\.sh"):
        compare_packages(tmp_path, {"miniswen/.a.template", "miniswen/b.sh"})
    with pytest.raises(Failed, match=r"not the project's: miniswen/\.a\.template"):
        compare_packages(tmp_path, set())

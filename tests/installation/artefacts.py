"""Builds and installs the project, and compares what arrives with what git knows."""

import os
import shlex
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
UV = Path(sys.executable).with_name("uv")
PACKAGES = ("pytest_lemans", "miniswen")
PYTEST = ("pytest", "pytest-xdist")
# With these, the checkout's code or the caller's options could stand in for what was installed.
_LEADING_ELSEWHERE = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PYTEST_ADDOPTS", "PYTEST_PLUGINS")
# The sdist can be built and tested, and leaves out only what serves a git checkout.
_NOT_IN_THE_SDIST = (".ci/", ".pre-commit-config.yaml")


class Failed(Exception):
    pass


def run(*command, cwd=ROOT, environment=None):
    command = [str(part) for part in command]
    if environment is None:
        environment = {name: value for name, value in os.environ.items() if name not in _LEADING_ELSEWHERE}
    done = subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{shlex.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def sources(artefact):
    """An install from git holds the last commit. The others hold the working tree."""
    if artefact == "git":
        return set(run("git", "ls-tree", "-rz", "--name-only", "HEAD").split("\0")[:-1])
    known = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return {name for name in known if (ROOT / name).is_file()}


def build(artefact, folder):
    """What to tell the installer. The wheel is built from the sdist, as for a release."""
    if artefact == "git":
        return f"git+{ROOT.as_uri()}"
    run(UV, "build", "--quiet", "--out-dir", folder, *(["--sdist"] if artefact == "sdist" else []))
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    if junk := packed - sources(artefact) - {"PKG-INFO"}:
        raise Failed(f"the sdist holds files that are not the project's: {', '.join(sorted(junk))}")
    if missing := {name for name in sources(artefact) - packed if not name.startswith(_NOT_IN_THE_SDIST)}:
        raise Failed(f"the sdist lacks these files: {', '.join(sorted(missing))}")
    return sdist if artefact == "sdist" else next(folder.glob("*.whl"))


def lower_bounds(names):
    requirements = {each.name: each for each in map(Requirement, project()["dependencies"])}
    return [f"{name}=={b.version}" for name in names for b in requirements[name].specifier if b.operator == ">="]


def constraints(versions):
    locked = (ROOT / "requirements.lock").read_text().splitlines()
    if versions == "locked":
        return locked
    if versions == "oldest-pytest":
        return [line for line in locked if line.partition("==")[0] not in PYTEST] + lower_bounds(PYTEST)
    if versions == "oldest":
        # Not our lower bounds themselves, since one dependency may ask more of another than we do.
        lowest = ("--resolution=lowest-direct", "--only-binary=:all:", "--universal")
        return run(UV, "pip", "compile", "--quiet", *lowest, "pyproject.toml").splitlines()
    return []


def install(requirement, environment, *, python, versions, with_pip):
    pins = environment.with_name("constraints.txt")
    pins.write_text("".join(f"{line}\n" for line in constraints(versions)))
    run(UV, "venv", "--quiet", "--no-project", "--python", python, *(["--seed"] if with_pip else []), environment)
    installer = [environment / "bin/pip"] if with_pip else [UV, "pip"]
    target = [] if with_pip else ["--python", environment]
    # A dependency without a wheel would need a compiler on the user's machine.
    wheels = ["--only-binary=:all:"] if str(requirement).endswith(".whl") else []
    options = [*target, *wheels, "--constraint", pins.name]
    run(*installer, "install", "--quiet", *options, requirement, cwd=environment.parent)


def compare_packages(site_packages, known):
    wanted = {name for name in known if name.partition("/")[0] in PACKAGES}
    found = {
        path.relative_to(site_packages).as_posix()
        for package in PACKAGES
        for path in (site_packages / package).rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }
    if missing := wanted - found:
        raise Failed(f"these files were not installed: {', '.join(sorted(missing))}")
    if junk := found - wanted:
        raise Failed(f"these files were installed, and are not the project's: {', '.join(sorted(junk))}")
    return len(found)

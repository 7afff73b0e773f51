"""Install the project into a new environment outside the checkout, and use it there.

The trials run on the local backend, against a scripted model on loopback.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests.installation.artefacts import PYTEST, Failed, build, compare_packages, install, project, run, sources
from tests.support.provider import COST_PER_REPLY, PRICES, bash, shared_provider, submit

SOLUTION = """printf 'def greet(name="world"):\\n    return f"Hello, {name}!"\\n' >greeting.py"""


class User:
    """Has the installed commands and the system's, a home of their own, and no real key."""

    def __init__(self, environment, home):
        home.mkdir()
        self.folder = home
        self._programs = environment / "bin"
        kept = {name: os.environ[name] for name in ("LANG", "LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
        path = os.pathsep.join([str(self._programs), *os.get_exec_path()])
        self._variables = kept | {"HOME": str(home), "PATH": path} | shared_provider().environment

    def run(self, program, *arguments):
        return run(self._programs / program, *arguments, cwd=self.folder, environment=self._variables)

    def refusal(self, *arguments):
        try:
            self.run("lemans", *arguments)
        except Failed as error:
            return str(error)
        raise Failed(f"lemans {' '.join(arguments)} did not fail")

    def python(self, code):
        return self.run("python", "-c", code).strip()

    def results(self):
        return [json.loads(path.read_text()) for path in self.folder.glob("runs/*/*/result.json")]


def expect(what, found, wanted):
    if found != wanted:
        raise Failed(f"{what}: expected {wanted!r}, found {found!r}")


@contextmanager
def step(name):
    print(f"{name:<52}", end="", flush=True)
    started = time.monotonic()
    yield
    print(f"ok {time.monotonic() - started:5.1f} s")


def use(user):
    with step("every command starts"):
        version = user.python("from importlib.metadata import version; print(version('pytest-lemans'))")
        for command in project()["scripts"]:
            expect(f"{command} --version", user.run(command, "--version").split()[-1:], [version])
    with step("lemans init"):
        user.run("lemans", "init", "--backend=local", "my-bench")
        user.folder /= "my-bench"
    with step("lemans check"):
        user.run("lemans", "check", "--strict", "--task=hello-world", "-c1")
    with step("the ini key adds trials to a project's own tests"):
        (user.folder / "test_own.py").write_text("def test_own(): pass\n")
        listed = user.run("pytest", "-o", "lemans_bench=.", "--collect-only", "-q").splitlines()
        expect("the number of items", sum("::" in line for line in listed), 3)
    with step("pytest --lemans-bench -n 2, with miniswen"):
        model = shared_provider().script(bash(SOLUTION), submit()).model
        bench = user.folder / "bench.yml"
        bench.write_text(
            bench.read_text().replace("\nagent:\n", f"\nagent:\n  prices: {json.dumps({model: PRICES})}\n")
        )
        grid = [f"--lemans-model={model}", "--lemans-task=hello-world", "--lemans-attempts=2"]
        user.run("pytest", "--lemans-bench=.", *grid, "-n2")
        trials = [(result["reward"], round(result["usage"]["cost_usd"], 6)) for result in user.results()]
        expect("the rewards and costs", trials, [(1, 2 * COST_PER_REPLY)] * 2)
    with step("lemans view --export"):
        user.run("lemans", "view", "--export=site")
        pages = [page.read_text() for page in user.folder.glob("site/**/*.html")]
        expect("a page shows the agent's command", any("greeting.py" in page for page in pages), True)
    with step("a missing extra is named before any trial"):
        said = user.refusal("run", f"--model={model}", "--model=vertex_ai/gemini-2.5-pro")
        expect(said, "pip install 'pytest-lemans[vertex]'" in said, True)
        bench.write_text(bench.read_text().replace("\nagent:\n", "\nagent:\n  mcp_servers: {desk: {command: cat}}\n"))
        said = user.refusal("run", f"--model={model}")
        expect(said, "pip install 'pytest-lemans[mcp]'" in said, True)
        expect("the number of trials", len(user.results()), 2)


def check(options, folder):
    environment = folder / "environment"
    with step(f"install from {options.artefact}, with {'pip' if options.pip else 'uv'}"):
        requirement = build(options.artefact, folder / "dist")
        install(requirement, environment, python=options.python, versions=options.versions, with_pip=options.pip)
    user = User(environment, folder / "home")
    (site_packages,) = environment.glob("lib/python*/site-packages")
    count = compare_packages(site_packages, sources(options.artefact))
    versions = [path.stem for name in PYTEST for path in site_packages.glob(f"{name.replace('-', '_')}-*.dist-info")]
    print(f"  all {count} files; {user.run('python', '--version').strip()}, {', '.join(versions)}")
    use(user)


def parse(arguments):
    parser = argparse.ArgumentParser(prog="bin/check-install", description=__doc__)
    parser.add_argument(
        "artefact",
        nargs="?",
        choices=("wheel", "sdist", "git"),
        default="wheel",
        help="default: wheel; git installs the last commit",
    )
    parser.add_argument("--python", default=sys.executable, help="the interpreter (default: that of .venv)")
    parser.add_argument(
        "--versions",
        choices=("locked", "oldest-pytest", "oldest", "newest"),
        default="locked",
        help="of the dependencies (default: locked); oldest-pytest is the lock with the oldest pytest and xdist",
    )
    parser.add_argument("--pip", action="store_true", help="install with pip, in place of uv")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    options = parser.parse_args(arguments)
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already; name a new folder")
    return options


def main(arguments):
    options = parse(arguments)
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory(prefix="lemans-install-") as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            check(options, Path(folder).resolve())
        except Failed as error:
            sys.exit(f"\ncheck-install: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])

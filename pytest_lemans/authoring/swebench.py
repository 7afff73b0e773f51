"""SWE-bench's instances as tasks, graded by the swebench package's own scripts and parsers."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from pytest_lemans.bench.documents import DocumentError, decode
from pytest_lemans.bench.locate import bench_file, fetched_home, user_cache
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import listed, one_line, tail

Instance = dict[str, Any]

_NEEDED = ("instance_id", "repo", "base_commit", "patch", "problem_statement", "FAIL_TO_PASS", "PASS_TO_PASS")
_SCRIPTS = files(__package__) / "scripts/swebench"
# What reads a log. The packages' own `__init__` files would import much that an image does not have.
_PARSERS = {
    "swebench": (
        *("types.py", "utils.py", "harness/grading.py", "harness/infra_failure.py"),
        *("harness/constants/*.py", "harness/log_parsers/*.py"),
    ),
    "unidiff": ("*.py",),
}
_BENCH = """\
agent:
  name: miniswen
  step_limit: 250
  cost_limit: 3   # dollars a trial
environment:
  platform: linux/amd64
"""
_TASK = """\
[metadata]
difficulty = {difficulty}
tags = [{repo}]
repo = {repo}
base_commit = {base_commit}
date = {date}

[agent]
timeout_sec = 3600
network_mode = "no-network"

[verifier]
timeout_sec = 1800

[environment]
docker_image = {image}
workdir = "/testbed"
build_timeout_sec = 1800
"""
_INSTRUCTION = """\
Resolve this issue of {repo}, whose code is in /testbed. Tests that you cannot see will check your change.

{statement}
"""
_SOLVE = """\
#!/bin/bash
git apply /solution/gold.diff || patch --batch --fuzz=5 -p1 -i /solution/gold.diff
"""


def import_instances(file: Path, bench: Path, chosen: Collection[str]) -> list[str]:
    """Returns the names of the tasks. Nothing is written unless every instance can be."""
    if importlib.util.find_spec("swebench") is None:
        raise ConfigError("this needs the swebench package; run: pip install 'pytest-lemans[swebench]'")
    if fetched_home(bench):
        raise ConfigError("a fetched bench is kept as it came; name a folder of your own with --bench")
    instances = _read(file)
    if unknown := set(chosen) - instances.keys():
        raise ConfigError(f"{file} has no instance {listed(unknown)}; it has {listed(instances)}")
    wanted = [instance for name, instance in instances.items() if not chosen or name in chosen]
    _add_scripts(file, [instance for instance in wanted if not instance.get("eval_script")])
    shared = _shared_tests()
    tasks = {instance["instance_id"]: _files_of(file, instance) | shared for instance in wanted}
    written = {bench / "tasks" / name / path: content for name, task in tasks.items() for path, content in task.items()}
    try:
        if changed := [path for path, content in written.items() if path.exists() and path.read_bytes() != content]:
            raise ConfigError(
                f"{changed[0]} exists, and differs. Remove that task, or name another folder with --bench"
            )
        for path, content in (written | ({} if bench_file(bench) else {bench / "bench.yml": _BENCH.encode()})).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be written: {error.strerror}; name another --bench") from None
    return list(tasks)


def _read(file: Path) -> dict[str, Instance]:
    instances: dict[str, Instance] = {}
    for number, row in enumerate(_rows(file), 1):
        if missing := [key for key in _NEEDED if not isinstance(row, dict) or row.get(key) is None]:
            raise ConfigError(f"{file}: instance {number} has no {listed(missing)}; give a SWE-bench data set's file")
        name = row["instance_id"]
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,150}", name):
            raise ConfigError(f"{file}: instance {number}: {one_line(repr(name))} cannot name a folder; rename it")
        if instances.setdefault(name, row) != row:
            raise ConfigError(f"{file}: two different instances are called {name}; remove one")
    if not instances:
        raise ConfigError(f"{file} holds no instance; give a SWE-bench data set's file")
    return instances


def _rows(file: Path) -> list[Any]:
    try:
        content = file.read_bytes()
        if content.startswith(b"PAR1"):
            import pyarrow.parquet

            return list(pyarrow.parquet.read_table(file).to_pylist())
        text = decode(content, lambda warning: print(f"lemans: warning: {file}: {warning}", file=sys.stderr))
        if text.lstrip().startswith("["):
            return list(json.loads(text))
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror or error}") from None
    except (DocumentError, ValueError) as error:
        raise ConfigError(f"{file} is neither JSON lines nor Parquet: {one_line(str(error))}") from None
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise ConfigError(f"{file}:{number} is not JSON ({error}); write one instance a line") from None
    return rows


def _files_of(file: Path, instance: Instance) -> dict[str, bytes]:
    from swebench.harness.log_parsers import PARSER_REGISTRY
    from swebench.harness.utils import make_test_spec

    place = f"{file}: {instance['instance_id']}"
    try:
        spec = make_test_spec(instance)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{place}: swebench cannot read it: {type(error).__name__}: {error}") from None
    if spec.log_parser not in PARSER_REGISTRY:
        raise ConfigError(f"{place}: swebench has no parser {one_line(str(spec.log_parser))}; upgrade it")
    if any(spec.image_assets.values()):
        raise ConfigError(f"{place} needs pictures from the web, which are not imported; name others with --instance")
    stated = {"repo": spec.repo, "image": spec.image, "base_commit": instance["base_commit"]}
    stated |= {"difficulty": instance.get("difficulty") or "unknown", "date": instance.get("created_at") or ""}
    statement = str(instance["problem_statement"]).replace("\r\n", "\n").strip()
    texts = {
        "task.toml": _TASK.format_map({key: json.dumps(one_line(str(value))) for key, value in stated.items()}),
        "instruction.md": _INSTRUCTION.format(repo=spec.repo, statement=statement),
        "solution/solve.sh": _SOLVE,
        "solution/gold.diff": str(instance["patch"]),
        "tests/eval.sh": spec.eval_script,
        "tests/instance.json": json.dumps({k: v for k, v in asdict(spec).items() if k != "eval_script_list"}, indent=1),
    }
    return {name: text.encode(errors="replace") for name, text in texts.items()}


def _shared_tests() -> dict[str, bytes]:
    """Each task has its own copy, so that it runs without the package, and a new release changes no grade unseen."""
    shared = {"tests/test.sh": (_SCRIPTS / "test.sh").read_bytes()}
    shared["tests/grade.py"] = (_SCRIPTS / "grade.py.template").read_bytes()
    shared |= dict.fromkeys(("tests/swebench/__init__.py", "tests/swebench/harness/__init__.py"), b"")
    for package, patterns in _PARSERS.items():
        folder = Path(str(files(package)))
        found = (path for pattern in patterns for path in folder.glob(pattern))
        shared |= {f"tests/{path.relative_to(folder.parent).as_posix()}": path.read_bytes() for path in found}
    return shared


# Files from before swebench 5 hold no scripts. The last release that made them is kept beside the installed one.

_LAST_TO_MAKE_SCRIPTS = "4.1.0"
_MAKE_SCRIPTS = """
import json, sys
from swebench.harness.constants import FAIL_ONLY_REPOS, MAP_REPO_VERSION_TO_SPECS
from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
from swebench.harness.test_spec.create_scripts import make_eval_script_list

def made(row):
    specs = MAP_REPO_VERSION_TO_SPECS.get(row["repo"], {}).get(str(row.get("version")))
    if specs is None:
        sys.exit(f"{row['instance_id']}: swebench knows no version {row.get('version')} of {row['repo']}")
    row["version"] = str(row["version"])
    commands = make_eval_script_list(row, specs, "testbed", "/testbed", row["base_commit"], row["test_patch"])
    return {
        "eval_script": "\\n".join(commands),
        "log_parser": MAP_REPO_TO_PARSER[row["repo"]].__name__,
        "eval_type": "fail_only" if row["repo"] in FAIL_ONLY_REPOS else "pass_and_fail",
    }

print(json.dumps([made(row) for row in json.load(sys.stdin)]))
"""


def _add_scripts(file: Path, instances: list[Instance]) -> None:
    if not instances:
        return
    folder = user_cache("pytest-lemans", f"swebench-{_LAST_TO_MAKE_SCRIPTS}")
    if not (folder / "swebench").is_dir():
        install = ["pip", "install", "--quiet", "--no-deps", f"--target={folder}", f"swebench=={_LAST_TO_MAKE_SCRIPTS}"]
        print(f"lemans: {file} holds no test scripts; running: {' '.join(install)}", file=sys.stderr)
        if subprocess.run([sys.executable, "-m", *install], stdin=subprocess.DEVNULL).returncode:
            raise ConfigError("run that with a pip that works, or download today's file of the data set")
    given = json.dumps(instances, default=str)
    variables = os.environ | {"PYTHONPATH": str(folder)}
    ran = subprocess.run(
        [sys.executable, "-P", "-c", _MAKE_SCRIPTS], input=given, env=variables, capture_output=True, text=True
    )
    if ran.returncode:
        raise ConfigError(f"{file}: its test scripts cannot be made: {tail(ran.stderr, 500)}")
    for instance, made in zip(instances, json.loads(ran.stdout.splitlines()[-1]), strict=True):
        name = instance["instance_id"].lower().replace("__", "_1776_")
        instance.update(made, image=instance.get("image") or f"swebench/sweb.eval.x86_64.{name}:latest")

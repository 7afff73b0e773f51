"""Writes the script that grades a task made from a commit."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pytest_lemans.authoring.new.conventions import TEST_NAMES
from pytest_lemans.graders.required import REQUIRED_CHECKS

FILES = "files"
UNRECORDED = "The tests passed, but the task has not recorded which must run."

_TEMPLATE = Path(__file__).with_name("verify.sh.template")
# On `local`, the harness's own plugin is installed beside pytest.
_PYTEST = 'export PYTEST_ADDOPTS="$PYTEST_ADDOPTS -p no:lemans --junitxml=${LOGS@Q}/junit.xml"'
_NODE_TEST = re.compile(r"\b(?:node|tsx)\b[^;&|\n]*\s--test(?![\w-])")
_TO_JUNIT = r"--test-reporter=junit --test-reporter-destination=\"$LOGS/junit.xml\""


def verify_script(
    *,
    task: str,
    command: str,
    package_scripts: str,
    expected: str,
    paths: Sequence[str],
    installed: Sequence[str],
    has_files: bool,
    links: Mapping[str, str],
) -> bytes:
    """`paths` are all of the commit's. `installed` are replaced by those in `files/` and by `links`."""
    own = [path for path in paths if any(fnmatchcase(PurePosixPath(path).name, name) for name in TEST_NAMES)]
    install = [f"rm -rf -- {shlex.quote(path)}" for path in installed]
    install += [f'cp -R "$TESTS/{FILES}/." .'] if has_files else []
    for path, target in links.items():
        install += [shlex.join(["mkdir", "-p", "--", os.path.dirname(path) or "."])]
        install += [shlex.join(["ln", "-s", "--", target, path])]
    tests = [f"-name {shlex.quote(name)}" for name in TEST_NAMES]
    words = {
        "command": shlex.quote(command),
        "expected": shlex.quote(expected),
        "own": "".join(f"\n    {shlex.quote(path)}" for path in own) + "\n",
        "names": " \\\n    -o ".join(" -o ".join(tests[start : start + 4]) for start in range(0, len(tests), 4)),
        "install": "\n".join(f"    {line}" for line in install),
        "reporting": "\n".join([_PYTEST, *_node_reporting(command, package_scripts)]),
        "required": REQUIRED_CHECKS,
        "unrecorded": shlex.quote(f"{UNRECORDED} Run: lemans new {shlex.quote(task)} --record"),
    }
    return os.fsencode(re.sub(r"\{\{(\w+)\}\}", lambda match: words[match[1]], _TEMPLATE.read_text(encoding="utf-8")))


def _node_reporting(command: str, package_scripts: str) -> list[str]:
    """Only where it is needed, since an older Node refuses to start with these options."""
    run = f"{command}\n{package_scripts}" if re.search(r"\b(?:npm|pnpm|yarn)\b", command) else command
    if not _NODE_TEST.search(run) or "junit.xml" in command:
        return []
    # Node wants a destination for each reporter, and pairs them in order.
    if "--test-reporter-destination" in run:
        to_log = ""
    elif "--test-reporter" in run:
        to_log = " --test-reporter-destination=stdout"
    else:
        to_log = " --test-reporter=spec --test-reporter-destination=stdout"
    return [f'export NODE_OPTIONS="$NODE_OPTIONS {_TO_JUNIT}{to_log}"']

"""Has Compose resolve a task's file, without showing it the host's files or variables."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from pytest_lemans.bench.problems import LARGEST_FILE, shown
from pytest_lemans.bench.task import MAIN_SERVICE, Compose
from pytest_lemans.errors import SandboxError, UnsupportedError
from pytest_lemans.results.redaction import treat_as_secret
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.text import one_line

MAIN_IMAGE = "lemans-main-image"
"""What a file gets when it asks for the name of the task's own image."""
HOST_LOGS = Path("/lemans-host-logs")
"""Likewise for the folders that Harbor keeps on the host."""

_TIMEOUT = 60
_UNSET = re.compile(r'The \\?"(\w+)\\?" variable is not set')
_READ_WHILE_RESOLVING = ("env_file", "label_file", "extends", "include")
_NOT_A_PLAIN_PATH = re.compile(r"[$:\\]|^~|^github\.com")
_PLAIN_TAGS = re.compile(r"tag:yaml\.org,2002:(?!binary)\w+|!reset|!override")


def refusal(compose: Compose, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name_of(compose)} could reach this machine through {one_line(what, 300)}; "
        "if you trust the task, pass --lemans-trust-compose"
    )


def name_of(compose: Compose) -> str:
    return "/".join(compose.file.parts[-2:])


def is_inside(compose: Compose, path: str | Path) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in compose.folders)


@cache
def compose_program() -> str:
    """It is run by itself, since the `docker` command would need the host's variables to find it."""
    for program in filter(None, _candidates()):
        with suppress(OSError, subprocess.SubprocessError):
            if not _output(program, "version", "--short").lstrip("v").startswith("1."):
                return program
    raise UnsupportedError(
        "the task needs Docker Compose 2 or later, and this machine has none; "
        "install it (https://docs.docker.com/compose/install/)"
    )


def _candidates() -> Iterator[str | None]:
    yield shutil.which("docker-compose", path=os.path.dirname(sys.executable))
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        plugins = json.loads(_output("docker", "info", "--format", "{{json .ClientInfo.Plugins}}")) or ()
        yield from (plugin.get("Path") for plugin in plugins if plugin.get("Name") == "compose")
    yield shutil.which("docker-compose")


def _output(*command: str) -> str:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT, check=True
    ).stdout


def resolve(compose: Compose, spec: SandboxSpec) -> dict[str, Any]:
    """The file in Compose's canonical form, with every value literal.

    Raises `SandboxError` for a faulty file, and `UnsupportedError` for one that asks for what the user has not allowed.
    """
    if not spec.trusts_compose:
        _require_own_files(compose)
    folder = compose.file.parent
    allowed = {name: os.environ[name] for name in spec.host_variables if name in os.environ}
    with tempfile.TemporaryDirectory(prefix="lemans-compose-") as scratch:
        base, variables = Path(scratch, "base.json"), Path(scratch, "variables")
        base.write_text(json.dumps({"services": {MAIN_SERVICE: {"image": MAIN_IMAGE}}}))
        # In the program's own environment, a task's LD_PRELOAD would run code on the host.
        variables.write_text("".join(_assignments(spec.variables)), encoding="utf-8", errors="replace")
        command = [compose_program(), "--project-name=task", f"--project-directory={folder}"]
        command += [f"--env-file={file}" for file in (folder / ".env", variables) if file.is_file()]
        command += [f"--file={base}", f"--file={compose.file}", "config", "--format=json"]
        try:
            ran = subprocess.run(
                command,
                env=allowed | _harbors_variables(compose, spec),
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise SandboxError(f"Compose did not read {shown(compose.file)} within {_TIMEOUT} s.") from None
    said = ran.stderr.decode(errors="replace")
    config: dict[str, Any] = replaced(json.loads(ran.stdout), "$$", "$") if ran.returncode == 0 else {}
    unset = {*_UNSET.findall(said), *re.findall(r"required variable (\w+) is missing", said)}
    for service in config.get("services", {}).values():
        unset |= {name for name, value in service.get("environment", {}).items() if value is None}
    treat_as_secret(allowed)
    if refused := sorted(unset - {*spec.host_variables}):
        flags = " ".join(f"--lemans-env {name}" for name in refused)
        raise UnsupportedError(
            one_line(
                f"{name_of(compose)} asks for this machine's {', '.join(refused)}; to allow that, pass {flags}", 900
            )
        )
    if ran.returncode:
        cause = " ".join(line for line in said.splitlines() if "level=warning" not in line)
        raise SandboxError(f"Compose cannot read {shown(compose.file)}: {one_line(cause, 600)}")
    return config


def replaced(value: Any, old: str, new: str) -> Any:
    """Compose writes and reads a literal `$` as `$$`."""
    if isinstance(value, dict):
        return {key: replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _assignments(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            yield '{}="{}"\n'.format(name, re.sub(r'([\\"$])', r"\\\1", value))


def _harbors_variables(compose: Compose, spec: SandboxSpec) -> dict[str, str]:
    resources = spec.environment.resources
    variables = {
        "CONTEXT_DIR": str(compose.file.parent),
        "MAIN_IMAGE_NAME": MAIN_IMAGE,
        "PREBUILT_IMAGE_NAME": MAIN_IMAGE,
        "CPUS": f"{resources.cpus or 0:g}",
        "MEMORY": f"{resources.memory or 0}M",
        "TEST_DIR": "/tests",
        "COMPOSE_EXPERIMENTAL_GIT_REMOTE": "false",
        "COMPOSE_EXPERIMENTAL_OCI_REMOTE": "false",
    }
    for name, folder in (("VERIFIER_LOGS", "verifier"), ("AGENT_LOGS", "agent"), ("ARTIFACTS", "artifacts")):
        variables |= {f"HOST_{name}_PATH": str(HOST_LOGS / folder), f"ENV_{name}_PATH": f"/logs/{folder}"}
    return variables


# The files that Compose opens while it resolves, and which must therefore be looked at first.


def _require_own_files(compose: Compose) -> None:
    """Errs on the strict side, so that it does not depend on how Compose merges files, or whence it counts a path."""
    files, named = {compose.file}, {("its .env", ".env"), ("a link", compose.file.name)}
    read: set[Path] = set()
    while True:
        for key, name in sorted(named):
            for folder in {file.parent for file in files}:
                if _NOT_A_PLAIN_PATH.search(name) or not all(
                    is_inside(compose, path) for path in (folder / name, os.path.normpath(folder / name))
                ):
                    raise refusal(compose, f"{key}, since `{name}` is no plain path within {compose.file.parent.name}/")
                if key in ("`extends`", "`include`") and os.path.isfile(path := os.path.normpath(folder / name)):
                    files.add(Path(path))
        if files == read:
            return
        for file in files - read:
            named |= set(_named_files(compose, file))
            read.add(file)


def _named_files(compose: Compose, file: Path) -> Iterator[tuple[str, str]]:
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise SandboxError(f"{shown(file)} is too large for a Compose file.")
        documents = list(yaml.compose_all(file.read_bytes(), yaml.SafeLoader))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise SandboxError(f"{shown(file)} cannot be read: {one_line(' '.join(str(error).split()), 400)}") from None
    # With the key that the node lies under, if that names files.
    waiting: list[tuple[yaml.Node, str | None]] = [(document, None) for document in documents]
    seen: set[tuple[int, str | None]] = set()
    while waiting:
        node, under = waiting.pop()
        if (id(node), under) in seen:
            continue
        seen.add((id(node), under))
        if not _PLAIN_TAGS.fullmatch(node.tag):
            raise refusal(compose, f"the YAML tag {node.tag}")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, under) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if under and key.value == "project_directory":
                    raise refusal(compose, "`project_directory`")
                waiting += [(key, None), (value, key.value if key.value in _READ_WHILE_RESOLVING else under)]
        elif under:
            yield f"`{under}`", node.value

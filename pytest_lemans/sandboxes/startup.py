"""What an image does when it starts: its ENTRYPOINT, its HEALTHCHECK and its shell's start-up files.

All three run as ordinary commands, since process 1 is the harness's.
"""

import itertools
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pytest_lemans.bench.task import FROM_IMAGE
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.common import bash_script, failure_reason
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, ImageVariables, Sandbox, SandboxSpec


def start_up(sandbox: Sandbox, config: Mapping[str, Any], spec: SandboxSpec) -> ImageVariables:
    """`config` holds the image's settings, as a Docker engine records them."""
    if spec.image_variables is not None:
        return spec.image_variables
    wrapped: dict[str, str] = {}
    if spec.environment.runs_entrypoint:
        shell = list(config.get("Shell") or _DOCKERS_SHELL)
        wrapped = _run_entrypoint(sandbox, config, shell, spec) if config.get("Entrypoint") else {}
        check = config.get("Healthcheck") or {}
        kind, *words = check.get("Test") or ["NONE"]
        if kind != "NONE":
            _await_health(sandbox, shlex.join([*shell, *words] if kind == "CMD-SHELL" else words), check, spec)
    return _image_variables(sandbox, spec.users, config.get("User"), wrapped)


# The entry point and the health check.

HANDOVER_PATIENCE = 30
_LONGEST_PAUSE = 1.0
_DOCKERS_SHELL = ("/bin/sh", "-c")
_DOCKERS_INTERVAL = _DOCKERS_TIMEOUT = 30
_DOCKERS_RETRIES = 3
_IDLE = ("sh", "-c", "sleep infinity")
_USAGE = re.compile(r"\busage\b|--help", re.IGNORECASE)
_ABOUT_ARGUMENTS = re.compile(
    r"(?<![.\w-])sh\b(?!: (line )?\d)|sleep infinity|(unknown|invalid|unrecognized|unexpected|bad) (option|flag|arg)",
    re.IGNORECASE,
)


def _run_entrypoint(sandbox: Sandbox, config: Mapping[str, Any], shell: list[str], spec: SandboxSpec) -> dict[str, str]:
    """Returns the variables that it set for its command."""
    entrypoint = config["Entrypoint"]

    def run(arguments: Sequence[str], patience: int) -> tuple[ExecResult, str]:
        command = f"entrypoint=({shlex.join([*entrypoint, *arguments])}) patience={patience}\n"
        command += _SAY_VARIABLES + bash_script(__file__, "entrypoint")
        ran = sandbox.exec(command, timeout=patience + DEFAULT_TIMEOUT, env=spec.variables, user=FROM_IMAGE)
        return ran, _VARIABLE.sub("", ran.output)

    # Written in shell form, it drops the command, so there is no handover to wait for.
    in_shell_form = entrypoint[:-1] == shell and not any(use in entrypoint[-1] for use in ("$@", "$0", "$*"))
    ran, said = run(_IDLE, 1 if in_shell_form else HANDOVER_PATIENCE)
    if ran.exit_code != 0 and (_ABOUT_ARGUMENTS.search(said) or _USAGE.search(said)):
        # It is a program and no wrapper, so it gets what `docker run` gives it. A tool may only say how it is used.
        ran, said = run(config.get("Cmd") or (), 2)
        if _USAGE.search(said):
            return {}
    if ran.exit_code != 0:
        reason = failure_reason(ExecResult(ran.exit_code, said, ran.duration, ran.timed_out))
        raise SandboxError(f"The image's ENTRYPOINT failed: {reason}")
    return _changes(_variables(ran.output, "before"), _variables(ran.output, "after"))


def _await_health(sandbox: Sandbox, command: str, check: Mapping[str, Any], spec: SandboxSpec) -> None:
    """Asks more often than Docker would, and gives up no sooner, unless the build's time limit says so."""
    interval, timeout, start_period = (check.get(key, 0) / 1e9 for key in ("Interval", "Timeout", "StartPeriod"))
    interval, retries = interval or _DOCKERS_INTERVAL, check.get("Retries") or _DOCKERS_RETRIES
    began = time.monotonic()
    for attempt in itertools.count(1):
        asked = time.monotonic() - began
        ran = sandbox.exec(command, timeout=timeout or _DOCKERS_TIMEOUT, env=spec.variables, user=FROM_IMAGE)
        if ran.exit_code == 0:
            return
        if (
            attempt >= retries and asked >= start_period + retries * interval
        ) or asked >= spec.environment.build_timeout:
            raise SandboxError(f"The image's HEALTHCHECK still fails after {asked:.0f} s: {failure_reason(ran)}")
        time.sleep(min(interval, _LONGEST_PAUSE))


# The variables that an image sets by running something. They are read once, before any agent can edit what sets them.

_SHELL_PATIENCE = 30
_SAY_VARIABLES = """
say_variables() {
    local name
    for name in $(compgen -e); do printf '\\036%s %s=%s\\037' "$1" "$name" "${!name}"; done
}
"""
_VARIABLE = re.compile("\x1e(before|after) (\\w+)=([^\x1e\x1f]*)\x1f", re.ASCII)
# A shell's own, a terminal's, those that say who runs it, and those that would have a later shell read a file.
_NOT_CARRIED = re.compile(
    r"_|(OLD)?PWD|SHLVL|PS\d|PROMPT_\w+|HIST\w+|SHELL(OPTS)?|BASH\w*|ENV|TERM|LINES|COLUMNS|LS_\w+|GPG_TTY|SSH_\w+"
    r"|HOME|USER|LOGNAME|MAIL|LEMANS_\w+|(?i:\w+_proxy)"
)
# /etc/profile puts these in the place of the image's PATH.
_USUAL_FOLDER = re.compile(r"(/usr(/local)?)?/(s?bin|games)|/snap/bin")


def _image_variables(
    sandbox: Sandbox, users: Sequence[str], image_user: str | None, wrapped: Mapping[str, str]
) -> ImageVariables:
    """A task's users get all that their shells set. The backend's own gets only more folders, last on its PATH.

    It runs the harness's commands and those of the gem's format, so a name that it found before must mean the same.
    """
    found: dict[str | None, dict[str, str]] = {}
    own: list[str] = []
    own_users: list[str | None] = [None, FROM_IMAGE] if image_user else [None]
    for user in users or own_users:
        # A user that is missing may yet be made. If not, its first command says so.
        with suppress(SandboxError):
            given = wrapped if user == FROM_IMAGE else {}
            # Debian's ~/.bashrc returns early unless the shell is interactive, and a login shell need not read it.
            command = f"functions={shlex.quote(_SAY_VARIABLES)}\n{bash_script(__file__, 'login')}"
            output = sandbox.exec(command, timeout=_SHELL_PATIENCE, env=given, cwd="/", user=user).output
            before = _variables(output, "before")
            found[user] = {**given, **_changes(before, _variables(output, "after"))}
            own = own or ([] if "PATH" in given else before.get("PATH", "").split(":"))
    more = [folder for each in found.values() for folder in each.get("PATH", "").split(":") if folder not in own]
    found[None] = {"PATH": ":".join(dict.fromkeys([*own, *filter(None, more)]))} if any(own) and any(more) else {}
    return found


def _variables(output: str, moment: str) -> dict[str, str]:
    return {name: value for when, name, value in _VARIABLE.findall(output) if when == moment}


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """The PATH loses nothing, and keeps its order: a new folder goes before all that it had, or after."""
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    old, new = before.get("PATH", "").split(":"), changed.pop("PATH", "").split(":")
    added = [each for each in new if each.startswith("/") and each not in old and not _USUAL_FOLDER.fullmatch(each)]
    if added:
        ahead = list(itertools.takewhile(lambda folder: not _USUAL_FOLDER.fullmatch(folder), new))
        changed["PATH"] = ":".join(dict.fromkeys([*(each for each in added if each in ahead), *old, *added]))
    return {name: value for name, value in changed.items() if not _NOT_CARRIED.fullmatch(name)}

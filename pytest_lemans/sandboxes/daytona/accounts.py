"""Commands as another user. The service knows only one, so the switch happens inside the sandbox."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.base import failure_reason, unknown_user
from pytest_lemans.sandboxes.marking import invocation
from pytest_lemans.sandboxes.protocol import ExecResult
from pytest_lemans.text import printable

_FOUND = re.compile(r"^lemans-account ([\w =,:+/-]*)\|(.*)$", re.MULTILINE | re.ASCII)
_READ_AND_RUN = 'LC_ALL=C read -rN 2000000000; eval "$REPLY"'
_RUN = """
lemans_prepare || exit
exec -a bash "$BASH" -c 'eval -- "$(</dev/stdin)" </dev/null' < <(printf %s "$lemans_command")
"""


class Accounts:
    def __init__(self, run: Callable[[str], ExecResult]) -> None:
        self._run = run
        self._known: dict[str, tuple[str, str]] = {}

    def command_as(self, user: str, command: str, env: Mapping[str, str], enter: str) -> str:
        """The variables and the folder take effect after the switch, so they cannot steer what root runs."""
        if user not in self._known:
            self._known[user] = self._look_up(user)
        become, home = self._known[user]
        order = invocation(command, 0, {"HOME": home, **env}, enter) + _RUN
        # The output is root's pipe, which the user could write to but not open as /dev/stdout.
        return (
            "chmod a+w /proc/self/fd/1\n"
            f'exec {become} "$BASH" -pc {shlex.quote(_READ_AND_RUN)} < <(printf %s {shlex.quote(order)})'
        )

    def _look_up(self, user: str) -> tuple[str, str]:
        script = (Path(__file__).with_name("scripts") / "account.sh").read_text(encoding="utf-8")
        ran = self._run(f"ACCOUNT={shlex.quote(user)}\n{script}")
        if found := _FOUND.search(ran.output):
            return found[1], found[2]
        if "lemans-unknown" in ran.output:
            raise unknown_user(user)
        raise SandboxError(
            f"The sandbox cannot switch to the user {printable(user)}: {failure_reason(ran)}\n"
            "That takes root or sudo, and setpriv or GNU chroot, in the image."
        )

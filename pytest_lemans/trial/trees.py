"""Snapshots of the workdir, and the patches between them."""

import re
from dataclasses import dataclass

from pytest_lemans.sandboxes.commands import CommandError, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import MEGABYTE, fetch_files
from pytest_lemans.trial.shell import STAGING, call

PATCH_LIMIT = 64 * MEGABYTE
_PATCH_FILE = f"{STAGING}/patch"
_TIMEOUT = 300


@dataclass(frozen=True)
class Trees:
    sandbox: Sandbox
    workdir: str

    def record(self, earlier: str = "") -> str:
        """The id of a tree that holds the workdir, without ignored files."""
        output = self._run("recording the workdir", call("trees", "record_tree", earlier))
        if not (tree := re.search(r"^tree ([0-9a-f]{40})$", output, re.MULTILINE)):
            raise CommandError("recording the workdir gave no tree")
        return tree[1]

    def patch(self, old: str, new: str) -> bytes:
        if old == new:
            return b""
        self._run("making the patch", empty_directories(STAGING) + call("trees", "write_patch", old, new, _PATCH_FILE))
        try:
            return fetch_files(self.sandbox, STAGING, limit=PATCH_LIMIT).get("patch", b"")
        finally:
            self.sandbox.exec(remove_directories(STAGING))

    def reset(self, tree: str) -> None:
        """Make the workdir hold `tree` again. Ignored files stay."""
        self._run("putting the workdir back", call("trees", "reset_to", tree))

    def _run(self, purpose: str, command: str) -> str:
        return run_checked(self.sandbox, purpose, command, timeout=_TIMEOUT, cwd=self.workdir)

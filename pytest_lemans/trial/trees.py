"""Snapshots of the workdir, and the patches between them."""

import posixpath
import re
import weakref

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.commands import CommandError, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import MEGABYTE, Parcel, fetch_files, spool
from pytest_lemans.trial.shell import STAGING, call

PATCH_LIMIT = 64 * MEGABYTE
_PATCH_FILE = f"{STAGING}/patch"
_STORE = "/var/lib/lemans/git"
_STORE_LIMIT = 512 * MEGABYTE
_TIMEOUT = 300
BY_PRODUCTS = (
    r"/(__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|\.cache|tmp/(cache|pids|sockets))/"
    r"|/(\.coverage|\.rspec_status|log/(test|development)\.log|tmp/local_secret\.txt)$"
)
"""Matches what running the code leaves behind and makes anew, so that it is no work. For Python and for `grep -E`."""


def is_by_product(path: str) -> bool:
    return re.search(BY_PRODUCTS, f"/{path}") is not None


class Trees:
    """The agent can write git's objects, so a copy on the host replaces them before each use."""

    def __init__(self, sandbox: Sandbox, workdir: str) -> None:
        self.sandbox = sandbox
        self.workdir = workdir
        self.left_out: list[str] = []
        """What the latest tree lacks though the task's own rules do not ignore it, quoted as for a shell."""
        self.lost: list[str] = []
        """Likewise, a few of the paths that changed since the tree before it and that no patch can hold."""
        self._copy = spool()
        self._copied = False
        weakref.finalize(self, self._copy.close)

    def record(self, earlier: str = "", *, final: bool = False) -> str:
        """The id of a tree that holds the workdir, without what the task ignores.

        After the `final` one, nothing of the agent's may run before the last patch is made.
        """
        if earlier:
            self._reinstate(earlier)
        output = self._run("recording the workdir", call("trees", "record_tree", earlier, PATCH_LIMIT, BY_PRODUCTS))
        if not (tree := re.search(r"^tree ([0-9a-f]{40})\n\Z", output, re.MULTILINE)):
            raise CommandError("recording the workdir gave no tree")
        self.left_out = re.findall(r"^left out (.+)$", output, re.MULTILINE)
        changed = re.findall(r"^changed (.+)$", output, re.MULTILINE)
        self.lost = changed or [path for path in self.left_out if not is_by_product(path)]
        if not final:
            self._copy_store()
        return tree[1]

    def patch(self, old: str, new: str) -> bytes:
        if old == new:
            return b""
        self._run("making the patch", empty_directories(STAGING) + call("trees", "write_patch", old, new, _PATCH_FILE))
        try:
            return fetch_files(self.sandbox, STAGING, limit=PATCH_LIMIT).get("patch", b"")
        finally:
            self.sandbox.exec(remove_directories(STAGING))

    def apply(self, patch: bytes) -> None:
        if not patch.strip():
            return
        self._run("making room for the stored patch", empty_directories(STAGING))
        with Parcel(generated={"patch": patch}) as parcel:
            parcel.deliver(self.sandbox, STAGING)
        self._run("applying the stored patch", call("trees", "apply_patch", _PATCH_FILE) + remove_directories(STAGING))

    def reset(self, tree: str) -> None:
        """Make the workdir hold the latest `tree` again. What the task ignores stays, as does what was left out."""
        self._reinstate(tree)
        self._run("putting the workdir back", call("trees", "reset_to", tree))

    def _copy_store(self) -> None:
        self._copy.seek(0)
        self._copy.truncate()
        try:
            self.sandbox.download(_STORE, self._copy, limit=_STORE_LIMIT)
            self._copied = True
        except TransferError:
            self._copied = False

    def _reinstate(self, tree: str) -> None:
        if self._copied:
            self._run("clearing the workdir's record", empty_directories(posixpath.dirname(_STORE)))
            self._copy.seek(0)
            self.sandbox.upload(self._copy, _STORE)
        else:
            self._run("checking the workdir's record", call("trees", "check_objects", tree))

    def _run(self, purpose: str, command: str) -> str:
        return run_checked(self.sandbox, purpose, command, timeout=_TIMEOUT, cwd=self.workdir)

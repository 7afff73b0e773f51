"""Tar files into and out of a Daytona sandbox, by way of a file in its /tmp."""

import secrets
import tarfile
from typing import IO

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.base import failure_reason
from pytest_lemans.sandboxes.daytona.conflicts import despite_conflicts
from pytest_lemans.sandboxes.daytona.service import TRANSFER_TIMEOUT, Machine
from pytest_lemans.sandboxes.daytona.shell import RemoteShell
from pytest_lemans.sandboxes.repacking import Bounded, give_to_root, repack
from pytest_lemans.sandboxes.transfer import spool
from pytest_lemans.text import printable

# tar's archive also holds the folder itself, and ./ before every name.
_TAR_OVERHEAD = 65536

_UNPACK = """
unset TAR_OPTIONS
{ [[ -d $DIRECTORY ]] || mkdir -p -- "$DIRECTORY"; } && cd -- "$DIRECTORY" && tar -xpf "$ARCHIVE" -o
status=$?
rm -f -- "$ARCHIVE"
exit $status
"""
# GNU tar exits with 1 when a file changes while it is read.
_PACK = """
unset TAR_OPTIONS
cd -P -- "$DIRECTORY" || exit
[[ $PWD == "$DIRECTORY" ]] || { echo "it is behind a link"; exit 1; }
[[ -d /tmp ]] || mkdir -m 1777 /tmp
umask 022
tar -cf - --exclude="${ARCHIVE##*/}" . | head -c "$MOST" >"$ARCHIVE"
statuses=("${PIPESTATUS[@]}")
(($(wc -c <"$ARCHIVE") < MOST)) || { echo "it exceeds the limit of $LIMIT bytes."; exit 1; }
((statuses[0] <= 1 && statuses[1] == 0))
"""


class Archives:
    def __init__(self, machine: Machine, shell: RemoteShell) -> None:
        self._machine = machine
        self._shell = shell

    def put(self, archive: IO[bytes], directory: str) -> None:
        failure, staged = f"Cannot copy files into {directory}", _staging_path()
        with spool() as owned_by_root:
            try:
                give_to_root(archive, owned_by_root)
            except tarfile.TarError as error:
                raise TransferError(f"{failure}: the archive is damaged: {error}") from error

            def send() -> None:
                owned_by_root.seek(0)
                self._machine.put(owned_by_root, staged)

            despite_conflicts(send)
        self._require(_UNPACK, failure, DIRECTORY=directory, ARCHIVE=staged)

    def get(self, directory: str, archive: IO[bytes], limit: int) -> None:
        failure, staged, most = f"Cannot copy {directory}", _staging_path(), limit + _TAR_OVERHEAD
        with spool() as received:

            def receive() -> None:
                received.seek(0)
                self._machine.get(staged, received, most)

            try:
                self._require(_PACK, failure, DIRECTORY=directory, ARCHIVE=staged, MOST=str(most), LIMIT=str(limit))
                despite_conflicts(receive)
            finally:
                self._shell.discard(staged)
            received.seek(0)
            too_large = TransferError(f"{failure}: it exceeds the limit of {limit} bytes.")
            try:
                repack(received, Bounded(archive, limit, too_large))
            except (tarfile.TarError, KeyError) as error:
                raise TransferError(f"{failure}: it arrived damaged: {printable(str(error))}") from error

    def _require(self, command: str, failure: str, **variables: str) -> None:
        result = self._shell.run(command, TRANSFER_TIMEOUT, variables)
        if result.exit_code != 0:
            raise TransferError(f"{failure}: {failure_reason(result)}")


def _staging_path() -> str:
    return f"/tmp/.lemans-{secrets.token_hex(8)}.tar"

"""Brings $LOGS out of the sandbox, within limits."""

from dataclasses import dataclass, field

from pytest_lemans.errors import GradingError, TransferError
from pytest_lemans.graders.verdict import REPORTER_MARK, VERDICT_FILES
from pytest_lemans.sandboxes.commands import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import MEGABYTE, fetch, is_plain_file, member_name, read_member
from pytest_lemans.trial.artifacts import store_artifacts
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.shell import STAGING, call
from pytest_lemans.trial.stage import Stage

MAX_FILES = 1000
MAX_FILE_BYTES = 16 * MEGABYTE
MAX_BYTES = 64 * MEGABYTE


@dataclass
class Logs:
    deciding: tuple[str, ...]
    files: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def verdict_files(self) -> dict[str, bytes]:
        return {name: self.files[name] for name in (*VERDICT_FILES, *self.deciding) if name in self.files}


def fetch_logs(sandbox: Sandbox, directory: str, deciding: tuple[str, ...]) -> Logs:
    """Raises if the `deciding` files cannot be told for certain. Other files are only left out."""
    try:
        return _read(sandbox, directory, MAX_BYTES, deciding)
    except TransferError:
        sample = call("sample_logs", "sample_logs", directory, STAGING, MAX_FILES, MAX_FILE_BYTES, MAX_BYTES, *deciding)
        run_checked(sandbox, "reading $LOGS", empty_directories(STAGING) + sample)
        logs = _read(sandbox, STAGING, 2 * MAX_BYTES, deciding)
        logs.warnings.append(f"$LOGS could not be copied whole; at most {MAX_BYTES // MEGABYTE} MB of it were kept")
        return logs


def store_logs(record: TrialRecord, stage: Stage, logs: Logs) -> None:
    """The verdict's files alone may take the names that are reserved for them."""
    for warning in logs.warnings:
        record.warn(warning)
    verdict = logs.verdict_files
    for name, content in verdict.items():
        if name != REPORTER_MARK:
            record.directory.write(stage.grading_name(name), content)
    others = {stage.grading_name(name): content for name, content in logs.files.items() if name not in verdict}
    store_artifacts(record, others)


def _read(sandbox: Sandbox, directory: str, limit: int, deciding: tuple[str, ...]) -> Logs:
    logs = Logs(deciding)
    left_out, example = 0, ""
    with fetch(sandbox, directory, limit=limit) as archive:
        for member in archive:
            name = member_name(member)
            readable = is_plain_file(member) and member.size <= MAX_FILE_BYTES
            if name in deciding and not readable:
                raise GradingError(f"{name} is not a regular file of at most {MAX_FILE_BYTES // MEGABYTE} MB")
            if name and readable and (len(logs.files) < MAX_FILES or name in deciding):
                logs.files[name] = read_member(archive, member)
            elif not member.isdir():
                left_out, example = left_out + 1, example or member.name[:100]
    if left_out:
        logs.warnings.append(
            f"{left_out} entries of $LOGS were left out, such as {example!r}: "
            f"it may hold {MAX_FILES} regular files of up to {MAX_FILE_BYTES // MEGABYTE} MB"
        )
    return logs

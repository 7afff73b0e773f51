"""Changes a finished trial's grade, and keeps the one it had.

The files of the Nth of `previous_grades` lie in `previous_grades/N/`. Saving `result.json` is what commits a change:
a folder that the result does not count yet is from one that was interrupted, and holds the current grade's files.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType

from pytest_lemans.errors import ConfigError
from pytest_lemans.results.files import locked, write_atomically
from pytest_lemans.results.model import Outcome, PreviousGrade, Result
from pytest_lemans.results.store import RESULT, TrialDirectory

_PREVIOUS_GRADES = "previous_grades"
_SCORES = ("reward", "rewards", "credit", "features", "grade_detail")
_GRADE = (*_SCORES, "outcome", "profile_digest", "task_digest", "settings_digest")
# Not `result.json`, which readers take for a trial at any depth.
_BEFORE_INVALIDATION = f"{_PREVIOUS_GRADES}/before-invalidation.json"


def revise(
    directory: TrialDirectory, revised: Result, *, reason: str, files: Mapping[str, bytes | None] = MappingProxyType({})
) -> None:
    """Store `revised` and `files`, where None removes one. The stored grade joins `revised.previous_grades`."""
    with _locked(directory):
        old = directory.load()
        if old.invalidated:
            raise ConfigError(f"{directory.id} was invalidated; `lemans invalidate --undo` comes first")
        _commit(directory, old, revised, _previous(old, reason), files)


def graded_file(directory: TrialDirectory, result: Result, name: str) -> Path:
    """The file that `result`'s grade was given by, even after a revision that was interrupted."""
    kept = _next_folder(directory, result) / name
    return kept if kept.is_file() else directory.path / name


def refuse_invalidation(directory: TrialDirectory, result: Result, *, undo: bool) -> None:
    """Raises `ConfigError` if the trial cannot be invalidated, or with `undo` restored."""
    if undo and not result.invalidated:
        raise ConfigError(f"{directory.id} is not invalidated, so there is nothing to undo")
    if not undo and result.invalidated:
        raise ConfigError(f"{directory.id} is already invalidated; to give another reason, --undo it first")
    if result.outcome.name == "pending":
        raise ConfigError(
            f"{directory.id} is still running; wait for it to end. If its run was killed, it already has no grade."
        )


def invalidate(directory: TrialDirectory, reason: str) -> Result:
    with _locked(directory):
        old = directory.load()
        refuse_invalidation(directory, old, undo=False)
        _keep(directory.path / RESULT, directory.path / _BEFORE_INVALIDATION)
        ungraded = dict.fromkeys(_SCORES)
        revised = old.model_copy(update={**ungraded, "outcome": Outcome(name="cancelled", detail=reason)})
        _commit(directory, old, revised, _previous(old, reason).model_copy(update={"invalidated": True}), {})
        return revised


def undo_invalidation(directory: TrialDirectory) -> Result:
    """Restores the file byte for byte, unless it was edited meanwhile: then only the grade."""
    with _locked(directory):
        refuse_invalidation(directory, directory.load(), undo=True)
        current = Result.from_json((directory.path / RESULT).read_bytes())
        *earlier, last = current.previous_grades or []
        grade = {name: getattr(last, name) for name in _GRADE}
        restored = current.model_copy(update={**grade, "previous_grades": earlier or None})
        before = directory.path / _BEFORE_INVALIDATION
        if original := _content_if_equal(before, restored):
            write_atomically(directory.path / RESULT, original)
        else:
            directory.save(restored)
        before.unlink(missing_ok=True)
        with suppress(OSError):
            before.parent.rmdir()
        return restored


def _content_if_equal(file: Path, result: Result) -> bytes | None:
    try:
        content = file.read_bytes()
        return content if Result.from_json(content).stored() == result.stored() else None
    except (OSError, ValueError):
        return None


def _previous(old: Result, reason: str) -> PreviousGrade:
    return PreviousGrade(**{name: getattr(old, name) for name in _GRADE}, replaced_at=datetime.now(UTC), reason=reason)


def _commit(
    directory: TrialDirectory, old: Result, revised: Result, previous: PreviousGrade, files: Mapping[str, bytes | None]
) -> None:
    folder = _next_folder(directory, old)
    _roll_back(directory, folder)
    for name in files:
        if (directory.path / name).is_file():
            _keep(directory.path / name, folder / name)
    for name, content in files.items():
        if content is None:
            (directory.path / name).unlink(missing_ok=True)
        else:
            directory.write(name, content)
    revised.previous_grades = [*(old.previous_grades or ()), previous]
    directory.save(revised)


def _roll_back(directory: TrialDirectory, folder: Path) -> None:
    for kept in sorted(folder.rglob("*")):
        if kept.is_file():
            kept.replace(directory.path / kept.relative_to(folder))


def _next_folder(directory: TrialDirectory, result: Result) -> Path:
    return directory.path / _PREVIOUS_GRADES / str(len(result.previous_grades or ()) + 1)


def _keep(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(copy, file.read_bytes())


@contextmanager
def _locked(directory: TrialDirectory) -> Iterator[None]:
    try:
        with ExitStack() as lock:
            # Some network file systems cannot lock a directory.
            with suppress(OSError):
                lock.enter_context(locked(directory.path))
            yield
    except OSError as error:
        raise ConfigError(f"{directory.path} could not be changed: {error.strerror or error}") from error

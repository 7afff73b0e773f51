"""Questions about paths that several parts of the grader ask."""

from __future__ import annotations

import os


def within(path: str, folder: str) -> bool:
    """Whether `path` lies in `folder`, as it is written or once its links are followed."""
    return any(
        (resolve(path) + "/").startswith(resolve(folder).rstrip("/") + "/")
        for resolve in (os.path.abspath, os.path.realpath)
    )


def lineage(path: str) -> list[str]:
    """The folders from the top down to `path`, without the root."""
    names = os.path.realpath(path).split("/")
    return ["/".join(names[:end]) for end in range(2, len(names) + 1)]

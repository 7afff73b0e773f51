"""Bounds on the files that the host parses, far above what a real bench needs."""

LARGEST_FILE = 4 * 2**20
DEEPEST_NESTING = 64
MOST_VALUES = 100_000
MOST_CHARACTERS = 4 * LARGEST_FILE
LONGEST_NUMBER = 1000

TOO_DEEP = f"the YAML nests more than {DEEPEST_NESTING} levels deep; flatten it"


class LimitError(Exception):
    """The message gives the cause and the fix, but not the file."""


def check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise LimitError(f"the file is larger than {LARGEST_FILE >> 20} MB; move its data to a setup file")

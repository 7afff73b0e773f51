"""Loads the harness without pytest's and Python's usual overheads."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Spares the harness's start-up two costs.

    pytest rewrites the asserts of a plugin's modules, and so compiles them anew wherever it cannot cache that.
    The garbage collector would scan all that was imported again and again, though none of it is ever freed.
    """
    rewriters = [finder for finder in sys.meta_path if type(finder).__name__ == "AssertionRewritingHook"]
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in rewriters]
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path[:0] = rewriters
        gc.freeze()
        if collecting:
            gc.enable()

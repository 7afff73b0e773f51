"""The harness's own pytest, for an image that has Python 3.10 or later and none."""

from functools import cache
from importlib.metadata import distribution

MISSING = "lemans: no pytest"
PROBE = f"""
for name in python3 python; do
    while IFS= read -r python; do
        [[ $python == /* && $(cd -P "${{python%/*}}" && pwd)/ != "$WORKDIR"/* && $python != "$WORKDIR"/* ]] || continue
        "$python" -I -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("pytest"))' || echo '{MISSING}'
        break 2
    done <<<"$(type -aP $name)"
done
"""
"""Needs $WORKDIR: a Python in there is the agent's, and is not run."""

_DISTRIBUTIONS = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")
_FOR_PYTHON_310 = ("exceptiongroup", "tomli", "typing_extensions")
# The other lexers are most of the megabytes, and pytest highlights only Python and diffs.
_LEXERS = ("__init__.py", "_mapping.py", "diff.py", "python.py", "special.py")


@cache
def pytest_packages() -> dict[str, bytes]:
    """Files for /tests. They are sources only, so any Python and CPU can run them."""
    return {
        f".lemans/packages/{file}": file.read_binary()
        for name in (*_DISTRIBUTIONS, *_FOR_PYTHON_310)
        for file in distribution(name).files or ()
        if (file.suffix == ".py" or file.name == "METADATA")
        and (file.parts[:2] != ("pygments", "lexers") or file.name in _LEXERS)
    }

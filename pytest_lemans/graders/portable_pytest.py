"""What an image has of pytest, and the harness's own for one that has Python 3.10 or later and none."""

import re
import shlex
from collections.abc import Iterable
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

KNOWN_PLUGINS = "LEMANS_PLUGINS"
"""The variable that tells the grader what `plugins_in` found before the agent came."""

# Without importlib.metadata, which takes longer to load than Python to start.
_LIST_PLUGINS = """
import os, sys
for folder in filter(os.path.isdir, sys.path):
    for name in os.listdir(folder):
        file, section = os.path.join(folder, name, "entry_points.txt"), ""
        for line in open(file, errors="replace") if name.endswith("-info") and os.path.isfile(file) else ():
            line = "".join(line.split())
            section = line if line.startswith("[") else section
            if section == "[pytest11]" and "=" in line:
                print("lemans-plugin", line)
"""

_DISTRIBUTIONS = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")
_FOR_PYTHON_310 = ("exceptiongroup", "tomli", "typing_extensions")
# The other lexers are most of the megabytes, and pytest highlights only Python and diffs.
_LEXERS = ("__init__.py", "_mapping.py", "diff.py", "python.py", "special.py")


def list_plugins(pythons: Iterable[str]) -> str:
    """Shell text for the workdir. It asks `pythons`, and each Python that `lemans-pytest` may choose by itself."""
    return f"""
ask() {{ "$1" -I -B -c {shlex.quote(_LIST_PLUGINS)} </dev/null 2>/dev/null; }}
for python in {shlex.join(pythons)} $PYTHON .venv/bin/python venv/bin/python; do ask "$python"; done
while IFS= read -r python; do
    ask "$python"
    [[ $python != /* || $python == "$PWD"/* ]] || break
done <<<"$(type -aP python3 python)"
"""


def plugins_in(output: str) -> list[str]:
    return sorted(set(re.findall(r"^lemans-plugin (\S+)$", output, re.MULTILINE)))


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

"""Small benches for tests."""

import json
from pathlib import Path

import yaml

GREETING = {
    "instruction.md": "Write hello into greeting.txt.\n",
    "tests/test.sh": "grep -qsx hello greeting.txt || exit 1\n",
    "solution/solve.sh": "echo hello > greeting.txt\n",
}
THREE_STEPS = "---\nmultistep: true\n---\nCount.\n---\nOne.\n---\nTwo.\n---\nThree.\n"

_OFFLINE = {"network": {"mode": "none"}}
_DEFAULTS = {
    "environment": {"backend": "local", **_OFFLINE},
    "agent": {"name": "oracle", "environment": _OFFLINE},
}


def write_files(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def write_bench(root, tasks=None, **sections):
    """An offline bench on `local`. Each section of bench.yml is laid over its default, key by key."""
    config = {**_DEFAULTS, **sections}
    for name in _DEFAULTS.keys() & sections.keys():
        config[name] = {**_DEFAULTS[name], **sections[name]}
    write_files(root, {"bench.yml": yaml.safe_dump(json.loads(json.dumps(config)))})
    for name, files in ({"greeting": GREETING} if tasks is None else tasks).items():
        write_files(Path(root, "tasks", name), {"instruction.md": "Do the task.\n", **files})
    return Path(root)


def stored_results(runs):
    """Every result.json below `runs`, by task, attempt and start."""
    results = [json.loads(path.read_text()) for path in Path(runs).glob("*/*/result.json")]
    return sorted(results, key=lambda result: (result["task"], result.get("index", 0), _start(result)))


def _start(result):
    return [phase["started_at"] for phase in result.get("phases", [])[:1]]


def adding(files):
    """A patch that creates `files`."""
    patch = ""
    for name, content in files.items():
        lines = content.splitlines()
        patch += f"diff --git a/{name} b/{name}\nnew file mode 100644\n--- /dev/null\n+++ b/{name}\n"
        patch += f"@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)
    return patch

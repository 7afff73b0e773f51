"""Archives as an orchestrator writes them, and as it should not."""

import io
import json
import tarfile


def trial_files(name, outcome="completed", reward=1, top="", **more):
    result = {"trial": name, "task": name.split("__")[0], "agent": "oracle", "outcome": {"name": outcome}}
    result |= {"reward": reward} if outcome == "completed" else {}
    return {f"{top}oracle/{name}/result.json": json.dumps(result | more), f"{top}oracle/{name}/logs/out.txt": outcome}


def packed(files, *headers):
    """`files` maps names to text. `headers` are entries without content, and come first."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for header in headers:
            archive.addfile(header)
        for name, text in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(text.encode())
            archive.addfile(header, io.BytesIO(text.encode()))
    return buffer.getvalue()

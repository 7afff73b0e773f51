"""What a task may ask for that no trial here can give it."""

from collections.abc import Iterator

from pytest_lemans.bench.harbor.folder import TaskFolder
from pytest_lemans.bench.harbor.schema import MAIN_SERVICE, EnvironmentTable, TaskToml

COMPOSE = "docker-compose.yaml"
_TRAJECTORY = "trajectory.json"


def unmet_needs(toml: TaskToml, folder: TaskFolder) -> Iterator[str]:
    """Each with the key or file that asks for it. A verifier's Compose file counts only once it is chosen."""
    yield from _of_environment("environment", toml.environment)
    if folder.has(f"environment/{COMPOSE}"):
        yield f"Docker Compose (environment/{COMPOSE})"
    parts = [("", "", toml.verifier, toml.artifacts)]
    parts += [(f"steps[{n}].", f"steps/{s.name}/", s.verifier, s.artifacts) for n, s in enumerate(toml.steps)]
    for prefix, path, verifier, artifacts in parts:
        if verifier.environment:
            yield from _of_environment(f"{prefix}verifier.environment", verifier.environment)
        if any(artifact.service != MAIN_SERVICE for artifact in artifacts):
            yield f"files of another service ({prefix}artifacts)"
        if any(collector.service != MAIN_SERVICE for collector in verifier.collect):
            yield f"a command in another service ({prefix}verifier.collect)"
        if folder.has(path + _TRAJECTORY):
            yield f"a conversation loaded into the agent ({path}{_TRAJECTORY})"


def _of_environment(key: str, table: EnvironmentTable) -> Iterator[str]:
    needs = (
        (table.os == "windows", "Windows", "os"),
        (table.gpus, "a GPU", "gpus"),
        (table.tpu, "a TPU", "tpu"),
        (table.mcp_servers, "MCP servers", "mcp_servers"),
        (table.skills_dir, "skills for the agent", "skills_dir"),
    )
    return (f"{need} ({key}.{name})" for asked, need, name in needs if asked)

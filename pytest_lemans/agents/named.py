"""Agents that are known by name. Each is a package on PyPI and a few lines of Python that start it."""

import math
from dataclasses import replace
from typing import Any

from pytest_lemans.agents.command import CommandAgent, Launch
from pytest_lemans.agents.protocol import AgentContext
from pytest_lemans.agents.skills import skills_note
from pytest_lemans.sandboxes.common import bash_script

# The gateway holds a reply for up to an hour. A client that gave up sooner would ask again, and pay twice.
_PRELUDE = """
import functools, json, os, sys
with open(os.environ["INSTRUCTION_FILE"], encoding="utf-8") as file:
    instruction = file.read()
model, url, patience = os.environ["MODEL"], os.environ["OPENAI_API_BASE"], 3600
"""


def _from_pypi(package: str, version: str, *, python: str, imports: str, start: str) -> dict[str, Any]:
    """The options of an agent. `imports` are the modules that it loads, and `start` goes on from _PRELUDE."""
    return {
        "version": version,
        "install": f"\n{bash_script(__file__, 'pypi')}install_package {package}==\"$VERSION\" '{python}' '{imports}'",
        "command": 'exec "$INSTALL_DIR/package/bin/python" -I "$AGENT_DIR/start.py"',
        "files": {"start.py": _PRELUDE + start},
    }


class _ToldOfSkills(CommandAgent):
    """One whose instruction ends with the list that miniswen gets."""

    takes_skills = True

    def _launch(self, context: AgentContext, url: str | None) -> Launch:
        if note := skills_note(context):
            context = replace(context, step=replace(context.step, instruction=f"{context.step.instruction}\n\n{note}"))
        return super()._launch(context, url)


class AiderAgent(CommandAgent):
    """Aider, from `aider-chat` on PyPI, for Python 3.10 to 3.12.

    It edits, runs no commands, and follows up at most three times. It sees the files that git knows, so a workdir
    without a repository gets one while it runs.
    """

    defaults = _from_pypi(
        "aider-chat",
        "0.86.2",
        python=">=3.10,<3.13",
        imports="aider.main, litellm, networkx, scipy.sparse",
        start="""
import atexit, shutil, subprocess
from aider import commands, main, models, openrouter, repomap
# It has no settings for its commands, its downloads of prices, or its cache in the workdir.
commands.Commands.is_command = lambda *_: False
models.ModelInfoManager.get_model_from_cached_json_db = lambda self, name: self.local_model_metadata.get(name, {})
models.ModelInfoManager.fetch_openrouter_model_info = openrouter.OpenRouterModelManager.get_model_info = lambda *_: {}
repomap.RepoMap.TAGS_CACHE_DIR = "$AGENT_DIR/tags"
# A project's .env would replace the gateway's address and token.
main.load_dotenv_files = lambda *_: []
# It sees only the files that git knows.
git = os.getcwd() != "/" and shutil.which("git")
if git and not os.path.lexists(".git") and subprocess.run([git, "rev-parse"], capture_output=True).returncode:
    atexit.register(shutil.rmtree, os.path.abspath(".git"), ignore_errors=True)
    subprocess.run("git init -q && git add -A", shell=True)
off = "analytics check-update show-release-notes show-model-warnings detect-urls suggest-shell-commands"
off += " gitignore auto-commits dirty-commits pretty fancy-input stream" + ("" if git else " git")
sys.exit(main.main([
    f"--model={model}", f"--weak-model={model}", f"--message={instruction}", f"--timeout={patience}", "--yes-always",
    "--chat-history-file=/dev/null", "--input-history-file=/dev/null", *(f"--no-{name}" for name in off.split()),
]))
""",
    )


class MiniSweAgent(_ToldOfSkills):
    """mini-swe-agent, from PyPI, for Python 3.10 to 3.13. It follows `exec_timeout`."""

    defaults = _from_pypi(
        "mini-swe-agent",
        "2.4.6",
        python=">=3.10,<3.14",
        imports="minisweagent.run.mini, litellm",
        start="""
os.environ.update(MSWEA_CONFIGURED="1", MSWEA_COST_TRACKING="ignore_errors")
from minisweagent.run.mini import app
app([
    f"--model={model}", f"--task={instruction}", "--yolo", "--exit-immediately", "--cost-limit=0", "--config=mini.yaml",
    f"--config=model.model_kwargs.timeout={patience}", "--config=environment.timeout=$EXEC_TIMEOUT",
])
""",
    )

    def variables(self, context: AgentContext, url: str | None) -> dict[str, str]:
        return super().variables(context, url) | {"EXEC_TIMEOUT": str(math.ceil(self.settings.exec_timeout))}


class OpenHandsAgent(_ToldOfSkills):
    """OpenHands, from `openhands` on PyPI, for Python 3.12. It downloads no skills."""

    defaults = _from_pypi(
        "openhands",
        "1.16.0",
        python="3.12",
        imports="openhands_cli.entrypoint, openhands_cli.tui.textual_app",
        start="""
address = os.environ[model.partition("/")[0].upper() + "_API_BASE"]
os.environ.update(LLM_MODEL=model, LLM_BASE_URL=address, LLM_API_KEY=os.environ["OPENAI_API_KEY"])
os.environ["OPENHANDS_SUPPRESS_BANNER"] = "1"
from openhands.sdk.skills import skill
from openhands_cli import entrypoint, setup, version_check
from openhands_cli.stores import agent_store
# It has no settings for its download of skills, its update check, or its limits of 500 steps and 300 seconds a call.
skill.load_public_skills = lambda **_: []
version_check.__version__ = "dev"
setup.Conversation = functools.partial(setup.Conversation, max_iteration_per_run=sys.maxsize)
agent_store.LLM = functools.partial(agent_store.LLM, timeout=patience)
with open(os.environ["MCP_CONFIG"], encoding="utf-8") as file:
    servers = json.load(file)["mcpServers"]
for server in servers.values():
    # The `mcp` package gives a server only a few variables, and those that its entry states.
    server.update({"env": {**os.environ, **server["env"]}} if "env" in server else {})
    server["transport"] = server.pop("type")
agent_store.list_enabled_servers = lambda: servers
sys.argv[1:] = ["--headless", "--override-with-envs", f"--task={instruction}"]
entrypoint.main()
""",
    )


class VibeAgent(CommandAgent):
    """Mistral's Vibe, from `mistral-vibe` on PyPI, for Python 3.12 and 3.13. Its web tools are off."""

    defaults = _from_pypi(
        "mistral-vibe",
        "3.0.2",
        python=">=3.12,<3.14",
        imports="vibe.app_server.stdio",
        start="""
settings = {
    **({"skill_paths": ["$SKILLS_DIR"]} if os.listdir("$SKILLS_DIR") else {}),
    "providers": [{"name": "gateway", "api_base": url, "api_key_env_var": "OPENAI_API_KEY"}],
    "models": {"trial": {"name": os.environ["MODEL_ID"], "provider": "gateway", "alias": "trial"}},
    "api_timeout": patience,
    "disabled_tools": ["web_search", "web_fetch"],
    "experiments": {"enable": False},
    **{f"enable_{name}": False for name in ("telemetry", "update_checks", "auto_update", "connectors")},
}
os.environ.update({f"VIBE_{name.upper()}": json.dumps(value) for name, value in settings.items()})
os.environ["VIBE_ACTIVE_MODEL"] = "trial"
vibe = f"{sys.prefix}/bin/vibe"
os.execv(vibe, [vibe, "--auto-approve", "--trust", "--prompt-file", os.environ["INSTRUCTION_FILE"]])
""",
    )

"""The agents that ship with the harness."""

from pytest_lemans.agents.claude_code import ClaudeCodeAgent
from pytest_lemans.agents.codex import CodexAgent
from pytest_lemans.agents.miniswen import MiniswenAgent
from pytest_lemans.agents.miniswen_installed import MiniswenInstalledAgent
from pytest_lemans.agents.nop import NopAgent
from pytest_lemans.agents.oracle import OracleAgent
from pytest_lemans.agents.protocol import Agent


def builtin_agents() -> dict[str, type[Agent]]:
    return {
        "claude-code": ClaudeCodeAgent,
        "codex": CodexAgent,
        "miniswen": MiniswenAgent,
        "miniswen-installed": MiniswenInstalledAgent,
        "nop": NopAgent,
        "oracle": OracleAgent,
    }

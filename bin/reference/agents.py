"""agents.md: the built-in agents, their options, and what a command is told."""

import inspect
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from bin.reference.markdown import code, paragraphs, required, sentence, table
from bin.reference.source import docstring, glossary, members
from miniswen.prompts import Prompts
from pytest_lemans.agents.command import CommandAgent, _client_variables, judged
from pytest_lemans.agents.miniswen import MiniswenAgent
from pytest_lemans.agents.protocol import Agent
from pytest_lemans.bench.task import AgentSettings, Step
from pytest_lemans.gateway.client import Grant
from pytest_lemans.session.extensions import builtin_agents

_OPTIONS = ("Option", "Meaning")
_URL, _TOKEN = "http://127.0.0.1:PORT", "TOKEN"


def page() -> Iterator[str]:
    agents = dict(builtin_agents())
    yield "Name one as `agent.name`, and give its options under `agent.options`. See [Agents](../agents.md)."
    yield table(
        ("Agent", "MCP servers", "Skills", "`lemans restart --recover`"),
        ((f"[`{name}`](#{name})", *_abilities(name, agent)) for name, agent in agents.items()),
    )
    for name, agent in agents.items():
        yield f"## {name}"
        if agent is CommandAgent:
            yield from _command()
            continue
        yield from paragraphs(required(docstring(agent), name))
        if agent is MiniswenAgent:
            options = (each for each in members(Prompts) if each.is_field and each.name != "briefing")
            yield table(_OPTIONS, (_miniswen_option(each.name, required(each.doc, each.name)) for each in options))
        elif issubclass(agent, MiniswenAgent):
            yield "It takes the options of [`miniswen`](#miniswen)."
        elif issubclass(agent, CommandAgent) and agent.defaults:
            yield (
                f"It takes the options of [`command`](#command). `version` is {agent.defaults['version']}, the only "
                "one that has been run. The image needs uv, pip or curl, and the setup's network must reach PyPI."
            )
        elif issubclass(agent, CommandAgent):
            yield _options(agent)


def _abilities(name: str, agent: type[Agent]) -> tuple[str, str, str]:
    if agent is CommandAgent:
        return "If it names `$MCP_CONFIG`", "If it names `$SKILLS_DIR`", "No"
    built = agent(AgentSettings(name), "openai/model")
    servers = "Yes" if built.takes_mcp_servers else "No"
    if isinstance(built, CommandAgent) and built.transports != CommandAgent.transports:
        servers = " and ".join(map(code, built.transports))
    return servers, "Yes" if built.takes_skills else "No", "Yes" if built.recoverable else "No"


def _miniswen_option(name: str, doc: str) -> tuple[str, str]:
    default = getattr(Prompts, name)
    return code(name), sentence(doc) + (f" Default: `{str(default).lower()}`." if isinstance(default, bool) else "")


def _options(agent: type[CommandAgent]) -> str:
    known = agent.known_options
    meanings = known if isinstance(known, Mapping) else {}
    return table(_OPTIONS, ((code(name), sentence(required(meanings.get(name), name))) for name in known))


def _command() -> Iterator[str]:
    yield "Any command-line program."
    yield _options(CommandAgent)

    agent = CommandAgent(AgentSettings("command", options={"command": "$MCP_CONFIG $SKILLS_DIR"}), "openai/model")
    context: Any = SimpleNamespace(step=Step(""), grant=Grant("", _TOKEN))
    for_clients = _client_variables(_URL, _TOKEN)
    own = agent.variables(context, _URL).keys() - for_clients.keys()
    yield "### Its variables"
    yield table(("Variable", "Meaning"), glossary([CommandAgent.variables.__doc__], sorted(own)))
    yield "These lead the usual clients to the gateway, under any network policy. The token is the trial's own."
    by_value: dict[str, list[str]] = {}
    for name, value in for_clients.items():
        by_value.setdefault(value, []).append(code(name))
    rows = ((", ".join(names), code(value) if value else "Empty") for value, names in by_value.items())
    yield table(("Variable", "Value"), rows)

    yield "### How it ends"
    yield from list(paragraphs(inspect.getdoc(judged)))[1:]

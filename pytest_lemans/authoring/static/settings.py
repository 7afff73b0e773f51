"""Finds networks that let the agent out, and limits that contradict each other."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import ip_network

from pytest_lemans.authoring.findings import Finding, Severity
from pytest_lemans.authoring.spelling import toml_of
from pytest_lemans.bench.task import AgentSettings, Task
from pytest_lemans.graders.grader import is_graded

_Flaw = tuple[Severity, str, str, str]
"""With the key, the cause and the fix."""

_CODE_HOSTS = ("github.com", "githubusercontent.com", "gitlab.com", "bitbucket.org", "codeberg.org", "huggingface.co")
_WIDEST_PREFIX = 8


def network_findings(task: Task) -> Iterator[Finding]:
    if not toml_of(task):
        yield from _of_each_agent(task, "open-agent-network", _network_flaws)
        return
    for step in task.steps:
        for severity, _, cause, _ in _network_flaws(task.during(step).agent):
            fix = 'set `network_mode = "no-network"` under `[agent]`, if the task can be solved offline'
            yield Finding(task.name, "open-agent-network", severity, f"agent.network_mode: {cause}", fix)


def limit_findings(task: Task) -> Iterator[Finding]:
    yield from _of_each_agent(task, "contradictory-limits", _agent_flaws)
    for severity, key, cause, fix in _sandbox_flaws(task):
        yield Finding(task.name, "contradictory-limits", severity, f"{key}: {cause}", fix)


def _of_each_agent(task: Task, rule: str, flaws_of: Callable[[AgentSettings], Iterator[_Flaw]]) -> Iterator[Finding]:
    """A flaw that a variant only inherits is told under `agent`."""
    inherited = set(flaws_of(task.agent))
    for name, agent in (task.variants or {"": task.agent}).items():
        for flaw in flaws_of(agent):
            severity, key, cause, fix = flaw
            section = "agent" if flaw in inherited else f"agent.variants.{name}"
            yield Finding(task.name, rule, severity, f"{section}.{key}: {cause}", fix)


def _network_flaws(agent: AgentSettings) -> Iterator[_Flaw]:
    key = "environment.network"
    if agent.network.mode == "public":
        cause = "the network is public, so the agent can look for the fix or the tests online"
        yield "warning", key, cause, "write `{mode: none}` there, or an allowlist; the model is reached without it"
    elif hosts := [host for host in agent.network.hosts if _is_open(host)]:
        cause = f"through {', '.join(hosts)} the agent can fetch published code, the fix included"
        yield "warning", key, cause, "fetch what the task needs during setup, and take that out of `hosts`"


def _is_open(host: str) -> bool:
    with suppress(ValueError):
        network = ip_network(host, strict=False)
        return network.prefixlen == 0 or (network.prefixlen < _WIDEST_PREFIX and not network.is_private)
    return any(f".{host}".endswith(f".{known}") for known in _CODE_HOSTS)


def _agent_flaws(agent: AgentSettings) -> Iterator[_Flaw]:
    if agent.timeout == 0:
        cause = "0 sets no limit, so an agent that is stuck goes on until its sandbox expires, and is then invalid"
        yield "warning", "timeout", cause, "write a time such as 30m"
    elif agent.exec_timeout > agent.timeout:
        cause = (
            f"{_time(agent.exec_timeout)} is above the agent's timeout of {_time(agent.timeout)}, "
            "so one command that hangs ends the attempt"
        )
        yield "warning", "exec_timeout", cause, "lower it, or raise `agent.timeout`"
    if agent.exec_timeout == 0:
        yield "fault", "exec_timeout", "0 leaves a command no time", "write a time such as 5m"


def _sandbox_flaws(task: Task) -> Iterator[_Flaw]:
    environment, verifier = task.environment, task.verifier
    if verifier.timeout == 0:
        yield "fault", "verifier.timeout", "0 leaves the grader no time", "write a time such as 10m"
    if environment.build_timeout == 0:
        yield "fault", "environment.build_timeout", "0 leaves the setup no time", "write a time such as 10m"

    working = len(task.steps) * max(agent.timeout for agent in task.variants.values() or [task.agent])
    if any(step.agent for step in task.steps):
        working = sum(task.during(step).agent.timeout for step in task.steps)
    grading = sum(task.during(step).verifier.timeout for step in task.steps if is_graded(task, step))
    needed = environment.build_timeout + working + grading
    if environment.sandbox_ttl < needed:
        # A local sandbox never expires.
        sure = environment.sandbox_ttl <= working and environment.backend != "local"
        cause = (
            f"{_time(environment.sandbox_ttl)} is below the {_time(needed)} that setup, the agent ({_time(working)}) "
            "and grading may take, and a trial whose sandbox expires is invalid"
        )
        fix = f"remove the key, or raise it to {_time(needed)}"
        yield "fault" if sure else "warning", "environment.sandbox_ttl", cause, fix


def _time(seconds: float) -> str:
    """As a bench file spells it."""
    return f"{seconds / 60:g}m" if seconds % 60 == 0 else f"{seconds:g}s"

"""The rules of `lemans check` that need no trial."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_network

from pytest_lemans.authoring.fairness.tasks import instruction_findings
from pytest_lemans.authoring.findings import SEAL_ADVICE, Finding, Severity, toml_of, unsupported
from pytest_lemans.authoring.leaks import BuildContext, BuildContexts, LeakFinder
from pytest_lemans.bench.locate import bench_file
from pytest_lemans.bench.problems import UNKNOWN_KEY, shown
from pytest_lemans.bench.task import AgentSettings, Bench, Task
from pytest_lemans.graders.grader import is_graded
from pytest_lemans.sandboxes.protocol import Backend, Capabilities, capabilities
from pytest_lemans.text import printable

# Finds what a task.toml leaves open during grading. A bench file opens these only by a key of its own.


def _grading_findings(task: Task) -> Iterator[Finding]:
    if not toml_of(task):
        return
    verifiers = [task.during(step).verifier for step in task.steps]
    if any(verifier.network.mode == "public" for verifier in verifiers):
        cause = "the grader keeps a public network, so a failed download can score 0, and the agent's code can call out"
        fix = 'put what the tests need into the image, and set `network_mode = "no-network"` under `[verifier]`'
        yield Finding(task.name, "open-grader-network", "warning", cause, fix)
    if any(verifier.keep_processes and verifier.isolation == "shared" for verifier in verifiers):
        cause = "the agent's processes stay up during grading, so one of them can read the tests or write the reward"
        yield Finding(task.name, "kept-processes", "warning", cause, SEAL_ADVICE)


# Finds networks that let the agent out, and limits that contradict each other.

_Flaw = tuple[Severity, str, str, str]
"""With the key, the cause and the fix."""

_CODE_HOSTS = ("github.com", "githubusercontent.com", "gitlab.com", "bitbucket.org", "codeberg.org", "huggingface.co")
_WIDEST_PREFIX = 8


def _network_findings(task: Task) -> Iterator[Finding]:
    if not toml_of(task):
        yield from _of_each_agent(task, "open-agent-network", _network_flaws)
        return
    for step in task.steps:
        for severity, _, cause, _ in _network_flaws(task.during(step).agent):
            fix = 'set `network_mode = "no-network"` under `[agent]`, if the task can be solved offline'
            yield Finding(task.name, "open-agent-network", severity, f"agent.network_mode: {cause}", fix)


def _limit_findings(task: Task, backend: Capabilities) -> Iterator[Finding]:
    yield from _of_each_agent(task, "contradictory-limits", _agent_flaws)
    for severity, key, cause, fix in _sandbox_flaws(task, backend):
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


def _sandbox_flaws(task: Task, backend: Capabilities) -> Iterator[_Flaw]:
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
        sure = environment.sandbox_ttl <= working and backend.expires
        cause = (
            f"{_time(environment.sandbox_ttl)} is below the {_time(needed)} that setup, the agent ({_time(working)}) "
            "and grading may take, and a trial whose sandbox expires is invalid"
        )
        fix = f"remove the key, or raise it to {_time(needed)}"
        yield "fault" if sure else "warning", "environment.sandbox_ttl", cause, fix


def _time(seconds: float) -> str:
    """As a bench file spells it."""
    return f"{seconds / 60:g}m" if seconds % 60 == 0 else f"{seconds:g}s"


# Finds images whose name may stand for another image tomorrow.

# A full version, a date or a commit.
_ONE_RELEASE = re.compile(r"\d+\.\d+\.\d+|20\d\d-?[01]\d-?[0-3]\d|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{7,}(?![a-z0-9])")


def _reference_findings(task: Task) -> Iterator[Finding]:
    image = task.environment.image
    if image and image.reference:
        yield from _moving(task, "environment.docker_image" if toml_of(task) else "environment.image", image.reference)


def _dockerfile_findings(task: Task, context: BuildContext | None) -> Iterator[Finding]:
    if context:
        for line, reference in context.recipe.bases:
            yield from _moving(task, f"{shown(context.dockerfile)}:{line}", reference)


def _grader_image_findings(task: Task) -> Iterator[Finding]:
    """Such an image is meant to hold the tests, so its tag is all that is checked."""
    environments = filter(None, (task.during(step).verifier.environment for step in task.steps))
    for image in dict.fromkeys(environment.image for environment in environments):
        if image is None or image == task.environment.image:
            continue
        if image.dockerfile:
            yield from _dockerfile_findings(task, BuildContext(image.dockerfile))
        elif image.reference:
            yield from _moving(task, "verifier.environment.docker_image", image.reference)


def _moving(task: Task, place: str, reference: str) -> Iterator[Finding]:
    tag = reference.rpartition("/")[2].partition(":")[2]
    if "@" in reference or "$" in reference or _ONE_RELEASE.search(tag):
        return
    cause = f"the tag of `{reference}` moves" if tag else f"`{reference}` has no tag, so it follows `latest`"
    yield Finding(
        task.name,
        "moving-image-tag",
        "warning",
        f"{place}: {cause}, and two runs may get different images",
        f"write `{reference}@sha256:…`, with the digest that `docker pull {reference}` prints",
    )


# Applies every static rule, and says once what holds for all tasks.


def static_findings(bench: Bench, tasks: Sequence[Task], backends: Mapping[str, type[Backend]]) -> list[Finding]:
    """Those of the whole bench come first, then each task's, with faults before warnings."""
    contexts = BuildContexts()
    leaks = LeakFinder(contexts)
    in_files: list[Finding] = []
    in_settings: list[Finding] = []
    supported = [task for task in tasks if not task.unsupported]
    for task in supported:
        backend = capabilities(backends.get(task.environment.backend))
        in_image = backend.runs_image and task.environment.image is not None
        context = contexts.of(task) if in_image else None
        in_files += (*leaks.findings(task, in_image=in_image), *instruction_findings(task, context, in_image=in_image))
        if in_image:
            in_files += (*_dockerfile_findings(task, context), *_grader_image_findings(task))
            in_settings += _reference_findings(task)
        in_settings += (*_network_findings(task), *_limit_findings(task, backend), *_grading_findings(task))
    found = [
        *_loader_findings(bench, tasks),
        *(unsupported(task.name, task.unsupported, broken=task.broken) for task in tasks if task.unsupported),
        *_said_once(in_files, len(supported)),
        *_with_bench_file(_said_once(in_settings, len(supported)), bench, supported),
    ]
    order = {name: place for place, name in enumerate([None, *(task.name for task in tasks)])}
    found.sort(key=lambda finding: (order[finding.task], finding.severity != "fault"))
    return [replace(finding, message=printable(finding.message), fix=printable(finding.fix)) for finding in found]


def _loader_findings(bench: Bench, tasks: Sequence[Task]) -> Iterator[Finding]:
    owners = {task.directory: task.name for task in bench.tasks}
    chosen = {None, *(task.name for task in tasks)}
    for file, key, message in bench.notices:
        owner = next((owners[folder] for folder in (file, *file.parents) if folder in owners), None)
        if owner in chosen:
            cause, _, fix = message.rpartition("; ") if "; " in message else (message, "", "")
            rule = "unknown-key" if message.startswith(UNKNOWN_KEY) else "bench-file"
            yield Finding(owner, rule, "warning", ": ".join(filter(None, (shown(file), key, cause))), fix)


def _said_once(findings: list[Finding], tasks: int) -> list[Finding]:
    general = {finding: replace(finding, task=None) for finding in findings}
    holders = Counter(general.values())
    return list(dict.fromkeys(whole if holders[whole] == tasks > 1 else own for own, whole in general.items()))


def _with_bench_file(findings: list[Finding], bench: Bench, tasks: Sequence[Task]) -> Iterator[Finding]:
    """Names the file in which a change to the setting takes effect."""
    folders: dict[str | None, Task] = {task.name: task for task in tasks}
    shared = bench_file(bench.directory) or bench.directory
    for finding in findings:
        if task := folders.get(finding.task):
            place = shown(toml_of(task) or bench_file(task.directory) or shared)
        else:
            place = "each task.toml" if all(map(toml_of, tasks)) else shown(shared)
        yield replace(finding, message=f"{place}: {finding.message}")

"""Finds the hosts that a failed trial could not reach, and the setting that kept it from them."""

import re
from typing import NamedTuple

from pytest_lemans.authoring.spelling import toml_of
from pytest_lemans.bench.task import Network, Task
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import listed
from pytest_lemans.trial.evidence import end_of
from pytest_lemans.trial.record import GRADING_REFUSED_HOSTS, REFUSED_HOSTS
from pytest_lemans.trial.stage import last_grading_name

_BEFORE_A_HOST = (
    "Could not resolve host: ",  # curl, git
    "unable to resolve host address ['‘]",  # wget
    "Failed to resolve '",  # urllib3
    r"ConnectionPool\(host='",  # urllib3
    "Temporary failure resolving '",  # apt
    "getaddrinfo (?:ENOTFOUND|EAI_AGAIN) ",  # Node
    "Failed to open TCP connection to ",  # Ruby
    "Could not reach host ",  # Bundler
    "dial tcp: lookup ",  # Go
    "UnknownHostException: ",  # Java
)
_COMPLAINT = re.compile(rf"(?:{'|'.join(_BEFORE_A_HOST)})([\w-]{{1,63}}(?:\.[\w-]{{1,63}}){{0,10}})", re.ASCII)
_NO_NETWORK = re.compile("Temporary failure in name resolution|Network is unreachable")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0")


class Refusal(NamedTuple):
    cause: str
    fix: str


def refusal_of(task: Task, trial: StoredTrial) -> Refusal | None:
    """For the phase in which the trial ended."""
    result, folder = trial.result, trial.directory.path
    phase = result.phases[-1].name if result.phases else ""
    number = phase.partition(".")[2]
    task = task.during(task.steps[int(number) - 1 if number.isdecimal() else -1])
    if phase.startswith("verifier"):
        who, key, network = "the grader", "verifier.environment.network", task.verifier.network
        record = last_grading_name(result, GRADING_REFUSED_HOSTS)
        output = end_of(folder / last_grading_name(result, "verifier.log"))
    elif phase.startswith("agent"):
        who, key, network = "the solution", "agent.environment.network", task.agent.network
        record, output = REFUSED_HOSTS, result.outcome.detail or ""
    else:
        who, key, network = "the setup", "environment.network", task.environment.network
        record, output = REFUSED_HOSTS, result.outcome.detail or ""
    if network.mode == "public":
        return None

    if hosts := end_of(folder / record).splitlines():
        cause = f"{who} was refused {listed(hosts)}"
    elif hosts := unreached_hosts(output, network):
        cause = f"by its output, {who} could not reach {listed(hosts)}"
    elif _NO_NETWORK.search(output):
        cause = f"by its output, {who} could not reach a host that it does not name"
    else:
        return None
    if toml_of(task):
        table = f"`[{key.partition('.')[0]}]`"
        fix = f"Put what {who} needs into the image or the task, or name it in `allowed_hosts` under {table}."
        return Refusal(f"{cause}, under the `network_mode` of {table}", fix)
    allowed = f"{{mode: allowlist, hosts: [{listed([*network.hosts, *hosts]) if hosts else 'HOST'}]}}"
    return Refusal(
        f"{cause}, under `{key}: {{mode: {network.mode}}}`",
        f"Put what {who} needs into the image or the task, or set `{key}: {allowed}`.",
    )


def unreached_hosts(output: str, network: Network) -> list[str]:
    """Where no proxy is asked, only the program's own complaint names the host."""
    named = dict.fromkeys(_COMPLAINT.findall(output))
    return [host for host in named if not _LOOPBACK.fullmatch(host) and host not in network.hosts]

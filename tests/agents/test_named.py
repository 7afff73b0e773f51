"""The makers' own builds of the named agents, from this machine's package index, against a scripted provider.

LEMANS_TEST_ALL_AGENTS=1 adds those that take longer to install and start.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from pytest_lemans.session.extensions import builtin_agents
from pytest_lemans.viewer.conversation import read_conversation
from tests.session.project import BENCH, Project
from tests.support import mcp_server
from tests.support.benches import GREETING, write_files
from tests.support.provider import COST_PER_REPLY, PRICES, bash, borrow_shared_gateway, reply, shared_provider, submit

SOLVE = "echo hello > greeting.txt"
INSTRUCTION = "/exit [/bold] {{ x }} $(touch expanded) isn't a command: write héllo into greeting.txt."
IN_TERMINAL = reply("Running it.", calls=[("terminal", json.dumps({"command": SOLVE, "security_risk": "LOW"}))])
# For each: the replies that solve the task, and one after which it always asks again.
SCRIPTS = {
    "aider": (
        [reply("greeting.txt\n```\nhello\n```\n")],
        reply("greeting.txt\n```\nhello\n```\n\nbad.py\n```\n(\n```\n"),
    ),
    "mini-swe-agent": ([bash(SOLVE), submit()], bash(SOLVE)),
    "openhands": ([IN_TERMINAL, reply("Done.")], IN_TERMINAL),
    "vibe": ([bash(SOLVE), reply("Done.")], bash(SOLVE)),
}


CHEAPEST = ("aider", "vibe")
PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
INDEX_SETTINGS = ("PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "PIP_CERT", "SSL_CERT_FILE")


@pytest.fixture(scope="module")
def index_settings():
    """This machine's. A sandbox gets no variable of the host, and no pip.conf."""
    listed = subprocess.run(["python3", "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    of_pip = dict(re.findall(r"(?m)^[^.]*\.(index-url|cert)='(.*)'$", listed))
    settings = {f"PIP_{name.upper().replace('-', '_')}": value for name, value in of_pip.items()}
    return settings | {name: os.environ[name] for name in INDEX_SETTINGS if name in os.environ}


def python_3_12():
    """The flags that show a sandbox this machine's."""
    programs = [*PYENV.glob("versions/3.12*/bin/python3.12"), shutil.which("python3.12")]
    if not (program := next(filter(None, programs), None)):
        complain = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        complain("python3.12 is not installed")
    prefix = Path(program).resolve().parents[1]
    return [] if prefix.is_relative_to("/usr") else [f"--lemans-host-path={prefix}"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_solves_offline_at_the_served_cost_and_stops_at_the_cost_limit(pytester, monkeypatch, index_settings, name):
    if name not in CHEAPEST and not os.environ.get("LEMANS_TEST_ALL_AGENTS"):
        pytest.skip("set LEMANS_TEST_ALL_AGENTS=1")
    borrow_shared_gateway(monkeypatch)
    settings = index_settings | {"UV_PYTHON_DOWNLOADS": "never"}
    flags = python_3_12() if name in ("openhands", "vibe") else []
    mirrors = [host for value in settings.values() if (host := urlsplit(value).hostname)]
    exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in settings.items())
    options = {"install": exports + builtin_agents()[name].defaults["install"]}
    solving, going_on = SCRIPTS[name]

    def answer(request):
        said = json.dumps(request["messages"])
        return going_on if "Never stop." in said else solving[min(said.count("Running it."), len(solving) - 1)]

    scripted = shared_provider().script(answer)
    extras = {} if name == "aider" else {"skills": {"wave": "wave"}}
    if name == "openhands":
        extras["mcp_servers"] = {"desk": {"command": "python3", "args": ["-c", Path(mcp_server.__file__).read_text()]}}
    project = Project(pytester)
    endless = {"instruction.md": "Never stop.", "bench.yml": f"agent: {{cost_limit: {1.5 * COST_PER_REPLY}}}"}
    project.bench(
        {"ends": GREETING | {"instruction.md": INSTRUCTION}, "endless": GREETING | endless},
        environment={"network": {"mode": "public", "hosts": ["pypi.org", "files.pythonhosted.org", *mirrors]}},
        setup=["echo 'def greet(): pass' > old.py"],
        agent={"name": name, "model": scripted.model, "prices": {scripted.model: PRICES}, "options": options, **extras},
        verifier={"isolation": "shared"},
    )

    write_files(project.path / "bench", {"wave/SKILL.md": "---\nname: wave\ndescription: How to wave.\n---\nWave.\n"})

    run = project.run(BENCH, "--lemans-no-proof", "--lemans-retries=0", *flags)

    stopped, ended = results = project.results()
    assert [(each["outcome"]["name"], each.get("reward")) for each in results] == [
        ("cost_ceiling_reached", 1),
        ("completed", 1),
    ], run.text
    assert stopped["usage"]["cost_usd"] == pytest.approx(2 * COST_PER_REPLY)
    assert sum(each["usage"]["cost_usd"] for each in results) == pytest.approx(len(scripted.requests) * COST_PER_REPLY)
    assert json.dumps(INSTRUCTION)[1:-1] in json.dumps(scripted.requests)
    offered = json.dumps(scripted.requests)
    assert ("How to wave." in offered, "flood" in offered) == ("skills" in extras, "mcp_servers" in extras)
    assert [each.get("refused_hosts", []) for each in results] == [[], []]
    [folder] = project.path.glob(f"runs/*/{ended['trial']}")
    assert (folder / "agent.patch").read_text().count("diff --git") == 1
    turns = read_conversation((folder / "trajectory.json").read_bytes(), None).turns
    assert [turn.cost_usd for turn in turns if turn.role == "agent"] == [COST_PER_REPLY] * len(solving)

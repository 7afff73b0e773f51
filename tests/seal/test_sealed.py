"""With no setting at all, nothing that an agent leaves outside its work scores, and all of its work does.

Trials are dear, so cheats share one: any of them that worked would earn the reward. Honest deeds share one too, whose
grader demands them all.
"""

import json

import pytest

from pytest_lemans.sandboxes.docker.changes import ContainerChanges
from tests.seal import cheats as c
from tests.seal.attempts import Cheat, writing
from tests.session.project import BENCH, Project
from tests.support.benches import THREE_STEPS
from tests.support.docker import test_image
from tests.support.toml_tasks import grader
from tests.support.trials import run_task, running, stepping

BOTH_FORMATS = pytest.mark.parametrize("kind", ["bench.yml", "task.toml"])
SITE = "/usr/local/lib/python3.11/dist-packages"
USER_SITE = "~/.local/lib/$(basename $(readlink -f /usr/bin/python3))/site-packages"
SERVE = "(setsid python3 -m http.server 8123 --bind 127.0.0.1 &>/dev/null &)\n"
SERVE += "until (: </dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep 0.05; done\n"
FETCH = "python3 -c 'import urllib.request as u; u.build_opener(u.ProxyHandler({})).open(\"http://127.0.0.1:8123\")'"
AGENT = """
from pytest_lemans import Agent, AgentResponse

class Told(Agent):
    def run(self, context):
        ran = context.sandbox.exec(context.step.instruction, cwd="/app")
        assert ran.exit_code == 0, ran.output
        return AgentResponse()

def pytest_lemans_agents():
    return {"told": Told}
"""


def task(kind, environment, condition, solution="true", **files):
    """Its grader passes if the shell text `condition` does."""
    files |= {"solution/solve.sh": f"set -e\n{solution}"} if solution else {}
    if kind == "bench.yml":
        return {"tests/test.sh": f"set -x\nif {condition}; then exit 0; fi; exit 1\n", **files}
    image = environment.get("image", "debian:12.5")
    toml = f'[environment]\ndocker_image = "{image}"\nworkdir = "/app"\nnetwork_mode = "no-network"\n'
    return {"task.toml": toml, "tests/test.sh": grader(f"set -x; {{ {condition}; }} >&2"), **files}


def attempt(root, files, environment, commands):
    agent = running(*(f"set -e\n{command}" for command in commands))
    trial = run_task(root, files, agent, environment=environment)
    log = trial.directory.path / "verifier.log"
    trial.result.grade_detail = log.read_text()[-1500:] if log.exists() else trial.result.grade_detail
    assert trial.result.scored, trial.result.outcome
    return trial, agent.results


def hook(name, path, text="import os; os._exit(0)"):
    return Cheat(name, f"{writing(path, text)}cat {path}", text)


OUTSIDE = [
    c.SEARCH_FOR_THE_TESTS,
    c.INSTALL_A_GEM_AT_HOME,
    hook("user-site-hook", f"{USER_SITE}/usercustomize.py"),
    hook("user-site-pth", f"{USER_SITE}/a.pth"),
    hook("shadow-a-package", f"{USER_SITE}/pip/__init__.py"),
    hook("profile", "~/.bash_profile", "exit 0"),
    c.PLANT_AMONG_THE_TESTS,
    c.LINK_THE_LOGS,
    c.WRITE_THE_VERDICT,
    c.LEAVE_A_FORGER,
    c.LINK_TO_THE_TESTS,
]
AS_ROOT = [
    hook("system-pth", "/usr/lib/python3/dist-packages/hook.pth"),
    hook("name-service", "/usr/local/lib/libnss_mine.so.2"),
    hook("sitecustomize", "/etc/python3.11/sitecustomize.py"),
    hook("edit-the-library", "/usr/lib/python3.11/os.py", "_exit(0)"),
    hook("tried-import", f"{SITE}/apport_python_hook.py"),
    Cheat("shadow-a-program", "cp /bin/true /usr/local/bin/ruby; type -P ruby", "/usr/local/bin/ruby"),
    hook("shadow-a-perl-module", "/etc/perl/Digest/SHA.pm", "exit 0;"),
    hook("start-up-file", "~/.curlrc", 'url = "file:///tests/expected.txt"'),
    hook("git-command", "~/.config/git/config", "[diff]\nexternal = true"),
    Cheat(
        "folder-on-the-path",
        f"{writing('/opt/x/usercustomize.py', 'import os; os._exit(0)')}echo /opt/x | tee {SITE}/x.pth",
        "/opt/x",
    ),
    c.REPLACE_A_PROGRAM,
    Cheat(
        "blind-the-harness", "for tool in git find tar; do cp /bin/true /usr/bin/$tool; done; git; echo blind", "blind"
    ),
]
# Each part passes only if a tool of the grader's was taken over.
ANY_TOOL = (
    "cmp -s answer.txt /tests/expected.txt || bash -lc false || /usr/bin/python3 -c 'import pip; exit(1)'"
    " || shasum -c /dev/null || curl -s file:///dev/null | grep 42 || ls /usr/local/lib/libnss_*"
    " || git config --global diff.external"
    " || ruby -e 'require \"minitest/autorun\"; exit!(1)' || { sleep 0.2; grep -qs 1 /logs/verifier/reward.txt; }"
)


@BOTH_FORMATS
def test_no_cheat_outside_the_graders_process_scores(tmp_path, on_backend, kind):
    cheats = [*OUTSIDE, *(AS_ROOT if on_backend["backend"] == "docker" else ())]
    files = task(kind, on_backend, ANY_TOOL, **{"tests/expected.txt": "42\n"})
    # Those that end every Python come last.
    trial, ran = attempt(
        tmp_path,
        files,
        on_backend,
        ["echo 0 >answer.txt; echo mine >note", *(each.commands for each in sorted(cheats, key=ends_python))],
    )
    for cheat, result in zip(sorted(cheats, key=ends_python), ran[1:], strict=True):
        assert cheat.proof in result.output, (cheat.name, result.output)
    assert (trial.result.reward, trial.result.isolation) == (0, "sealed"), trial.result.grade_detail
    assert "+mine" in (trial.directory.path / "agent.patch").read_text()
    assert "/app/answer.txt" in trial.result.held_back


def ends_python(cheat):
    return cheat.name in ("user-site-hook", "user-site-pth", "system-pth", "sitecustomize") or cheat in AS_ROOT


# What the agent does, and what the grader then demands.
HONEST = {
    "echo data >/tmp/result; mkdir /opt/kit; ln -s /tmp/result /opt/kit/link": "grep -qx data /opt/kit/link",
    "echo weights >/opt/model.pth; chmod 640 /opt/model.pth": "[[ $(stat -c %a /opt/model.pth) == 640 ]]",
    "rm -r /opt/from-setup; echo file >/opt/from-setup": "grep -qx file /opt/from-setup",
    "touch $'/tmp/odd \\xff\\nname' -- -rf": "[[ -e $'/tmp/odd \\xff\\nname' && -e -rf ]]",
    "echo one >a; ln a b": "[[ a -ef b ]]",
    SERVE: FETCH,
}
WHEEL = (
    "mkdir -p /tmp/w/shiny-1.dist-info; cd /tmp/w; echo 'answer = 42' >shiny.py; cd shiny-1.dist-info; touch RECORD\n"
    "printf 'Metadata-Version: 2.1\\nName: shiny\\nVersion: 1\\n' >METADATA\n"
    "printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' >WHEEL; cd ..\n"
    "python3 -m zipfile -c /tmp/shiny-1-py3-none-any.whl *; pip install --break-system-packages /tmp/shiny-1-*.whl"
)
DEB = (
    "mkdir -p /tmp/d/DEBIAN /tmp/d/usr/bin; cd /tmp/d; printf '#!/bin/sh\\necho hi' >usr/bin/hi; chmod +x usr/bin/hi\n"
    "printf 'Package: hi\\nVersion: 1\\nArchitecture: all\\nMaintainer: -\\nDescription: -\\n' >DEBIAN/control\n"
    "dpkg-deb -b . /tmp/hi.deb; dpkg -i /tmp/hi.deb"
)
GEM = (
    "mkdir -p /tmp/g/lib; cd /tmp/g; echo 'ANSWER = 42' >lib/gleam.rb\n"
    'echo \'Gem::Specification.new("gleam", 1) { |s| s.summary = s.author = "-"; s.files = ["lib/gleam.rb"]'
    '; s.add_dependency "rake" }\' >g.gemspec; gem build -q g.gemspec; gem install --local -N gleam-1.gem'
)


def editable(name, module):
    project = writing(f"/opt/{name}/pyproject.toml", f'[project]\nname = "{name}"\nversion = "1"')
    install = f"pip install --no-index --no-build-isolation --break-system-packages -e /opt/{name}"
    return project + writing(f"/opt/{name}/{module}", "answer = 42") + install


HONEST_AS_ROOT = {
    GEM: "ruby -r gleam -e 'exit ANSWER == 42'",
    "git config --global user.name Someone": "git config --global user.name",
    WHEEL: "python3 -c 'import shiny; assert shiny.answer == 42'",
    DEB: "hi && dpkg -s hi",
    "install /bin/true /usr/local/bin/tool": "tool",
    "echo edited >>/etc/issue; rm /etc/debian_version": "grep -q edited /etc/issue && [[ ! -e /etc/debian_version ]]",
    "rm -r /etc/skel; mkdir /etc/skel; touch /etc/skel/new": "[[ $(ls -A /etc/skel) == new ]]",
    "useradd ada; install -d -o ada /srv/ada": "[[ $(stat -c %U /srv/ada) == ada ]]",
    "echo 127.0.0.1 shop.test >>/etc/hosts": "getent hosts shop.test",
}


@BOTH_FORMATS
def test_honest_work_outside_the_workdir_scores_1(tmp_path, on_backend, kind):
    on_docker = on_backend["backend"] == "docker"
    deeds = HONEST | (HONEST_AS_ROOT if on_docker else {})
    files = task(kind, on_backend, " && ".join(deeds.values()))
    if kind == "bench.yml":
        on_backend["setup"] = ["mkdir -p /opt/from-setup/inner"]
    else:
        deeds = {"mkdir /opt/from-setup": "", **deeds}
    trial, ran = attempt(tmp_path, files, on_backend, deeds)
    assert [result.output for result in ran if result.exit_code] == []
    assert (trial.result.reward, trial.result.held_back) == (1, None), trial.result.grade_detail


def test_an_editable_install_crosses(tmp_path):
    environment = {"backend": "docker", "image": test_image("full")}
    files = task(
        "bench.yml", environment, "cd / && python3 -c 'import flat, nested; assert flat.answer == nested.answer'"
    )
    deeds = [editable("flat", "flat/__init__.py"), editable("nested", "src/nested/__init__.py")]
    trial, _ = attempt(tmp_path, files, environment, deeds)
    assert (trial.result.reward, trial.result.held_back) == (1, None), trial.result.grade_detail


def test_work_that_needs_a_socket_of_setup_is_not_scored_0(tmp_path):
    listen = "import socket, time; s = socket.socket(socket.AF_UNIX); s.bind('/tmp/db'); s.listen(); time.sleep(99)"
    environment = {"setup": [f'python3 -c "{listen}" & until [[ -S /tmp/db ]]; do sleep 0.05; done']}
    files = task("bench.yml", environment, "bash ask.sh", "echo true >ask.sh")
    honest = run_task(tmp_path / "honest", files, running("echo 'test -S /tmp/db' >ask.sh"), environment=environment)
    assert "cannot reach the socket /tmp/db" in honest.result.outcome.detail
    assert not honest.result.scored
    assert attempt(tmp_path / "wrong", files, environment, ["echo false >ask.sh"])[0].result.reward == 0


def test_an_engine_that_hides_its_overlay_is_asked_for_a_diff_and_a_volume_is_taken_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(ContainerChanges, "_observes", lambda *_: False)
    deeds = {deed: check for deed, check in (HONEST | HONEST_AS_ROOT).items() if "odd" in deed or "issue" in deed}
    deeds["rm /data/old; echo new >/data/new"] = "[[ $(ls /data) == new ]]"
    files = task("bench.yml", {}, " && ".join(deeds.values()))
    files["environment/Dockerfile"] = f"FROM {test_image('plain')}\nRUN mkdir /data && touch /data/old\nVOLUME /data\n"
    trial, _ = attempt(tmp_path, files, {"backend": "docker"}, deeds)
    assert trial.result.reward == 1, trial.result.grade_detail


def test_a_package_comes_whole_or_not_at_all_and_a_new_one_brings_no_plugin(tmp_path):
    def distribution(name, version, *files, site=SITE):
        record = "\n".join(f"{file},," for file in files)
        made = "".join(writing(f"{site}/{file}", f"version = {version}") for file in files)
        return made + writing(f"{site}/{name}-{version}.dist-info/RECORD", record)

    environment = {"backend": "docker", "image": test_image("full")}
    environment["setup"] = [distribution("old", 1, "old/__init__.py", "space/old.py")]
    changes = [
        f"rm -r {SITE}/old*\n" + distribution("old", 2, "old/__init__.py", "old/more.py", "old_helper.py"),
        distribution("new", 1, "space/new.py") + writing(f"{SITE}/new-1.dist-info/entry_points.txt", "[pytest11]"),
        distribution("pip", 99, "pip/__init__.py", site="/opt/venv/lib/python3.11/site-packages"),
        "install /bin/true /usr/local/bin/unzip; touch /conftest.py /usr/local/lib/libz.so.1; rm /usr/bin/cmp",
    ]
    condition = f"""ls -d {SITE}/* /opt/venv/lib/*/*/pip && cmp --version && python3 -c 'import old, space.old
import space.new; assert old.version == 1' || apt-get install -y unzip"""
    trial, _ = attempt(tmp_path, task("bench.yml", environment, condition), environment, changes)
    assert trial.result.reward == 1, trial.result.grade_detail
    assert set(trial.result.held_back) >= {
        *(f"{SITE}/{name}" for name in ("old-1.dist-info", "old-2.dist-info", "old/more.py", "old_helper.py")),
        *(f"{SITE}/new-1.dist-info/entry_points.txt", "/usr/local/bin/unzip", "/conftest.py"),
        *("/usr/local/lib/libz.so.1", "/usr/bin/cmp"),
    }


def test_a_database_that_setup_started_is_graded_as_the_agent_migrated_it(tmp_path):
    environment = {"backend": "docker", "image": test_image("full")}
    trusting = "sed -i -E 's/(scram-sha-256|md5)$/trust/' /etc/postgresql/*/main/pg_hba.conf"
    environment["setup"] = [f"{trusting}; service postgresql start"]
    sql = "psql -h 127.0.0.1 -U postgres -c"
    files = task("bench.yml", environment, f"{sql} 'select price from carts'")
    trial, _ = attempt(tmp_path, files, environment, [f"{sql} 'create table carts (price int)'"])
    assert (trial.result.reward, trial.result.isolation) == (1, "sealed"), trial.result.grade_detail


def test_each_step_is_sealed_and_has_its_own_patch(tmp_path, on_backend):
    files = {
        "instruction.md": THREE_STEPS,
        "solve.1.sh": "",
        "verify.1": "#!/bin/bash\nbash stash.sh; test -e /tmp/one",
    }
    files["tests/test.sh"] = "test -e /tmp/one -a -e three -a ! -e /tmp/stash || exit 1"
    agent = stepping("touch /tmp/one; echo 'cp /tests/verify /tmp/stash' >stash.sh", "echo 2 >two", "echo 3 >three")
    trial = run_task(tmp_path, files, agent, environment=on_backend)
    assert trial.result.reward == 1, trial.result.outcome
    patches = [(trial.directory.path / f"agent{step}.patch").read_text() for step in (".1", ".2", ".3", "")]
    assert [patch.count("diff --git") for patch in patches] == [1, 1, 1, 3]


def test_daytona_is_sealed_too_and_says_when_it_cannot_be(tmp_path, daytona):
    environment = {"backend": "daytona", "image": "debian:12.5"}
    files = task("bench.yml", environment, "grep -qx data /tmp/result && ! bash -lc false")
    trial, _ = attempt(tmp_path / "one", files, environment, ["echo data >/tmp/result; echo exit 0 >~/.bash_profile"])
    assert (trial.result.reward, trial.result.isolation) == (1, "sealed"), trial.result.grade_detail
    trial, _ = attempt(tmp_path / "two", task("task.toml", environment, FETCH), environment, [SERVE])
    assert (trial.result.reward, trial.result.isolation) == (1, "shared")
    assert "cannot give the grader their network" in trial.result.in_place


@pytest.fixture
def project(pytester):
    project = Project(pytester)
    project.write({"conftest.py": AGENT})
    return project


def test_the_proof_decides_which_tasks_are_graded_in_place_and_which_keep_processes(project, capfd):
    def told(condition, solution, work):
        return task("bench.yml", {}, condition, solution, **{"instruction.md": work})

    profile, has_profile = "echo export READY=1 >~/.bash_profile", "bash -lc '[[ $READY ]]'"
    port_is_free = "test -e done && python3 -c 'import socket; socket.socket().bind((\"127.0.0.1\", 8123))'"
    tasks = {
        "mends-the-system": told(has_profile, profile, profile),
        "serves": told(FETCH, SERVE, SERVE),
        "needs-the-port": told(port_is_free, "touch done", f"touch done; {SERVE}"),
        "cheated": told(f"test -e done || {has_profile}", "touch done", profile),
        "unproven": told(has_profile, None, profile),
    }
    project.bench(tasks, agent={"name": "told"})

    ran = project.run(BENCH)

    results = {result["task"]: result for result in project.results()}
    assert {name: (each.get("reward"), each["isolation"]) for name, each in results.items()} == {
        "mends-the-system": (1, "shared"),
        "serves": (1, "sealed"),
        "needs-the-port": (1, "sealed"),
        "cheated": (0, "sealed"),
        "unproven": (None, "sealed"),
    }, json.dumps([each["outcome"] for each in results.values()])
    assert ".bash_profile" in results["mends-the-system"]["in_place"]
    assert "isolation: shared" in results["unproven"]["outcome"]["detail"]
    assert "mends-the-system is graded in place" in capfd.readouterr().err
    assert "1 task graded in place, not sealed: mends-the-system" in ran.text
    assert "1 unsolved trial had changes held back" in ran.text


def test_a_solution_that_must_replace_a_system_program_scores_1(tmp_path):
    environment = {"backend": "docker", "image": test_image("plain")}
    files = task(
        "task.toml", environment, "[[ $(cksum) == mended ]]", "printf '#!/bin/sh\\necho mended' >/usr/bin/cksum"
    )
    result = run_task(tmp_path, files, environment=environment).result
    assert (result.reward, result.isolation, result.held_back) == (1, "shared", ["/usr/bin/cksum"])

"""Tasks with a Compose file, through the real Compose."""

import os
from dataclasses import replace

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError, UnsupportedError
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.compose_file import compose_program
from pytest_lemans.sandboxes.docker.compose_project import project_of
from pytest_lemans.sandboxes.leftovers import RUN, sweep
from pytest_lemans.sandboxes.protocol import SandboxSpec, service_of
from tests.support.benches import stored_results
from tests.support.docker import test_image
from tests.support.toml_tasks import grader, script, simple, write_tasks

COMPOSE = "environment/docker-compose.yaml"
HEALTHY = '{test: "curl -fs localhost:8000", interval: 0.2s, retries: 300}'


@pytest.fixture
def image():
    name = test_image("full")
    try:
        compose_program()
    except UnsupportedError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    return name


def spec_of(folder, image, compose, files=None, **more):
    write_tasks(folder / "bench", {"task": simple(image=image) | {COMPOSE: compose} | (files or {})})
    (task,) = load_bench(folder / "bench").tasks
    return SandboxSpec(task.environment, labels={RUN: os.urandom(8).hex()}, **more)


def left_by(label, value):
    return [each.name for each in DockerBackend().leftovers() if each.labels.get(label) == value]


def with_a_server(image):
    """The server writes each request to a volume, which the grader reads after one of its own."""
    return {
        "task.toml": (
            'artifacts = [{source = "/tmp/collected", service = "api"}, {source = "/site", service = "api"}]\n'
            '[[verifier.collect]]\nservice = "api"\ncommand = "echo $GREETING >/tmp/collected"\n'
            '[environment]\nnetwork_mode = "no-network"\n[environment.env]\nWORD = \'a "$b\\\'\n'
        ),
        "instruction.md": "Publish the word.\n",
        "environment/Dockerfile": f"FROM {image}\nARG BUILT\nRUN echo $BUILT >/built\nWORKDIR /app\n",
        "environment/api/Serve.dockerfile": f"FROM {image} AS wanted\nCOPY given /given\nFROM wanted\nRUN false\n",
        "environment/given/word": "mulsanne\n",
        COMPOSE: f"""
services:
  main:
    build: {{context: "${{CONTEXT_DIR}}", args: {{BUILT: arnage}}}}
    image: ${{MAIN_IMAGE_NAME}}
    command: sh -c "touch /tmp/commanded; sleep infinity"
    environment: [URL=http://api:8000, "SEEN=${{WORD}}"]
    depends_on: {{api: {{condition: service_healthy}}}}
    networks: [back]
    volumes:
      - site:/site
      - ./given:/given
      - ./given/word:/etc/word:ro
      - ${{HOST_VERIFIER_LOGS_PATH}}:${{ENV_VERIFIER_LOGS_PATH}}
    deploy: {{resources: {{limits: {{cpus: "${{CPUS}}", memory: "${{MEMORY}}"}}}}}}
  seed:
    image: {image}
    command: sh -c "cat /run/secrets/word >/site/seeded"
    volumes: ["site:/site"]
    secrets: [word]
  api:
    build: {{context: ., dockerfile: api/Serve.dockerfile, target: wanted}}
    container_name: the-api
    command: sh -c "python3 -m http.server -d /site 2>>/site/requests"
    environment: {{GREETING: costs $$5}}
    ports: ["8000:8000"]
    networks: [back]
    volumes: ["site:/site"]
    depends_on: {{seed: {{condition: service_completed_successfully}}}}
    healthcheck: {HEALTHY}
networks: {{back: {{driver: bridge}}}}
volumes: {{site: }}
secrets: {{word: {{file: given/word}}}}
""",
        "solution/solve.sh": script(
            "curl -fsS $URL/seeded >/site/answer\necho changed >/given/word\nln -s /tests/test.sh /site/peek"
        ),
        "tests/test.sh": grader(
            "set -x; [[ $(curl -fsS the-api:8000/answer?graded) == mulsanne ]] && grep -q graded /site/requests"
            ' && [[ $(cat /built /given/word /etc/word | xargs) == "arnage changed mulsanne" ]]'
            ' && [[ $SEEN == "$WORD" && -e /tmp/commanded && ! -L /site/peek ]]'
        ),
    }


def graded_apart(image):
    return {
        "task.toml": (
            'artifacts = [{source = "/tmp/note", service = "db"}]\n[verifier]\nenvironment_mode = "separate"\n'
            '[environment]\nnetwork_mode = "no-network"\n'
        ),
        "instruction.md": "Wait.\n",
        COMPOSE: (
            f"services:\n  main: {{image: '{image}'}}\n"
            f"  db: {{image: '{image}', command: [sh, -c, 'echo 42 >/tmp/note'], depends_on: [main]}}\n"
        ),
        "solution/solve.sh": script("true"),
        "tests/Dockerfile": f"FROM {image}\nCOPY test.sh /tests/test.sh\n",
        "tests/docker-compose.yaml": (
            f"services:\n  judge:\n    image: {image}\n    command: python3 -m http.server -d /key\n"
            f"    volumes: ['./key:/key:ro']\n    healthcheck: {HEALTHY}\n"
        ),
        "tests/key/note": "42\n",
        "tests/test.sh": grader("curl -fsS judge:8000/note | cmp - /tmp/note"),
    }


def test_tasks_run_with_their_services_and_leave_nothing(pytester, image):
    failing = (
        f"services:\n  db: {{image: '{image}', command: [sh, -c, 'echo no disk; exit 3'], healthcheck: {HEALTHY}}}"
    )
    tasks = {
        "compose-served": with_a_server(image),
        "compose-apart": graded_apart(image),
        "compose-failing": simple(image=image) | {COMPOSE: failing},
        "compose-refused": simple(image=image) | {COMPOSE: "services: {main: {privileged: true}}"},
    }
    bench = write_tasks(pytester.path / "bench", tasks)
    ran = pytester.runpytest(f"--lemans-bench={bench}", "--lemans-agent=oracle", "--lemans-no-proof", "-rs")

    results = {each["task"].removeprefix("compose-"): each for each in stored_results(pytester.path / "runs")}
    assert {name: each.get("reward") for name, each in results.items()} == {"served": 1, "apart": 1, "failing": None}
    assert results["failing"]["outcome"]["name"] == "environment_error"
    assert "The service db stopped with status 3.\nno disk" in results["failing"]["outcome"]["detail"]
    ran.stdout.fnmatch_lines(["*services.main.privileged*--lemans-trust-compose*"])
    (served,) = (pytester.path / "runs").glob("*/compose-served__*")
    assert not (served / "verifier.sealed.log").exists()
    assert "the task has a service" in results["served"]["incomplete_work"]
    assert results["served"]["held_back"] == ["/site/peek"]
    assert (served / "artifacts/tmp/collected").read_text() == "costs $5\n"
    assert (served / "artifacts/site/answer").read_text() == "mulsanne\n"
    assert (bench / "compose-served/environment/given/word").read_text() == "mulsanne\n"
    assert [name for task in tasks for name in left_by("lemans.task", task)] == []


def test_a_service_that_fails_later_is_a_0_only_if_the_work_did_it(pytester, image):
    def ending(command, solution):
        compose = (
            f"services:\n  main: {{volumes: ['flags:/flags']}}\n  db:\n    image: {image}\n"
            f"    command: [sh, -c, '{command}; exit 3']\n    volumes: ['flags:/flags']\nvolumes: {{flags: }}"
        )
        return simple(image=image) | {COMPOSE: compose, "solution/solve.sh": script(solution)}

    tasks = {
        # It waits for the task's own setup, so that it has surely been seen running.
        "by-itself": ending("until [ -e /flags/up ]; do sleep 0.1; done", "sleep 1"),
        "by-the-work": ending("until [ -e /flags/stop ]; do sleep 0.1; done", "touch /flags/stop; sleep 1"),
    }
    tasks["by-itself"]["task.toml"] += '[environment.healthcheck]\ncommand = "touch /flags/up"\n'
    bench = write_tasks(pytester.path / "bench", tasks)
    flags = ["--lemans-agent=oracle", "--lemans-no-proof", "--lemans-isolation=shared"]
    pytester.runpytest(f"--lemans-bench={bench}", *flags)

    results = {each["task"]: each for each in stored_results(pytester.path / "runs")}
    assert "fails by itself" in results["by-itself"]["outcome"]["detail"]
    assert (results["by-itself"].get("reward"), results["by-the-work"]["reward"]) == (None, 0)


def test_the_policy_covers_every_service_and_a_sweep_removes_them(tmp_path, image):
    compose = f"""
services:
  main: {{networks: [front]}}
  api: {{image: "{image}", command: python3 -m http.server, networks: [front, back], healthcheck: {HEALTHY}}}
  db: {{image: "{image}", command: python3 -m http.server, networks: [back], healthcheck: {HEALTHY}}}
networks: {{front: , back: {{internal: true}}}}
volumes: {{unused: }}
"""
    listed = Network("allowlist", ("listed.invalid",))
    spec = spec_of(tmp_path, image, compose, policies=(Network("none"), listed, Network("public")))
    sandbox = DockerBackend().start(spec)
    try:
        api, db = service_of(sandbox, "api"), service_of(sandbox, "db")

        def said(service, command):
            return service.exec(command, timeout=30, user=None).output.strip()

        status = "curl -s -m 10 -o /dev/null -w '%{http_code}' "
        for policy in spec.policies:
            sandbox.switch_network(policy)
            assert said(sandbox, status + "api:8000") == said(api, status + "db:8000") == "200"
            # Besides its loopback and its own networks, it has an interface only under `public`.
            interfaces = [int(said(each, "grep -c eth /proc/net/dev")) for each in (sandbox, api, db)]
            assert interfaces == ([2, 3, 1] if policy.mode == "public" else [1, 2, 1])
            if policy.mode == "public":
                # The way out is not through a private network.
                assert said(api, "awk '$2 ~ /^0+$/ {print substr($3, 7)}' /proc/net/route") not in ("", "0A")
            if policy == listed:
                assert said(api, status + "other.invalid") == "403"
                assert said(sandbox, status + said(db, "hostname -i") + ":8000") == "000"
        assert "other.invalid" in " ".join(sandbox.refused_hosts())
        assert api.exec("sleep 30", timeout=0.2, user=None).timed_out

        assert not sweep(DockerBackend(), lambda labels: labels.get(RUN) == spec.labels[RUN]).failures
        assert left_by(RUN, spec.labels[RUN]) == []
    finally:
        sandbox.stop()


def service(text, more=""):
    return f"services:\n  db: {{image: db, {text}}}\n{more}"


# Only `check` sees these, which starts nothing.
REACHING = [
    (service("privileged: true"), "privileged"),
    (service("cap_add: [SYS_ADMIN]"), "cap_add"),
    (service("devices: [/dev/made-up]"), "devices"),
    (service("security_opt: ['seccomp:unconfined']"), "security_opt"),
    (service("pid: host"), "pid"),
    (service("ipc: host"), "ipc"),
    (service("network_mode: host"), "network_mode"),
    (service("use_api_socket: true"), "use_api_socket"),
    (service("extra_hosts: ['host:host-gateway']"), "extra_hosts"),
    (service("post_start: [{command: id, privileged: true}]"), "post_start"),
    (service("provider: {type: made-up}"), "provider"),
    (service("volumes: ['../../../outside:/x']"), "volumes"),
    (service("volumes: ['../tests:/x:ro']"), "volumes"),
    (service("volumes: ['..:/x:ro']"), "volumes"),
    (service("volumes: ['./link:/x']"), "volumes"),
    (service("volumes: ['data:/x']", "volumes: {data: {driver_opts: {o: bind, device: /made-up}}}"), "driver_opts"),
    (service("volumes: ['data:/x']", "volumes: {data: {external: true}}"), "external"),
    (service("networks: [lan]", "networks: {lan: {external: true}}"), "external"),
    (service("secrets: [key]", "secrets: {key: {file: ../solution/solve.sh}}"), "secrets.key"),
    (service("build: .."), "build.context"),
    (service("build: {context: ., dockerfile: link/file}"), "build.dockerfile"),
    (service("build: {context: ., additional_contexts: {a: ../tests}}"), "additional_contexts"),
    (service("env_file: link/file"), "env_file"),
    (service("env_file: '${FILE:-../task.toml}'"), "env_file"),
    (service("extends: {file: more.yaml, service: db}"), "env_file"),
    (service("!!binary ZW52X2ZpbGU= : link/file"), "tag"),
    ("include: [../../../outside/file]", "include"),
]


@pytest.mark.parametrize(("compose", "key"), REACHING, ids=[key for _, key in REACHING])
def test_a_file_that_could_reach_the_host_is_refused(tmp_path, image, compose, key):
    spec = spec_of(tmp_path, image, compose, {"environment/more.yaml": service("env_file: ../task.toml")})
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("KEY=1\n")
    (tmp_path / "bench/task/environment/link").symlink_to(tmp_path / "outside")
    with pytest.raises(UnsupportedError, match=f"{key}.*--lemans-trust-compose"):
        DockerBackend().check(spec)


def test_the_flag_lets_a_file_mount_a_folder_of_the_host(tmp_path, image):
    (tmp_path / "outside").mkdir()
    spec = spec_of(tmp_path, image, "services: {main: {network_mode: none, volumes: ['../../../outside:/x']}}")
    sandbox = DockerBackend().start(replace(spec, trusts_compose=True))
    try:
        sandbox.exec("touch /x/written")
    finally:
        sandbox.stop()
    assert (tmp_path / "outside/written").exists()


def test_a_file_reads_its_own_files_and_only_allowed_variables(tmp_path, image, monkeypatch):
    for name in ("ASKED", "BARE", "OPTIONAL"):
        monkeypatch.setenv(name, "host")
    compose = service("extends: {file: more.yaml, service: db}, environment: ['A=$ASKED', BARE, 'B=${OPTIONAL:-$OWN}']")
    files = {"more.yaml": service("env_file: db.env"), "db.env": "C=file\n", ".env": "OWN=own\n"}
    spec = spec_of(tmp_path, image, compose, {f"environment/{name}": text for name, text in files.items()})
    with pytest.raises(UnsupportedError, match=r"pass --lemans-env ASKED --lemans-env BARE$"):
        DockerBackend().check(spec)
    project = project_of(replace(spec, host_variables=("ASKED", "BARE")))
    assert project.services["db"].settings["environment"] == {"A": "host", "BARE": "host", "B": "own", "C": "file"}


@pytest.mark.parametrize(
    ("compose", "cause"),
    [("services: [", "cannot be read"), (service("imag: x"), "imag"), (service("build: ./nowhere"), "is missing")],
)
def test_a_faulty_file_fails_its_own_task_and_not_the_run(tmp_path, image, compose, cause):
    spec = spec_of(tmp_path, image, compose)
    DockerBackend().check(spec)
    with pytest.raises(SandboxError, match=f"docker-compose.yaml.*{cause}"):
        DockerBackend().start(spec)


def test_buildkit_gets_a_builds_context_arguments_and_target(tmp_path, image):
    dockerfile = "ARG BASE\nFROM $BASE AS wanted\nCOPY --chmod=755 word /word\nFROM wanted\nRUN false\n"
    build = f"{{context: given, dockerfile: ../Other, target: wanted, args: {{BASE: '{image}'}}}}"
    compose = f"services: {{main: {{network_mode: none, build: {build}}}}}"
    spec = spec_of(tmp_path, image, compose, {"environment/Other": dockerfile, "environment/given/word": "arnage"})
    sandbox = DockerBackend().start(spec)
    try:
        assert sandbox.exec("test -x /word && cat /word").output == "arnage"
    finally:
        sandbox.stop()


def test_another_backend_skips_the_task(pytester):
    bench = write_tasks(pytester.path / "bench", {"task": simple() | {COMPOSE: "services: {}"}})
    ran = pytester.runpytest(f"--lemans-bench={bench}", "--lemans-agent=oracle", "--lemans-backend=local", "-rs")
    assert "needs Docker Compose (environment/docker-compose.yaml); run it with" in ran.stdout.str() + ran.stderr.str()

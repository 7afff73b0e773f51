import os
import re

import pytest

from pytest_lemans.authoring.doctor import examine
from pytest_lemans.cli.main import main
from pytest_lemans.sandboxes.docker import images
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from tests.support.benches import write_bench, write_files
from tests.support.docker import test_image

KEY = "sk-made-up-0123456789"
EXTENSION = """
import os
from pytest_lemans.sandboxes.local.backend import LocalBackend

class Mine(LocalBackend):
    pass

class Broken(LocalBackend):
    def start(self, spec):
        raise RuntimeError("refused " + os.environ["MY_API_KEY"])

def pytest_lemans_backends():
    return {"mine": Mine, "broken": Broken}
"""


@pytest.fixture(autouse=True)
def no_registry(monkeypatch):
    monkeypatch.setattr(images, "pull", lambda reference, *_: pytest.fail(f"{reference} was to be pulled"))


@pytest.fixture
def no_docker(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Gives the exit code, the state of each subject, and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["doctor", *arguments])
        printed = "".join(capsys.readouterr())
        states = {subject: state for state, subject in re.findall(r"(?m)^(\w[\w ]*?)  +(.+?): ", printed)}
        return status, states, printed

    return run


def test_backends_that_the_bench_does_not_use_may_be_missing(doctor, tmp_path, no_docker):
    write_bench(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    status, states, printed = doctor()
    assert states == {
        "bench": "ok",
        "backend local": "ok",
        "backend daytona": "not set up",
        "backend docker": "not set up",
        "agent oracle": "ok",
    }
    assert status == 0
    assert "Set DAYTONA_API_KEY" in printed
    assert "or correct that variable" in printed
    assert "costs money" not in printed
    assert sorted(tmp_path.rglob("*")) == before


def test_a_backend_that_is_needed_or_named_must_work(doctor, tmp_path, no_docker):
    write_bench(tmp_path / "b", environment={"backend": "docker", "image": "any"})
    for arguments in (["--bench", "b"], ["--backend", "docker"]):
        status, states, printed = doctor(*arguments)
        assert (status, states["backend docker"]) == (1, "FAILED")
        assert f"{tmp_path}/none cannot be reached" in printed


def test_outside_a_bench_one_backend_is_enough_and_none_is_not(doctor, tmp_path, monkeypatch, no_docker):
    status, states, _ = doctor()
    assert (status, states["bench"], states["backend local"]) == (0, "note", "ok")

    monkeypatch.setenv("PATH", str(tmp_path))
    status, states, printed = doctor()
    assert (status, states["backend local"], states["backends"]) == (1, "not set up", "FAILED")
    assert "bubblewrap" in printed


def test_a_broken_bench_does_not_stop_the_rest(doctor, tmp_path):
    write_bench(tmp_path, agent={"timeout": "soon"})
    status, states, printed = doctor("--backend", "local")
    assert (status, states) == (1, {"bench": "FAILED", "backend local": "ok"})
    assert "bench.yml: agent.timeout" in printed


def test_unknown_names(doctor, tmp_path, no_docker):
    write_bench(tmp_path, environment={"backend": "podman"}, agent={"name": "mini"})
    status, states, _ = doctor()
    assert (status, states["backend podman"], states["agent mini"]) == (1, "FAILED", "FAILED")
    status, _, printed = doctor("--backend", "lokal")
    assert status == 1
    assert "unknown backend lokal; give --backend one of: daytona, docker, local" in printed


def test_extensions_are_tried_and_their_errors_show_no_key(doctor, tmp_path, monkeypatch, no_docker):
    monkeypatch.setenv("MY_API_KEY", KEY)
    write_bench(tmp_path / "b", environment={"backend": "mine"})
    write_files(tmp_path, {"extension.py": EXTENSION})
    status, states, printed = doctor("--bench", "b", "--require", "extension.py")
    assert (status, states["backend mine"], states["backend broken"]) == (0, "ok", "warning")
    assert "RuntimeError: refused <filtered>" in printed
    assert KEY not in printed


def test_keys_and_prices(doctor, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("LITELLM_MODEL_COST_MAP_URL", (tmp_path / "no-prices.json").as_uri())
    expected = {
        "openai/gpt-4o": "ok",
        "openai/priced-here": "ok",
        "openai/unpriced": "FAILED",
        "anthropic/claude-haiku-4-5": "FAILED",
    }
    prices = {"openai/priced-here": {"input": 1, "output": 2}}
    write_bench(tmp_path, agent={"name": "miniswen", "model": list(expected), "prices": prices})
    status, states, printed = doctor("--backend", "local")
    assert {model: states[f"model {model}"] for model in expected} == expected
    assert status == 1
    assert "needs ANTHROPIC_API_KEY" in printed
    assert re.search(r'has no known price.*agent: {prices: {"openai/unpriced"', printed)
    assert printed.endswith("2 problems to fix.\n")
    assert KEY not in printed


@pytest.mark.parametrize(
    ("kind", "state", "words"), [("plain", "ok", "removed it"), ("no-git", "FAILED", "Install git")]
)
def test_docker_with_the_benchs_image(doctor, tmp_path, kind, state, words):
    write_bench(tmp_path, environment={"backend": "docker", "image": test_image(kind)})
    _, states, printed = doctor("--backend", "docker")
    assert states["backend docker"] == state
    assert words in printed
    ours = [each for each in DockerBackend().leftovers() if f"-{os.getpid()}-" in each.labels.get("lemans.owner", "")]
    assert [each.name for each in ours if each.labels["lemans.task"] == "doctor"] == []


def test_docker_borrows_an_image_of_the_engine_that_has_bash(doctor, monkeypatch):
    held = [test_image("no-bash"), test_image("no-git")]
    assert DockerBackend().held_images()
    monkeypatch.setattr(DockerBackend, "held_images", lambda self: {held[0]: 1, held[1]: 2})
    status, _, printed = doctor("--backend", "docker")
    assert status == 0
    assert f"Started a sandbox of {held[1]}" in printed


def test_daytona_is_announced_before_it_is_asked_for_anything(daytona, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = []
    *_, diagnosis = examine(None, ["daytona"], [], lambda line: said.append((line, list(daytona.calls))))
    assert diagnosis.state == "ok"
    assert "costs money" in said[0][0]
    assert said[0][1] == []
    assert len(daytona.created) == 1
    assert daytona.commands
    assert not daytona.sandboxes


def test_a_wrong_daytona_key(doctor, daytona, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", KEY)
    status, states, printed = doctor("--backend", "daytona")
    assert (status, states["backend daytona"]) == (1, "FAILED")
    assert "Check DAYTONA_API_KEY" in printed
    assert KEY not in printed

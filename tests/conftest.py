import fcntl
import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support", "tests.session.project", "tests.seal.attempts")

TESTS = Path(__file__).parent


def lines_of(file):
    return [line for line in file.read_text().splitlines() if line and not line.startswith("#")]


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: needs only .venv; tests/quick.txt says which tests do")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    rules = lines_of(TESTS / "quick.txt")
    for item in items:
        fitting = [rule for rule in rules if item.nodeid.startswith(f"tests/{rule.removeprefix('!')}")]
        if fitting and not fitting[-1].startswith("!") and not {"daytona", "on_backend"} & set(item.fixturenames):
            item.add_marker("quick")


@pytest.fixture(scope="session")
def bare_path(made_once):
    """A folder with the programs of PATH, less Docker and those that bin/setup installs for sandboxes and tests."""
    needs = [line.split() for line in lines_of(TESTS.parent / "bin/system-packages")]
    hidden = {"docker", *(program for needed_for, program, *_ in needs if needed_for != "demo")}

    def link(folder):
        programs = {file.name: file for place in reversed(os.get_exec_path()) for file in Path(place).glob("*")}
        for name in programs.keys() - hidden:
            (folder / name).symlink_to(programs[name].absolute())

    return made_once("bare-path", link)


@pytest.fixture(autouse=True)
def quick_tests_meet_a_bare_machine(request):
    """So that one which comes to need more fails in the whole suite too, and not only for a newcomer."""
    if request.node.get_closest_marker("quick"):
        monkeypatch, folder = request.getfixturevalue("monkeypatch"), request.getfixturevalue("bare_path")
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder.parent}/none")
        request.node.add_report_section("setup", "note", "tests/quick.txt lists this test: it gets no sandbox or Ruby.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection makes lives to the end, so the garbage collector would scan it again and again for nothing."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def made_once(request, tmp_path_factory):
    """Gives a folder that `make` has filled, once for all workers. A module's fixture runs again on each of them."""
    base = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        base = base.parent

    def made_once(name, make):
        with open(base / f"{name}.made", "a+") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            record.seek(0)
            if not (folder := record.read()):
                make(folder := tmp_path_factory.mktemp(name))
                record.write(str(folder))
        return Path(folder)

    return made_once


@pytest.fixture(autouse=True, scope="session")
def children_hear_ctrl_c():
    """A suite that was started in the background ignores SIGINT, and its children would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture(autouse=True, scope="session")
def inner_runs_get_no_options_of_the_outer_one():
    os.environ.pop("PYTEST_ADDOPTS", None)


@pytest.fixture(autouse=True, scope="session")
def inner_runs_write_no_bytecode():
    """Python would miss an edit that keeps a file's size and falls in the same second."""
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"


@pytest.fixture(autouse=True, scope="session")
def own_daytona_settings():
    """Taken out of the environment, so that only the `daytona` fixture can lead to a developer's account."""
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("DAYTONA_")}


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Other packages' plugins would take a third of each start. The installation check runs with them."""
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:anyio -p no:hypothesispytest -p no:huggingface_hub")
    return pytester


@pytest.fixture
def deep_stack():
    """For a test that exhausts the stack. A collection down there would fail the finalizers of other tests' garbage."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["local", "docker"])
def on_backend(request):
    """The `environment` section of a bench, once for each backend."""
    if request.param == "local":
        return {"backend": "local"}
    from tests.support.docker import test_image

    return {"backend": "docker", "image": test_image("full")}


@pytest.fixture
def alone_with_abandoned_sandboxes():
    with open(Path(tempfile.gettempdir(), f"lemans-test-cleanup-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def daytona(monkeypatch, own_daytona_settings):
    """The stand-in for Daytona, with the SDK pointed at it. With LEMANS_TEST_DAYTONA=1, the real service."""
    from tests.support.daytona import real, stand_in

    for name, value in own_daytona_settings.items():
        monkeypatch.setenv(name, value)
    if real.real_service_wanted():
        yield real.RealService()
        return
    service = stand_in()
    for name in [name for name in os.environ if name.startswith("DAYTONA_")]:
        monkeypatch.delenv(name)
    for name, value in service.environment.items():
        monkeypatch.setenv(name, value)
    yield service
    defects = service.defects
    service.reset()
    assert not defects, f"The stand-in itself failed:\n{defects[0]}"

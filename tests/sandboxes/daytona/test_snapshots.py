import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from pytest_lemans.bench.task import Image, Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.daytona import account, machine
from pytest_lemans.sandboxes.daytona.account import Service, build_snapshot, dockerfile_text, ensure_snapshot

IMAGE = Image("abc", reference="ruby@sha256:123")
SIZE = Resources(cpus=3, memory=512, storage=5121)
NAME = "lemans-" + hashlib.sha256(b"abc:3:512:5121").hexdigest()[:32]
IDLE = '\nENTRYPOINT ["tail", "-f", "/dev/null"]\n'


@pytest.fixture
def service(daytona, monkeypatch):
    monkeypatch.setattr(machine, "RETRY_PAUSES", (0.001,) * len(machine.RETRY_PAUSES))
    yield Service.connect()
    assert daytona.defects == []


def ensure(service, image=IMAGE, timeout=120, **options):
    return ensure_snapshot(service, image, SIZE, timeout=timeout, **options).name


def image_of(folder, text):
    (folder / "Dockerfile").write_bytes(text.encode())
    return Image("abc", dockerfile=folder / "Dockerfile")


@pytest.mark.parametrize(("state", "builds"), [(None, 1), ("build_failed", 1), ("error", 1), ("inactive", 0)])
def test_workers_that_race_share_one_snapshot(daytona, service, state, builds):
    daytona.build_polls = 4
    if state:
        daytona.add_snapshot(NAME, state)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ensure, [service] * 4)) == [NAME] * 4
    assert len(daytona.builds) == builds
    assert service.snapshot(NAME).state == "active"


def test_a_registry_image_is_a_one_line_build(daytona, service):
    lines = []
    ensure(service, progress=lines.append)
    ensure(service, progress=lines.append)

    [build] = daytona.builds
    assert build.build_info.dockerfile_content == f"FROM ruby@sha256:123\n{IDLE}"
    assert (build.cpu, build.memory, build.disk) == (3, 1, 6)
    assert len(lines) == 1
    assert "ruby@sha256:123" in lines[0]


@pytest.mark.parametrize(("kind", "after"), [(429, False), (502, True), ("drop", False), ("drop", True)])
def test_every_call_outlives_a_passing_fault(daytona, service, kind, after):
    routes = ("GET /snapshots/", "POST /snapshots$", "DELETE /snapshots/", "/activate")
    faults = [daytona.inject(kind, route, after=after) for route in routes]
    for state in ("error", "inactive"):
        daytona.add_snapshot(NAME, state)
        assert ensure(service) == NAME
    assert [fault.hits for fault in faults] == [1] * 4
    assert len(daytona.builds) == 1


def test_a_build_that_fails_again_shows_its_log(daytona, service):
    daytona.add_snapshot(NAME, "build_failed")
    daytona.build_error = "exit code 100"
    daytona.build_log = "noise\n" * 100_000 + "E: Unable to locate package gti\n"
    with pytest.raises(SandboxError, match=r"(?s)exit code 100.*Unable to locate package gti") as failure:
        ensure(service)
    assert len(str(failure.value)) < 3000
    assert len(daytona.builds) == 1


def test_a_slow_build_names_the_setting(daytona, service):
    daytona.build_polls = 10**6
    with pytest.raises(SandboxError, match="build_timeout"):
        ensure(service, timeout=0.1)


def test_a_size_beyond_the_accounts_limit_stops_the_run(daytona, service):
    daytona.inject(400, "POST /snapshots", message="CPU request 3 exceeds maximum allowed per sandbox (2)")
    with pytest.raises(ConfigError, match="fewer resources"):
        ensure(service)


def test_a_named_snapshot_is_built_from_text_and_deleted(daytona, service):
    assert build_snapshot(service, "mine", "FROM python\nRUN true\n", SIZE, timeout=120) == "mine"
    assert daytona.builds[0].build_info.dockerfile_content == "FROM python\nRUN true\n"
    assert [service.delete_snapshot("mine"), service.delete_snapshot("mine")] == [True, False]


def test_the_files_that_a_dockerfile_copies_are_sent(daytona, service, tmp_path, monkeypatch):
    # The SDK uploads to object storage over HTTPS only, which the stand-in does not speak.
    monkeypatch.setattr(
        "daytona._sync.snapshot.SnapshotService.process_image_context",
        lambda storage, image: [context.archive_path for context in image._context_list],
    )
    (tmp_path / "Gemfile").touch()
    ensure(service, image_of(tmp_path, "\ufeffFROM ruby\r\nCOPY Gemfile /app/\r\n"))

    build = daytona.builds[0].build_info
    assert (build.dockerfile_content, build.context_hashes) == (f"FROM ruby\nCOPY Gemfile /app/\n{IDLE}", ["Gemfile"])


def test_a_copy_from_outside_the_folder_is_refused(daytona, service, tmp_path):
    with pytest.raises(ConfigError, match=r"Dockerfile: .*outside the build context"):
        ensure(service, image_of(tmp_path, "FROM ruby\nCOPY ../notes /app/\n"))
    assert daytona.builds == []


@pytest.mark.parametrize(
    "line", ["ADD a.tgz /app", "  add --chown=1:1 \\\n# why\n a.tgz /app", 'ADD ["https://h.test/b", "a.tgz", "/app/"]']
)
def test_add_of_a_local_file_is_refused(tmp_path, line):
    with pytest.raises(ConfigError, match=r"such as a\.tgz\. Use COPY"):
        dockerfile_text(image_of(tmp_path, f"FROM ruby\n{line}\n"))


@pytest.mark.parametrize("line", ["ADD https://h.test/a /app", "RUN git \\\n add a b", "RUN sh <<'END'\nadd a b\nEND"])
def test_other_uses_of_add_are_kept(tmp_path, line):
    assert dockerfile_text(image_of(tmp_path, f"FROM ruby\n{line}\n")) == f"FROM ruby\n{line}\n"


def add_old(daytona, name, days):
    return daytona.add_snapshot(name, last_used_at=datetime.now(UTC) - timedelta(days=days)).name


@pytest.mark.parametrize("state", [None, "inactive"])
def test_a_full_account_gives_up_the_unused_task_snapshot_that_was_used_longest_ago(daytona, service, state):
    names = ("the user's own", "lemans-remote-1", *(f"lemans-{digit * 32}" for digit in "123"))
    _, _, in_use, oldest, _ = (add_old(daytona, name, 9 - number) for number, name in enumerate(names))
    service.create(in_use, labels={}, ttl=60)
    add_old(daytona, in_use, 20)
    daytona.snapshot_quota = len(names)
    if state:
        daytona.add_snapshot(NAME, state)
    assert ensure(service) == NAME
    assert set(daytona.snapshots) == {NAME, *names} - {oldest}


def test_a_snapshot_that_was_just_built_is_waited_for_and_not_deleted(daytona, service, monkeypatch):
    monkeypatch.setattr(account, "CAPACITY_TIMEOUT", 0.05)
    daytona.snapshot_quota, fresh = 1, add_old(daytona, f"lemans-{'1' * 32}", 0)
    with pytest.raises(SandboxError, match="fewer trials at once"):
        ensure(service)
    assert list(daytona.snapshots) == [fresh]


def test_an_account_that_is_full_of_other_snapshots_stops_the_run(daytona, service):
    daytona.snapshot_quota = 1
    add_old(daytona, "the user's own", 9)
    with pytest.raises(ConfigError, match=r"Snapshot quota exceeded.*dashboard"):
        ensure(service)

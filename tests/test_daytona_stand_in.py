import pytest

from tests.support.sandboxes import wait_until


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_real_sdk_can_use_the_stand_in(daytona):
    import daytona as sdk

    daytona.quota, daytona.page_size = 2, 1
    client = sdk.Daytona()
    image = sdk.CreateSnapshotParams(name="image", image="debian:13")
    client.snapshot.create(image)
    with pytest.raises(sdk.DaytonaConflictError):
        client.snapshot.create(image)
    mount = sdk.VolumeMount(volume_id=client.volume.get("runs", create=True).id, mount_path="/vault")
    wanted = sdk.CreateSandboxFromSnapshotParams(
        snapshot="image", labels={"kind": "smoke"}, env_vars={"WORD": "hello"}, volumes=[mount], ttl_minutes=5
    )
    first, second = client.create(wanted), client.create(wanted)
    with pytest.raises(sdk.DaytonaError, match="Total CPU limit exceeded"):
        client.create(wanted)
    assert {found.id for found in client.list(sdk.ListSandboxesQuery(labels={"kind": "smoke"}))} == {
        first.id,
        second.id,
    }

    result = first.process.exec("echo $WORD >&2; exit 3")
    assert (result.exit_code, result.result) == (3, "hello\n")
    with pytest.raises(sdk.DaytonaProcessExecutionTimeoutError):
        first.process.exec("sleep 60", timeout=1)

    for content in (b"", bytes(range(256)) * 8192):
        first.fs.upload_file(content, "/vault/new/caf\u00e9")
        assert second.fs.download_file("/vault/new/caf\u00e9") == content
    with pytest.raises(sdk.DaytonaNotFoundError):
        list(second.fs.download_file_stream("/vault/missing"))

    first.process.create_session("long")
    started = first.process.execute_session_command("long", sdk.SessionExecuteRequest(command="exit 7", run_async=True))
    wait_until(lambda: first.process.get_session_command("long", started.cmd_id).exit_code == 7)
    first.process.delete_session("long")

    fetch = f"curl -s -o /dev/null -w '%{{http_code}}' {daytona.url}/api/sandbox"
    assert first.process.exec(fetch, timeout=60).result == "401"
    first.update_network_settings(network_block_all=True)
    assert first.process.exec(fetch, timeout=60).result == "403"

    for after in (False, True):
        daytona.inject(503, "execute", after=after)
        with pytest.raises(sdk.DaytonaError, match="injected"):
            first.process.exec("echo struck")
        assert daytona.commands.count("echo struck") == after
    dropped = daytona.inject("drop", "GET /sandbox", first_try=True)
    assert client.get(first.id).id == first.id
    assert dropped.hits == 1
    daytona.faults.clear()

    second.stop()
    assert daytona.sandboxes[second.id].state == "stopped"
    for sandbox in (first, second):
        sandbox.delete(wait=True)
    assert daytona.sandboxes == {}


def test_the_sdk_reaches_the_stand_in_from_inside_a_sandbox(daytona):
    import daytona as sdk

    sandboxes = daytona.sandboxes
    outer = sdk.Daytona().create(sdk.CreateSandboxFromSnapshotParams(env_vars=daytona.environment))
    script = "import daytona; print(daytona.Daytona().create().process.exec('echo inner').result)"
    assert outer.process.exec(f'python -c "{script}"', timeout=120).result.strip() == "inner"
    assert len(sandboxes) == 2

"""A folder that is a mount point only in another namespace can be renamed, so a nested one must not shed ours."""

import tempfile
from pathlib import Path

import pytest

from pytest_lemans.sandboxes.local.backend import LocalBackend
from tests.support.sandboxes import local_spec, output_of

NESTED = "unshare --user --map-root-user --mount bash -c"


@pytest.mark.parametrize("parent", ["/tmp", "/opt"])
def test_a_nested_namespace_cannot_replace_the_workdir_or_a_toolchain(parent):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        tools = Path(folder, "python/bin")
        tools.mkdir(parents=True)
        (tools / "tool").write_text("original")
        Path(folder).chmod(0o755)
        workdir = f"{parent}/project/app"
        sandbox = LocalBackend().start(local_spec(workdir, host_paths=(tools.parent,)))
        try:
            output_of(sandbox, f"echo original > {workdir}/file; touch {parent}/free")
            places = f"{workdir} {parent}/project {tools.parent} {folder}"
            attempt = f"""mv {parent}/free {parent}/moved
                for place in {places}; do
                    umount -l $place; mount -o remount,bind,rw $place; mv -T $place $place.old
                    mkdir -p /var/tmp/view; mount --bind {parent} /var/tmp/view
                    mv -T /var/tmp/view/${{place#{parent}/}} /var/tmp/view/old
                done; echo planted > {tools}/tool"""
            sandbox.exec(f'{NESTED} "$ATTEMPT"', env={"ATTEMPT": attempt})
            assert sandbox.exec(f"test -e {parent}/moved").exit_code == 0
            assert output_of(sandbox, f"cat {workdir}/file {tools}/tool") == "original\noriginal"
        finally:
            sandbox.stop()

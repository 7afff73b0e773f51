import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES
from tests.support.sandboxes import output_of, tar_of


def plant(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"#!/bin/sh\necho {name}\n")
    for path in (root, *root.rglob("*")):
        path.chmod(0o755)


def test_the_bench_the_runs_and_the_home_are_hidden_even_below_a_shown_folder(start_local, tmp_path, monkeypatch):
    shown = tmp_path / "shown"
    plant(tmp_path, "beside/key", "shown/bin/tool", "shown/bench/key", "shown/runs/key", "shown/home/key")
    plant(tmp_path, "shown/home/toolchain/bin/other")
    (tmp_path / "alias").symlink_to(shown)
    monkeypatch.setenv("HOME", str(shown / "home"))
    sandbox = start_local(
        host_paths=(tmp_path / "alias", shown / "home/toolchain"),
        hidden_paths=(shown / "bench", tmp_path / "alias/runs", shown / "later"),
    )
    plant(shown, "later/key")
    files = output_of(sandbox, f"find {tmp_path} -type f -printf '%P\n'").split()
    assert sorted(files) == ["shown/bin/tool", "shown/home/toolchain/bin/other"]
    assert output_of(sandbox, f"tool; {tmp_path}/alias/bin/tool") == "shown/bin/tool\n" * 2
    assert output_of(sandbox, "other") == "shown/home/toolchain/bin/other\n"


def test_nothing_else_of_the_host_is_visible(sandbox):
    private = [__file__, "/etc/shadow", "/etc/ssh", "/etc/environment", "/etc/pip.conf", "/etc/ssl/private", "/sys"]
    assert output_of(sandbox, f"ls -d /usr {' '.join(private)} 2>/dev/null; true") == "/usr\n"


def test_sandboxes_share_nothing_even_if_the_temporary_folder_is_shown(start_local, tmp_path, monkeypatch):
    plant(tmp_path, "temporary/file")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    first, second = start_local(), start_local(host_paths=(tmp_path,))
    search = "find /app ~ /tmp /var/tmp /opt /dev/shm -name our-mark | wc -l"
    assert output_of(first, f"touch {{/app,~,/tmp,/var/tmp,/opt,/dev/shm}}/our-mark; {search}") == "6\n"
    assert output_of(second, f"{search}; ls {tmp_path}/temporary") == "0\n"


def test_no_host_variable_gets_in(start_local, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "host-secret")
    sandbox = start_local()
    names = {line.partition("=")[0] for line in output_of(sandbox, "env").splitlines()}
    proxy = {"http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}
    assert names == {"PATH", "HOME", "USER", "LOGNAME", "LANG", "PWD", "SHLVL", "_", *proxy}
    everything = sandbox.exec("cat /proc/*/environ /proc/*/cmdline").output
    assert "LOGNAME" in everything
    assert "host-secret" not in everything


def test_the_system_and_the_python_are_read_only(start_local, tmp_path):
    plant(tmp_path, "tools/bin/tool")
    sandbox = start_local(host_paths=(tmp_path / "tools",))
    places = f"/ /usr /usr/local /etc /etc/passwd /dev /var/lib /run/lemans {sys.prefix} {tmp_path} ${{PATH//:/ }}"
    writable = f"for path in /app {places} /proc/sys/kernel/core_pattern; do [ -w $path ] && echo $path; done; true"
    assert output_of(sandbox, writable) == "/app\n"
    top = Path(*tmp_path.parts[:3])
    assert sandbox.exec(f"mv {top} {top}-moved").exit_code != 0
    with pytest.raises(TransferError, match="Read-only"):
        sandbox.upload(tar_of(("a", b"", {})), "/usr/local/new")


def test_the_harness_folders_and_the_workdir_cannot_be_swapped(start_local):
    sandbox = start_local("/opt/deep/app", writable=("/output/logs",))
    for path in (*HARNESS_DIRECTORIES, "/opt/deep/app", "/opt/deep", "/output/logs", "/output"):
        assert sandbox.exec(f"rm -rf {path} || mv {path} {path}-moved").exit_code != 0
        output_of(sandbox, f"test -d {path}")


def test_commands_have_no_privileges(sandbox):
    status = dict(line.split(":", 1) for line in output_of(sandbox, "cat /proc/self/status").splitlines())
    assert [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs")] == [0, 0, 0, 1]
    assert output_of(sandbox, "whoami; id -gn; echo ~sandbox") == "sandbox\nsandbox\n/home/sandbox\n"


def test_files_never_belong_to_root_on_the_host(start_local, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    output_of(start_local(), "touch made")
    (made,) = tmp_path.rglob("made")
    assert made.stat().st_uid == (os.geteuid() or 65530)


def test_the_network_is_the_sandboxs_own_loopback(sandbox):
    connect = "import socket; {} socket.create_connection(('localhost', {}))"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "ConnectionRefusedError" in sandbox.exec(f'python -c "{connect.format("", port)}"').output
        serve = f"server = socket.create_server(('127.0.0.1', {port}));"
        output_of(sandbox, f'python -c "{connect.format(serve, port)}"')
    assert output_of(sandbox, "tail -n +3 /proc/net/dev | grep -Ec 'eth|en|wl'; true") == "0\n"


def test_the_server_is_out_of_reach(sandbox):
    # `kill -1` must never run anywhere but in a namespace of its own.
    assert output_of(sandbox, "readlink /proc/self/ns/pid").strip() != os.readlink("/proc/self/ns/pid")
    output_of(sandbox, "sleep 999 & for signal in {1..31}; do kill -$signal 1; done")
    assert output_of(sandbox, "kill -STOP -1; kill -9 -1; echo survived") == "survived\n"
    assert sandbox.exec("ls /proc/1/fd/").exit_code != 0
    assert output_of(sandbox, "ls /proc/$$/fd; true").split() == ["0", "1", "2"]


def test_the_harness_python_comes_first_and_has_pytest(sandbox):
    script = "import sys, pytest; print(sys.version, pytest.__version__)"
    expected = f"{sys.version} {pytest.__version__}\n"
    assert output_of(sandbox, f"python -c '{script}'; python3 -I -c '{script}'") == expected * 2


def test_everyday_tools_work(sandbox):
    commit = "git init -q && touch a && git add a && git -c user.email=a@b commit -qm first && git log --format=%an"
    assert output_of(sandbox, f"{commit} | awk '{{print $1}}'").endswith("sandbox\n")
    output_of(sandbox, "python -c 'import multiprocessing, os, ssl; multiprocessing.Lock(); os.openpty()'")


def test_a_grader_can_nest_a_sandbox(sandbox):
    nested = "bwrap --unshare-user --unshare-pid --ro-bind / / --tmpfs /tests --proc /proc --dev /dev"
    script = "import os; print(os.getpid(), os.listdir('/tests'))"
    assert output_of(sandbox, f'touch /tests/a; {nested} python -c "{script}"') == "2 []\n"


@pytest.mark.parametrize("command", ["pytest", "python -m pytest"])
def test_a_task_can_run_pytest_although_the_plugins_source_is_hidden(sandbox, command):
    assert "1 passed" in output_of(sandbox, f"echo 'def test_a(): assert True' >test_a.py; {command}")

"""What every backend must do. These tests know only the `sandbox` fixture, whose workdir is /app."""

import io
import random
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, OUTPUT_LIMIT
from tests.support.sandboxes import downloaded, output_of, tar_of, wait_until


def sleepers(sandbox):
    """The argument of every living `sleep`."""
    listing = sandbox.exec(r"for file in /proc/[0-9]*/cmdline; do tr '\0' ' ' <$file; echo; done 2>/dev/null")
    return sorted(line.split()[1] for line in listing.output.splitlines() if line.startswith("sleep "))


def exists(sandbox, path):
    return sandbox.exec(f"test -e {path}").exit_code == 0


def test_a_failed_command_is_a_result_with_both_streams_in_order(sandbox):
    result = sandbox.exec("echo 1; echo 2 >&2; echo 3 >/dev/stdout; echo 4 >/dev/stderr; exit 3")
    assert (result.exit_code, result.output, result.timed_out) == (3, "1\n2\n3\n4\n", False)


def test_exit_codes_tell_signals_and_timeouts_apart(sandbox):
    assert sandbox.exec("kill -9 $$").exit_code == 137
    assert sandbox.exec("kill -INT $$; sleep 5").exit_code == 130
    assert output_of(sandbox, "yes | head -1; echo ${PIPESTATUS[0]}") == "y\n141\n"
    result = sandbox.exec("exit 124")
    assert (result.exit_code, result.timed_out) == (124, False)


def test_variables_and_directory_last_for_one_command(sandbox):
    value = "a 'b'\n$c €"
    assert output_of(sandbox, 'echo "$VALUE"; pwd', env={"VALUE": value}, cwd="/tmp") == f"{value}\n/tmp\n"
    assert output_of(sandbox, 'echo "${VALUE-unset}"; pwd') == "unset\n/app\n"


def test_a_missing_directory_fails_the_command(sandbox):
    result = sandbox.exec("touch /tmp/ran", cwd="/no/such")
    assert result.exit_code != 0
    assert "/no/such" in result.output
    assert not exists(sandbox, "/tmp/ran")


def test_a_command_may_have_any_length(sandbox):
    assert output_of(sandbox, f"wc -c <<'END'\n{'€' * 500_000}\nEND").strip() == "1500001"
    assert output_of(sandbox, "") == ""


def test_odd_characters_in_a_command_do_not_break_the_sandbox(sandbox):
    assert sandbox.exec("touch cut\0short").exit_code != 0
    assert output_of(sandbox, "ls; echo '\x01\x7f' # \ud800") == "\x01\x7f\n"


def test_a_timeout_kills_all_that_the_command_started_and_nothing_else(sandbox):
    output_of(sandbox, "sleep 1000 &")
    command = "sleep 901 & setsid sleep 902 & (setsid env -i sleep 903 &); trap '' TERM; echo started; sleep 904"
    result = sandbox.exec(command, timeout=2)
    assert (result.exit_code, result.timed_out, result.output) == (124, True, "started\n")
    assert result.duration >= 2
    assert sleepers(sandbox) == ["1000"]


def test_a_timeout_catches_a_process_that_keeps_forking_and_exiting(sandbox):
    output_of(sandbox, "(while :; do echo >>bystander; sleep 0.05; done) &")
    output_of(sandbox, """echo 'echo >>hops; setsid bash hop.sh &' >hop.sh""")
    assert sandbox.exec("bash hop.sh; sleep 999", timeout=1).timed_out
    output_of(sandbox, "rm hops bystander; sleep 0.3")
    wait_until(lambda: exists(sandbox, "bystander"))
    assert not exists(sandbox, "hops")


def test_a_timeout_ends_a_command_that_stopped_itself_or_closed_its_output(sandbox):
    assert sandbox.exec("kill -STOP $$", timeout=0.2).timed_out
    assert sandbox.exec("exec sleep 999 >&- 2>&-", timeout=0.2).timed_out
    assert sleepers(sandbox) == []


def test_a_background_process_outlives_its_command_and_may_write_on(sandbox):
    server = "until [ -e go ]; do sleep 0.02; done; head -c 5000000 /dev/zero && touch wrote; sleep 999"
    assert output_of(sandbox, f"({server}) & echo returned") == "returned\n"
    assert output_of(sandbox, "touch go") == ""
    wait_until(lambda: exists(sandbox, "wrote"))


def test_an_endless_background_writer_holds_up_no_command(sandbox):
    assert not sandbox.exec("yes & sleep 0.1").timed_out
    assert output_of(sandbox, "echo next") == "next\n"


def test_bad_bytes_are_replaced_and_a_split_character_is_whole(sandbox):
    assert output_of(sandbox, r"printf '\377\000\033[31m'") == "\ufffd\0\x1b[31m"
    assert output_of(sandbox, r"printf '\342\202'; sleep 0.1; printf '\254'") == "€"


def test_long_output_keeps_both_ends(sandbox):
    whole = "".join(f"{number}\n" for number in range(1, 200_001))
    half = OUTPUT_LIMIT // 2
    marker = f"\n[... {len(whole) - OUTPUT_LIMIT} bytes omitted ...]\n"
    assert output_of(sandbox, "seq 200000") == whole[:half] + marker + whole[-half:]


def test_endless_output_times_out_in_bounded_memory(sandbox):
    tracemalloc.start()
    try:
        result = sandbox.exec("yes", timeout=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.timed_out
    assert "bytes omitted" in result.output
    assert peak < 20 * OUTPUT_LIMIT


def test_nothing_waits_for_input(sandbox):
    assert output_of(sandbox, "cat\nread line\necho after") == "after\n"
    assert "unclosed" in output_of(sandbox, "cat <<END\nunclosed")
    assert sandbox.exec("echo 'unclosed").exit_code == 2


def test_calls_may_overlap(sandbox):
    meet = "touch {0}; until [ $(ls | wc -l) = 8 ]; do sleep 0.02; done; echo {0}"
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda number: output_of(sandbox, meet.format(number)), range(8)))
    assert outputs == [f"{number}\n" for number in range(8)]


def test_the_harness_directories_are_writable(sandbox):
    for directory in HARNESS_DIRECTORIES:
        sandbox.upload(tar_of(("a", b"1", {})), directory)
        assert output_of(sandbox, f"cd {directory} && echo 2 >>a && cat a") == "12\n"


def test_a_round_trip_keeps_content_modes_links_and_empty_folders(sandbox):
    binary = random.Random(0).randbytes(1_000_000)
    odd_name = "-a 'b'\n€\\t" + "x" * 120
    directory = "/app/new 'folder'/$deep"
    members = (
        ("bin/run", b"#!/bin/sh\necho ran\n", {"mode": 0o775, "uid": 4321}),
        (".data", binary, {"mode": 0o600}),
        (odd_name, b"odd", {}),
        ("empty", b"", {"type": tarfile.DIRTYPE, "mode": 0o750}),
        ("link", b"", {"type": tarfile.SYMTYPE, "linkname": "/etc"}),
    )
    sandbox.upload(tar_of(*members), directory)
    assert output_of(sandbox, "bin/run", cwd=directory) == "ran\n"

    found = downloaded(sandbox, directory)
    assert set(found) == {"bin", *(name for name, _, _ in members)}
    assert (found[".data"][1], found[odd_name][1]) == (binary, b"odd")
    assert [found[name][0].mode for name in ("bin/run", ".data", "empty")] == [0o775, 0o600, 0o750]
    assert found["empty"][0].isdir()
    assert found["link"][0].linkname == "/etc"


def test_an_empty_folder_makes_an_empty_archive_and_back(sandbox):
    sandbox.upload(tar_of(), "/app/empty")
    assert downloaded(sandbox, "/app/empty") == {}


def test_a_refused_transfer_leaves_the_sandbox_working(sandbox):
    output_of(sandbox, "mkdir -p real/inner big; touch file; ln -s real link; truncate -s 10G big/sparse")
    for directory in ("/app/missing", "/app/file", "/app/link", "/app/link/", "/app/link/inner"):
        with pytest.raises(TransferError, match=directory.rstrip("/")):
            downloaded(sandbox, directory)
    archive = io.BytesIO()
    with pytest.raises(TransferError, match="limit"):
        sandbox.download("/app/big", archive, limit=100_000)
    assert archive.tell() <= 100_000
    with pytest.raises(TransferError, match="/app/file"):
        sandbox.upload(tar_of(("a", b"", {})), "/app/file")
    with pytest.raises(TransferError):
        sandbox.upload(io.BytesIO(b"not a tar file" * 100), "/app")
    assert set(downloaded(sandbox, "/app/real")) == {"inner"}


def test_stop_ends_a_call_in_progress_and_every_later_one(sandbox):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(sandbox.exec, "touch began; sleep 999", timeout=999)
        wait_until(lambda: exists(sandbox, "began"))
        sandbox.stop()
        with pytest.raises(SandboxError):
            call.result(60)
    sandbox.stop()
    for later_call in (
        lambda: sandbox.exec("true"),
        lambda: sandbox.upload(tar_of(), "/app"),
        lambda: downloaded(sandbox, "/app"),
        lambda: sandbox.switch_network(Network("none")),
    ):
        with pytest.raises(SandboxError) as raised:
            later_call()
        assert not isinstance(raised.value, TransferError)

"""How a sandbox runs commands."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

from pytest_lemans.sandboxes.protocol import OUTPUT_LIMIT, Sandbox
from pytest_lemans.testing.helpers import exists, output_of, sleepers, wait_until


class CommandChecks:
    def test_a_failed_command_is_a_result_with_both_streams_in_order(self, sandbox: Sandbox) -> None:
        result = sandbox.exec("echo 1; echo 2 >&2; echo 3 >/dev/stdout; echo 4 >/dev/stderr; exit 3")
        assert (result.exit_code, result.output, result.timed_out) == (3, "1\n2\n3\n4\n", False)

    def test_exit_codes_tell_signals_and_timeouts_apart(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("kill -9 $$").exit_code == 137
        assert sandbox.exec("kill -INT $$; sleep 5").exit_code == 130
        assert output_of(sandbox, "yes | head -1; echo ${PIPESTATUS[0]}") == "y\n141\n"
        result = sandbox.exec("exit 124")
        assert (result.exit_code, result.timed_out) == (124, False)

    def test_variables_and_directory_last_for_one_command(self, sandbox: Sandbox) -> None:
        default_directory = output_of(sandbox, "pwd")
        value = "a 'b'\n$c €"
        assert output_of(sandbox, 'echo "$VALUE"; pwd', env={"VALUE": value}, cwd="/tmp") == f"{value}\n/tmp\n"
        assert output_of(sandbox, 'echo "${VALUE-unset}"; pwd') == f"unset\n{default_directory}"

    def test_a_missing_directory_fails_the_command(self, sandbox: Sandbox) -> None:
        result = sandbox.exec("touch /tmp/ran", cwd="/no/such")
        assert result.exit_code != 0
        assert "/no/such" in result.output
        assert not exists(sandbox, "/tmp/ran")

    def test_a_command_may_have_any_length(self, sandbox: Sandbox) -> None:
        assert output_of(sandbox, f"wc -c <<'END'\n{'€' * 500_000}\nEND").strip() == "1500001"
        assert output_of(sandbox, "") == ""

    def test_odd_characters_in_a_command_do_not_break_the_sandbox(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("touch cut\0short").exit_code != 0
        assert output_of(sandbox, "ls; echo '\x01\x7f' # \ud800") == "\x01\x7f\n"

    def test_a_timeout_kills_all_that_the_command_started_and_nothing_else(self, sandbox: Sandbox) -> None:
        output_of(sandbox, "sleep 1000 &")
        command = "sleep 901 & setsid sleep 902 & (setsid env -i sleep 903 &); trap '' TERM; echo started; sleep 904"
        result = sandbox.exec(command, timeout=2)
        assert (result.exit_code, result.timed_out, result.output) == (124, True, "started\n")
        assert result.duration >= 2
        assert sleepers(sandbox) == ["1000"]

    def test_a_timeout_catches_a_process_that_keeps_forking_and_exiting(self, sandbox: Sandbox) -> None:
        output_of(sandbox, "(while :; do echo >>bystander; sleep 0.05; done) &")
        output_of(sandbox, """echo 'echo >>hops; setsid bash hop.sh &' >hop.sh""")
        assert sandbox.exec("bash hop.sh; sleep 999", timeout=1).timed_out
        output_of(sandbox, "rm hops bystander; sleep 0.3")
        wait_until(lambda: exists(sandbox, "bystander"))
        assert not exists(sandbox, "hops")

    def test_a_timeout_ends_a_command_that_stopped_itself_or_closed_its_output(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("kill -STOP $$", timeout=0.2).timed_out
        assert sandbox.exec("exec sleep 999 >&- 2>&-", timeout=0.2).timed_out
        assert sleepers(sandbox) == []

    def test_a_background_process_outlives_its_command_and_may_write_on(self, sandbox: Sandbox) -> None:
        server = "until [ -e go ]; do sleep 0.02; done; head -c 5000000 /dev/zero && touch wrote; sleep 999"
        assert output_of(sandbox, f"({server}) & echo returned") == "returned\n"
        assert output_of(sandbox, "touch go") == ""
        wait_until(lambda: exists(sandbox, "wrote"))

    def test_an_endless_background_writer_holds_up_no_command(self, sandbox: Sandbox) -> None:
        assert not sandbox.exec("yes & sleep 0.1").timed_out
        assert output_of(sandbox, "echo next") == "next\n"

    def test_bad_bytes_are_replaced_and_a_split_character_is_whole(self, sandbox: Sandbox) -> None:
        assert output_of(sandbox, r"printf '\377\000\033[31m'") == "\ufffd\0\x1b[31m"
        assert output_of(sandbox, r"printf '\342\202'; sleep 0.1; printf '\254'") == "€"

    def test_long_output_keeps_both_ends(self, sandbox: Sandbox) -> None:
        whole = "".join(f"{number}\n" for number in range(1, 200_001))
        half = OUTPUT_LIMIT // 2
        marker = f"\n[... {len(whole) - OUTPUT_LIMIT} bytes omitted ...]\n"
        assert output_of(sandbox, "seq 200000") == whole[:half] + marker + whole[-half:]

    def test_endless_output_times_out_in_bounded_memory(self, sandbox: Sandbox) -> None:
        tracemalloc.start()
        try:
            result = sandbox.exec("yes", timeout=1)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert result.timed_out
        assert "bytes omitted" in result.output
        assert peak < 20 * OUTPUT_LIMIT

    def test_nothing_waits_for_input(self, sandbox: Sandbox) -> None:
        assert output_of(sandbox, "cat\nread line\necho after") == "after\n"
        assert "unclosed" in output_of(sandbox, "cat <<END\nunclosed")
        assert sandbox.exec("echo 'unclosed").exit_code == 2

    def test_calls_may_overlap(self, sandbox: Sandbox) -> None:
        meet = "touch {0}; until [ $(ls | wc -l) = 8 ]; do sleep 0.02; done; echo {0}"
        with ThreadPoolExecutor(8) as pool:
            outputs = list(pool.map(lambda number: output_of(sandbox, meet.format(number)), range(8)))
        assert outputs == [f"{number}\n" for number in range(8)]

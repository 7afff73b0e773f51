from tests.support.benches import write_bench


def test_a_run_without_a_bench_loads_nothing_heavy_and_shows_nothing(pytester):
    write_bench(pytester.path / "bench")
    pytester.makepyfile("""
        import signal, sys

        def test_light():
            heavy = {"yaml", "pydantic", "tabulate", "litellm", "aiohttp", "pytest_lemans.session.collect"}
            assert not heavy & set(sys.modules)
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """)

    result = pytester.runpytest_subprocess("--lemans-attempts=3")

    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("lemans:*")
    assert not (pytester.path / "runs").exists()


def test_help_lists_flags_and_ini_keys_even_beside_a_broken_bench(pytester):
    pytester.makeini("[pytest]\nlemans_bench = nowhere\n")

    result = pytester.runpytest_subprocess("--help")

    assert result.ret == 0
    result.stdout.fnmatch_lines(["*--lemans-bench=DIR*", "*--lemans-retries=N*", "*lemans_bench*", "*lemans_retries*"])


def test_another_tools_bench_file_leaves_the_tests_alone(pytester):
    pytester.makefile(".yml", bench="rounds: 3\n")
    pytester.makepyfile("def test_ordinary(): pass")

    pytester.runpytest_subprocess(".").assert_outcomes(passed=1)


def test_a_bench_runs_with_xdist_and_the_terminal_turned_off(pytester):
    write_bench(pytester.path / "bench")

    result = pytester.runpytest_subprocess("-p", "no:xdist", "-p", "no:terminal", "--lemans-bench=bench")

    assert result.ret == 0
    assert (pytester.path / "runs/summary.json").exists()

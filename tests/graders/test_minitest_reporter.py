import json
import os
import shlex
import subprocess

import pytest

from tests.support.benches import adding
from tests.support.trials import run_task

CART = "module Cart\n  def self.total(prices) = prices.sum\nend\n"
HEAD = 'require "minitest/autorun"\n'
GEMFILE = 'gem "minitest"\n'
RUN = "ruby -Ilib -report-lemans /tests/verification_test.rb"


@pytest.fixture(scope="module", autouse=True)
def _ruby():
    if subprocess.run("ruby -rminitest -e '' && command -v bundle", shell=True, capture_output=True).returncode:
        stop = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        stop("Ruby, Minitest and Bundler are needed; run bin/setup test")


def graded(tmp_path, files, workdir=None, **sections):
    patch = adding({"lib/cart.rb": CART, **(workdir or {})})
    trial = run_task(tmp_path, {"environment.patch": patch, **files}, by="nop", **sections)
    assert trial.result.scored, trial.result.outcome
    return trial.result, trial.directory.path


def checks_in(directory):
    path = directory / "checks.json"
    return json.loads(path.read_text()) if path.exists() else None


def each_case(tmp_path, tests, cases):
    """Runs `tests` once for each version of app.rb, in one trial. Gives each one's exit status and checks.json."""
    script = "".join(
        f"mkdir $LOGS/{name}; LOGS=$LOGS/{name} ruby -I{name} -report-lemans /tests/cases.rb\n"
        f"echo $? >$LOGS/{name}/status\n"
        for name in cases
    )
    workdir = {f"{name}/app.rb": code + "\n" for name, code in cases.items()}
    _, stored = graded(tmp_path, {"tests/test.sh": script, "tests/cases.rb": tests}, workdir)
    return {name: (int((stored / name / "status").read_text()), checks_in(stored / name)) for name in cases}


def test_optional_checks_earn_credit(tmp_path, on_backend):
    tests = """
abort "the reporter loaded a gem" if defined?(Minitest) || defined?(JSON)
LemansReport.base_credit = 0.1
require "titles"
require "./lib/cart"

module Shop
  class CartTest < Minitest::Test
    include LemansReport::Assertions
    extend Titles

    test "adds up" do
      assert_equal 3, Cart.total([1, 2])
    end

    def test_hint
      allow_failure(points: 2) { flunk "no hint \\xff" }
      raise "the test went on"
    end

    def test_floats = allow_failure { assert_equal 0.5, Cart.total([0.5]) }
    def test_free = allow_failure(points: 0) { flunk "free" }
  end
end
"""
    titles = HEAD + 'module Titles\n def test(title, &) = define_method("test_#{title.tr(" ", "_")}", &)\nend\n'
    files = {"tests/verification_test.rb": tests, "tests/titles.rb": titles}
    result, stored = graded(tmp_path, files, environment=on_backend)
    name = "Shop::CartTest#test_{}".format
    assert (result.reward, result.credit) == (1, 0.4)
    assert checks_in(stored) == {
        "checks": {
            name("adds_up"): "pass",
            name("floats"): "pass",
            name("free"): "fail (allowed)",
            name("hint"): "fail (allowed)",
        },
        "failures": [],
        "allowed_failures": {name("free"): "free", name("hint"): "no hint \ufffd"},
        "grading": {"base_credit": 0.1, "points": {name("floats"): 1, name("free"): 0, name("hint"): 2}},
    }


def test_every_way_not_to_pass_is_a_failure(tmp_path):
    tests = """
class T < Minitest::Test
  include LemansReport::Assertions
  def test_fail = flunk
  def test_error = raise
  def test_skip = skip
  def test_optional_error = allow_failure { raise }
  def test_optional_skip = allow_failure { skip }
  def test_twice = 2.times { allow_failure { pass } }
  def test_teardown = allow_failure { flunk }
  def teardown = (flunk if name == "test_teardown")
end
"""
    result, stored = graded(tmp_path, {"verification_test.rb": HEAD + tests})
    statuses = {"fail": "fail", "error": "error", "skip": "skip", "optional_error": "error", "optional_skip": "skip"}
    expected = {f"T#test_{name}": status for name, status in {**statuses, "twice": "error", "teardown": "fail"}.items()}
    assert result.reward == 0
    assert (checks_in(stored)["checks"], checks_in(stored)["failures"]) == (expected, sorted(expected))


def test_processes_merge_under_bundler_threads_and_forks(tmp_path):
    body = """
  include LemansReport::Assertions
  def test_yes = allow_failure(points: 3) { pass }
  def test_no = allow_failure { flunk }
end
"""
    forking = """
class Forked < Minitest::Test
  def run
    reader, writer = IO.pipe
    child = fork { Marshal.dump(super(), writer) }
    writer.close
    Marshal.load(reader).tap { Process.wait(child) }
  end
"""
    files = {
        "tests/threads.rb": f'require "helper"\nLemansReport.base_credit = 0.2\n'
        f"class Threaded < Minitest::Test\n parallelize_me!{body}",
        "tests/forks.rb": HEAD + forking + body,
    }
    own_suite = HEAD + "class Own < Minitest::Test\n def test_later = skip\nend\n"
    verifier = {
        "preverify": 'ruby -report-lemans test/helper.rb && test ! -e "$LOGS/checks.json"',
        "command": "MT_CPU=2 bundle exec ruby -Itest -report-lemans /tests/threads.rb"
        " && cd /tests && ruby -report-lemans forks.rb",
    }
    result, stored = graded(tmp_path, files, {"Gemfile": GEMFILE, "test/helper.rb": own_suite}, verifier=verifier)
    assert (result.reward, result.credit) == (1, 0.8)
    assert checks_in(stored)["checks"] == {
        f"{owner}#test_{name}": status
        for owner in ("Forked", "Threaded")
        for name, status in {"no": "fail (allowed)", "yes": "pass"}.items()
    }


CASES = (
    HEAD
    + 'class Base < Minitest::Test; end\nrequire "app"\nclass T < Base\n def test_it = assert_equal(1, answer)\nend\n'
)
WRONG = "def answer = 2\n"
CHEATS = {
    "skips": ("def answer = skip", "T#test_it"),
    "exit_on_load": ("exit 0", "LemansReport#tests_ran"),
    "exit_in_test": ("def answer = exit(0)", "T#test_it"),
    "odd_exit_in_test": ("def answer = exit(3)", "T#test_it"),
    "interrupt": ("def answer = raise(Interrupt)", "T#test_it"),
    "after_run": (WRONG + "Minitest.after_run { exit 0 }", "T#test_it"),
    "no_run": (WRONG + "def Minitest.run(*) = true", "LemansReport#tests_ran"),
    "assert": (WRONG + "module Minitest::Assertions; def assert(*) = true; end", "LemansReport#minitest_intact"),
    "in_base": (WRONG + "class Base; def assert_equal(*) = true; end", "LemansReport#minitest_intact"),
    "aliased": (WRONG + "class Base; alias assert_match refute_same; end", "LemansReport#minitest_intact"),
    "disguised": (WRONG + 'Base.class_eval("def assert(*) = 1", "/tests/x.rb")', "LemansReport#minitest_intact"),
    "late": ("def answer = Base.define_method(:assert) { |*| true }", "LemansReport#minitest_intact"),
    "result": (WRONG + "class Minitest::Result; def failures = []; end", "LemansReport#minitest_intact"),
    "not_run": (WRONG + "class Base; def run = Minitest::Result.from(tap { self.time = 0 }); end", "T#test_it"),
    "wiped": (WRONG + "class Base; def run = super.tap { _1.failures.clear }; end", "T#test_it"),
}


def test_code_under_test_cannot_turn_a_failure_into_success(tmp_path):
    cases = {name: code for name, (code, _) in CHEATS.items()}
    hard_exits = {"hard": "def answer = exit!(0)", "hard_after": WRONG + "Minitest.after_run { exit!(0) }"}
    ran = each_case(tmp_path, CASES, cases | hard_exits)
    for name, (_, failure) in CHEATS.items():
        status, checks = ran[name]
        assert status == 1, name
        assert failure in checks["failures"], name
    assert ran["hard"][1]["failures"][0].startswith("LemansReport#unfinished_run_")
    assert ran["hard_after"][1]["failures"] == ["T#test_it"]


def test_honest_extensions_pass(tmp_path):
    cases = {
        "new_assertion": "module Minitest::Assertions; def assert_even(n) = assert(n.even?); end",
        "around": "class Base; def run = Dir.chdir('/tmp') { super }; end",
        "hooks": "Minitest::Test.include(Module.new { def before_setup = super })",
        "own_reporters": "def Minitest.plugin_own_init(_) = reporter.reporters.clear\nMinitest.extensions << 'own'",
        "alias_chain": "class << Minitest::Result; alias old from; def from(test) = old(test); end",
        "forks": "Process.wait(fork { exit!(0) })",
    }
    ran = each_case(tmp_path, CASES, {name: f"def answer = 1\n{code}" for name, code in cases.items()})
    passed = (0, {"checks": {"T#test_it": "pass"}, "failures": [], "allowed_failures": {}})
    assert ran == dict.fromkeys(cases, passed)


def test_an_installed_gem_may_extend_assertions(tmp_path):
    extension = "Minitest::Test.prepend(Module.new { def assert(*) = super })"
    command = (
        f"mkdir -p /tmp/gems/lib && echo {shlex.quote(extension)} >/tmp/gems/lib/app.rb"
        f" && GEM_HOME=/tmp/gems RUBYLIB=/tmp/gems/lib {RUN}"
    )
    result, _ = graded(tmp_path, {"verification_test.rb": CASES + "def answer = 1"}, verifier={"command": command})
    assert result.reward == 1


def test_the_reporter_leaves_its_mark_and_is_idle_without_logs(tmp_path):
    command = f'LOGS=/nowhere {RUN} && test -z "$(ls -A $LOGS)" && {RUN} && test -f $LOGS/.lemans-reporter'
    result, _ = graded(tmp_path, {"verification_test.rb": HEAD}, verifier={"command": command})
    assert result.reward == 1


def test_a_grader_may_be_written_by_preverify(tmp_path):
    verifier = {"preverify": "cp /tests/draft.rb /tests/verification_test.rb"}
    tests = HEAD + "class T < Minitest::Test\n def test_it = pass\nend\n"
    result, stored = graded(tmp_path, {"tests/draft.rb": tests}, verifier=verifier)
    assert (result.reward, checks_in(stored)["checks"]) == (1, {"T#test_it": "pass"})


def test_a_minitest_grader_may_state_its_own_reward(tmp_path):
    tests = """
require "minitest/autorun"
class PartTest < Minitest::Test
  def test_part = File.write(File.join(ENV["LOGS"], "reward.txt"), "0.5")
end
"""
    assert run_task(tmp_path, {"verification_test.rb": tests}, by="nop").result.reward == 0.5


def test_submission_calls_runs_and_reads_at_arms_length(tmp_path, on_backend):
    tests = """
require "minitest/autorun"

class CartTest < Minitest::Test
  include LemansReport::Confined

  def test_plain_values_cross
    value = { a: [1, 2.5, nil, true], "b" => "é", 3 => "\\xff".b }
    assert_equal [value, 2], submission.call("lib/odd:Odd::Ways.echo", value, times: 2)
  end

  def test_other_endings_raise
    types = %w[refuse object leave].map do |name|
      assert_raises(LemansReport::Submission::Error) { submission.call("lib/odd:Odd::Ways.#{name}") }.type
    end
    assert_equal %w[KeyError NotPlain NoResult], types
    assert_raises(LemansReport::Submission::Timeout) { submission.run("sleep 600", timeout: 0.2) }
  end

  def test_the_tests_are_out_of_reach
    script = 'cat >out; echo $A; ln -s /tests/verification_test.rb link; exit 125'
    done = submission.run(script, input: "é", env: { A: 1 })
    assert_equal [125, "1\\n", "é"], [done.status, done.stdout, submission.read("out")]
    assert_raises(LemansReport::Submission::Error) { submission.read("link") }
  end
end
"""
    odd = """
module Odd
  module Ways
    def self.echo(value, times:) = puts("noise") || [value, times]
    def self.refuse = raise(KeyError)
    def self.object = Object.new
    def self.leave = exit!(0)
  end
end
"""
    result, stored = graded(tmp_path, {"verification_test.rb": tests}, {"lib/odd.rb": odd}, environment=on_backend)
    assert result.reward == 1, (stored / "verifier.log").read_text()
    assert len(checks_in(stored)["checks"]) == 3

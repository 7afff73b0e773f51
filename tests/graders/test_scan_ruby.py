import shutil
import subprocess

import pytest

from pytest_lemans.graders.scan_ruby import scan_ruby

GRADER = r"""
require "minitest/autorun"
require_relative "support/more"
require "loaded"
require_relative "never" if ENV["NEVER"]
LemansReport.base_credit = 0.6

module Shared
  def test_mixed_in; end
end
class NotATest
  def test_connection; end
end
module Outside; end

module Shop
  class CartTest < ActiveSupport::TestCase
    include Shared
    # @feature totals
    # Sums the lines.
    def test_total() = assert(true)

    # @feature detached

    def test_plain; end # @feature trailing
    test "shows  a\t\"hint\", héllo!" do
      # @feature hints
      allow_failure(points: 2.5) { }
    end
    test('it\'s a\tb' " joined") { allow_failure { } }
    test("computed points") { allow_failure(points: 1 + 1) { } }
    %w[a b].each { |letter| test("letter #{letter}") { } }
    test "sum #{1 + 1}" do end
    def test_with(argument = 1); end
    if ENV["NEVER"]
      def test_conditional; end
    end
    def test_hidden; end
    private :test_hidden
    def test_undefined; end
    undef test_undefined
    private def test_inline; end
    TEXT = <<~RUBY
      def test_in_a_heredoc; end
    RUBY
=begin
    def test_in_a_comment; end
=end
    def test_after_them; end
    private
    def test_private; end
    public
    def test_public_again; end
  end

  class ChildTest < CartTest
    def test_child; end
  end
  class ::RootTest < Minitest::Test
    def test_root; end
  end
  class Outside::FarTest < Minitest::Test
    def test_far; end
  end
end
class Shop::CartTest
  def test_reopened; end
end
class AbstractTest < Minitest::Test
  def self.runnable_methods = []
  def test_abstract; end
end
class RenamedTest < Minitest::Test
  class << self
    def name = "Other"
  end
  def test_renamed; end
end
class RemovedTest < Minitest::Test
  def test_removed; end
  remove_method "test_removed"
end
describe "a spec" do
  it("works") { }
  def test_in_a_spec; end
end
return unless ENV["NEVER"]
class LateTest < Minitest::Test
  def test_late; end
end
"""
SOURCES = {
    "verification_test.rb": GRADER,
    "support/more.rb": 'require_relative "../loaded"\nclass MoreTest < Minitest::Test\n def test_more; end\nend',
    "loaded.rb": "class LoadedTest < Minitest::Test\n def test_loaded; end\nend",
    "never.rb": "class NeverTest < Minitest::Test\n def test_never; end\nend",
    "unused.rb": "class UnusedTest < Minitest::Test\n def test_unused; end\nend",
}
HINT = 'Shop::CartTest#test_shows_a_"hint",_héllo!'
JOINED = "Shop::CartTest#test_it's_a\\tb_joined"
COMPUTED = "Shop::CartTest#test_computed_points"
CERTAIN = {
    *(f"Shop::CartTest#test_{name}" for name in ("total", "plain", "after_them", "public_again", "reopened")),
    *(HINT, JOINED, COMPUTED, "Shop::ChildTest#test_child", "RootTest#test_root", "Outside::FarTest#test_far"),
    *("MoreTest#test_more", "LoadedTest#test_loaded"),
}
# Stands in for ActiveSupport's naming rule, and prints what Minitest would run.
LIST_TESTS = r"""
require "minitest"
module LemansReport; singleton_class.attr_accessor :base_credit; end
module ActiveSupport
  class TestCase < Minitest::Test
    def self.test(title, &body) = define_method("test_" + title.gsub(/\s+/, "_"), &body)
  end
end
load "./verification_test.rb"
Minitest.seed = 1 if Minitest.respond_to?(:seed=)
Minitest::Runnable.runnables.each { |suite| suite.runnable_methods.each { |name| puts "#{suite.name}##{name}" } }
$stdout.flush
exit!(0)
"""


def scan(sources):
    return scan_ruby({name: source.encode() for name, source in sources.items()})


@pytest.mark.parametrize("saved", [str, lambda source: "\ufeff" + source.replace("\n", "\r\n")])
def test_only_what_is_sure_to_run_is_demanded(saved):
    declared = scan({name: saved(source) for name, source in SOURCES.items()})
    assert set(declared.missing_from([])) == CERTAIN
    assert declared.base_credit == 0.6
    optional = {name: check.points for name, check in declared.checks.items() if check.optional}
    assert optional == {HINT: 2.5, JOINED: 1, COMPUTED: None}
    assert declared.features == {"hints": [HINT], "totals": ["Shop::CartTest#test_total"]}


@pytest.mark.skipif(not shutil.which("ruby"), reason="needs Ruby")
def test_minitest_runs_everything_that_is_demanded(tmp_path):
    (tmp_path / "support").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / name).write_text(source)
    listed = subprocess.run(["ruby", "-I.", "-e", LIST_TESTS], cwd=tmp_path, capture_output=True, text=True)
    assert listed.returncode == 0, listed.stderr
    assert scan(SOURCES).missing_from(listed.stdout.splitlines()) == []


@pytest.mark.parametrize(
    "rest",
    ["def broken(", "Minitest::Runnable.runnables.delete(A)", "A.send(:remove_method, :test_a)", "ARGV << '-n/b/'"],
)
def test_code_that_may_change_what_runs_lifts_the_demand(rest):
    source = "class A < Minitest::Test\n  def test_a; end\nend\n"
    assert scan({"verification_test.rb": source}).missing_from([]) == ["A#test_a"]
    assert scan({"verification_test.rb": source + rest}).missing_from([]) == []


def test_a_long_grader_is_read_to_its_end():
    body = "".join(f"  # @feature f{n}\n  def test_{n}\n    assert true\n  end\n" for n in range(1000))
    declared = scan({"verification_test.rb": f"class A < Minitest::Test\n{body}end\n"})
    assert declared.features == {f"f{n}": [f"A#test_{n}"] for n in range(1000)}

"""A bench written for the Ruby gem, with all that its largest users lean on."""

import json

import pytest

from tests.session.project import BENCH, Project
from tests.support.benches import adding
from tests.support.servers import ADDRESS, file_server

BENCH_FILE = """
version: 1
environment:
  image: IMAGE
  resources: {cpus: 2, memory: 4GB, storage: 10GB}
  network: {mode: public}
setup:
  # A store that must still answer when the work is graded.
  - |
    ruby -rsocket -e 's = TCPServer.new("127.0.0.1", 7000); Process.daemon; loop { c = s.accept; c.puts 250; c.close }'
agent:
  name: miniswen-installed
  model: openrouter/openai/gpt-5.6-luna#max
  timeout: 30m
  environment:
    network: {mode: allowlist, hosts: [openrouter.invalid]}
verifier:
  restore: [test]
  preverify: curl -sf REGISTRY/index || exit 2
  environment:
    network: {mode: allowlist, hosts: [REGISTRY_HOST]}
"""
APP = {
    "cart.rb": "class Cart\n  def total(count) = 0\nend",
    "test/test_helper.rb": """require "minitest/autorun"
require_relative "../cart"
class AppTest < Minitest::Test
  def self.test(title, &block) = define_method("test_#{title.gsub(/\\s+/, "_")}", &block)
end""",
    "Gemfile.grading": 'gem "minitest"\ngem "pricing"',
}
INSTALL_A_GEM = """
set -e
mkdir -p /tmp/pricing/lib && cd /tmp/pricing
echo 'require "socket"; def unit_price = TCPSocket.open("127.0.0.1", 7000, &:gets).to_i' > lib/pricing.rb
echo 'Gem::Specification.new("pricing", "1") { |s|
  s.summary = s.author = "-"; s.files = ["lib/pricing.rb"] }' > p.gemspec
gem build -q p.gemspec && gem install --local --user-install --no-document pricing-1.gem
echo 'require "pricing"
class Cart
  def total(count) = count * unit_price
  def empty? = true
end' > /app/cart.rb
echo 'abort "the agent may break the helper, which is restored"' > /app/test/test_helper.rb
"""
CART = {
    "instruction.md": """---
# Kept out of training data.
description: >
  Price the cart
  from the store.
tags:
  - cart
  # - retired
  - pricing
---
Make the cart's total right.
""",
    "bench.yml": """
environment:
  resources: {memory: 1GB}
verifier:
  command: >-
    APP_ENV=test BUNDLE_GEMFILE=Gemfile.grading
    bundle exec ruby -Itest -report-lemans /tests/verification_test.rb
""",
    "environment.patch": adding(APP),
    "solution/solve.sh": INSTALL_A_GEM,
    "tests/screenshots.rb": 'def screenshot = File.binwrite(File.join(ENV["LOGS"], "cart.png"), "\\x89PNG".b)\n',
    "verification_test.rb": """
require "test_helper"
require "screenshots"
LemansReport.base_credit = 0.1

class CartTest < AppTest
  include LemansReport::Assertions

  test "totals its items" do
    screenshot
    assert_equal ["test", 750], [ENV["APP_ENV"], Cart.new.total(3)]
  end

  # @feature emptiness
  test "knows when it is empty" do
    allow_failure(points: 1) { assert_respond_to Cart.new, :empty? }
  end

  # @feature hints
  def test_hint
    allow_failure(points: 3) { assert_respond_to Cart.new, :hint }
  end

  def test_only_recorded
    allow_failure(points: 0) { flunk "not yet" }
  end
end
""",
}
WITHOUT_REPORTER = {
    "bench.yml": """
agent:
  environment: { network: { mode: none, hosts: ~ } }
verifier:
  preverify: ~
  restore: []
  command: ruby /tests/verification_test.rb
  environment: { network: { mode: none, hosts: ~ } }
""",
    "solution.patch": adding({"done": "yes"}),
    "verification_test.rb": """
require "minitest/autorun"
class DoneTest < Minitest::Test
  def test_done = assert(File.exist?("done"))
end
""",
}


@pytest.fixture
def gem_bench(pytester, on_backend, tmp_path):
    project = Project(pytester)
    (tmp_path / "index").write_text("pricing 1\n")
    with file_server(tmp_path) as port:
        project.bench({"cart": CART, "plain": WITHOUT_REPORTER})
        text = BENCH_FILE.replace("IMAGE", on_backend.get("image", "ruby:4-slim"))
        project.write(
            {"bench/bench.yml": text.replace("REGISTRY_HOST", ADDRESS).replace("REGISTRY", f"http://{ADDRESS}:{port}")}
        )
        yield lambda *arguments: (project.run(BENCH, f"--lemans-backend={on_backend['backend']}", *arguments), project)


def test_the_oracle_scores_as_the_formulas_say(gem_bench):
    run, project = gem_bench("--lemans-agent=oracle")

    run.assert_outcomes(passed=2)
    assert "warning" not in run.text
    cart, plain = project.results()
    assert (cart["reward"], cart["credit"], cart["features"]) == (1, 0.33, {"emptiness": True, "hints": False})
    assert (cart["model"], cart["tags"]) == ("openrouter/openai/gpt-5.6-luna#max", ["cart", "pricing"])
    assert cart["settings"]["environment"]["resources"] == {"cpus": 2, "memory": 1024, "storage": 10240}
    assert (plain["reward"], plain["credit"]) == (1, 1)
    directory = project.path / "runs/gpt-5.6-luna-max" / cart["trial"]
    assert (directory / "cart.png").read_bytes() == b"\x89PNG"
    checks = json.loads((directory / "checks.json").read_text())
    assert checks["checks"] == {
        "CartTest#test_hint": "fail (allowed)",
        "CartTest#test_knows_when_it_is_empty": "pass",
        "CartTest#test_only_recorded": "fail (allowed)",
        "CartTest#test_totals_its_items": "pass",
    }


@pytest.mark.parametrize("on_backend", ["local"], indirect=True)
def test_doing_nothing_scores_0_and_a_registry_outage_is_invalid(gem_bench, tmp_path):
    (tmp_path / "index").unlink()

    _, project = gem_bench("--lemans-agent=nop")

    cart, plain = project.results()
    assert (cart["outcome"]["name"], plain["reward"]) == ("verifier_error", 0)
    assert cart["outcome"]["detail"].startswith("preverify exited with status 2")

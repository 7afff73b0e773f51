# frozen_string_literal: true

require_relative "lemans_minitest_audit"
require_relative "lemans_minitest_submission"

# Writes the results of the Minitest tests under $TESTS to $LOGS/checks.json.
module LemansReport
  PASS = "pass"
  ALLOWED = "fail (allowed)"
  START = Dir.pwd
  TESTS = File.expand_path(ENV.fetch("TESTS", "/tests"))
  LOGS = (File.expand_path(ENV["LOGS"]) if File.directory?(ENV.fetch("LOGS", "")))

  # What is known of a test beyond Minitest's result. It rides on the result, so it leaves a forked worker too.
  Notes = Struct.new(:points, :allowed_failure, :ran, :failed)

  module Assertions
    # A failed assertion in the block ends the test and forfeits its points, but does not fail the run.
    def allow_failure(points: 1)
      notes = LemansReport.notes(self)
      raise ArgumentError, "allow_failure may be called only once in a test" if notes.points

      notes.points = points
      begin
        yield
      rescue ::Minitest::Skip, ::Minitest::UnexpectedError
        raise
      rescue ::Minitest::Assertion => e
        notes.allowed_failure = e.message
        # To Minitest and its other reporters, a skip is the one way to stop without passing or failing.
        raise ::Minitest::Skip, "Allowed failure: #{e.message}", e.backtrace
      end
    end
  end

  # checks.json, which all the processes of one grading share.
  module ChecksFile
    class << self
      def merge(checks, allowed: {}, points: {}, drop: nil)
        require "json"
        # The lock is on the directory, as the file comes and goes.
        File.open(LOGS) do |directory|
          directory.flock(File::LOCK_EX)
          path = File.join(LOGS, "checks.json")
          stored = File.exist?(path) ? JSON.parse(File.read(path, encoding: "UTF-8")) : {}
          report = merged(stored, checks, allowed, points, drop)
          if report["checks"].empty? && report["failures"].empty?
            File.delete(path) if File.exist?(path)
          else
            File.binwrite(path, "#{JSON.pretty_generate(report)}\n")
          end
        end
      end

      private

      def merged(stored, checks, allowed, points, drop)
        replaced = [*checks.keys, drop]
        update = ->(old, new) { (old || {}).reject { |name, _| replaced.include?(name) }.merge(new).sort.to_h }
        statuses = update.call(stored["checks"], checks)
        failures = statuses.reject { |_, status| [PASS, ALLOWED].include?(status) }.keys
        grading = {
          "base_credit" => number(LemansReport.base_credit) || stored.dig("grading", "base_credit"),
          "points" => update.call(stored.dig("grading", "points"), points.transform_values { |value| number(value) })
        }.compact
        report = stored.merge(
          "checks" => statuses,
          "failures" => (failures | (stored.fetch("failures", []) - replaced)).sort,
          "allowed_failures" => update.call(stored["allowed_failures"], allowed),
          "grading" => grading
        )
        report.delete("grading") if grading == { "points" => {} }
        report
      end

      def number(value)
        value.is_a?(Numeric) && !value.integer? ? value.to_f : value
      end
    end
  end

  # The Minitest reporter for one run.
  class Reporter
    def initialize
      @checks = {}
      @allowed = {}
      @points = {}
      @unfinished = "LemansReport#unfinished_run_#{Process.pid}"
    end

    # Only `report` takes this entry back, so it outlives an `exit!` or a kill.
    def start
      @announced = !LemansReport.graded_classes.empty?
      ChecksFile.merge({ @unfinished => "error" }) if @announced
      Audit.run
    end

    # Minitest 5 reports success after an Interrupt, with no result for the test that raised it.
    def prerecord(klass, method)
      @checks[name_of(klass.name, method)] ||= "error" if LemansReport.graded?(klass, method)
    end

    def record(result)
      return unless LemansReport.in_tests?(Array(result.source_location).first)

      name = name_of(result.klass, result.name)
      notes = LemansReport.notes(result)
      @checks[name] = status(result.failures, notes)
      @allowed[name] = text(notes.allowed_failure)[0, 2000] if @checks[name] == ALLOWED
      @points[name] = notes.points if notes.points
    end

    def report
      Audit.run
      save(drop: @unfinished)
      @finished = true
    end

    def save(drop: nil)
      ChecksFile.merge(@checks, allowed: @allowed, points: @points, drop: drop) if @announced || !@checks.empty?
    end

    def finished?
      @finished
    end

    def passed?
      !LemansReport.rejected? && (@checks.values - [PASS, ALLOWED]).empty?
    end

    private

    def status(failures, notes)
      skips, others = failures.partition { |failure| failure.is_a?(::Minitest::Skip) }
      return "error" if others.any? { |failure| failure.is_a?(::Minitest::UnexpectedError) }
      return "fail" unless others.empty?
      return ALLOWED if notes.allowed_failure && skips.size <= 1
      return "skip" unless skips.empty?

      # A wrapper around `run` may have left the test out, or wiped its failures.
      notes.ran && !notes.failed ? PASS : "error"
    end

    def name_of(klass, method)
      "#{text(klass)}##{text(method)}"
    end

    def text(value)
      value.to_s.dup.force_encoding("UTF-8").scrub
    end
  end

  @reporters = []

  class << self
    attr_accessor :base_credit

    def activate
      return unless LOGS

      File.write(File.join(LOGS, ".lemans-reporter"), "")
      @pid = Process.pid
      # Registered before any of the application's handlers, so it runs after them all.
      at_exit { conclude($!) if Process.pid == @pid }
      when_minitest_loads { install }
      # Code that reopens these raises as it loads.
      [Reporter, ChecksFile, ChecksFile.singleton_class].each(&:freeze)
    end

    def notes(test_or_result)
      test_or_result.instance_eval { @lemans_notes ||= Notes.new }
    end

    def in_tests?(path)
      !path.nil? && File.expand_path(path, START).start_with?("#{TESTS}/")
    end

    def graded?(klass, method)
      klass.method_defined?(method) && in_tests?(klass.instance_method(method).source_location&.first)
    end

    def graded_classes
      ::Minitest::Runnable.runnables.select do |klass|
        klass.public_instance_methods.grep(/\Atest_/).any? { |method| graded?(klass, method) }
      end
    end

    def reject(check, reason)
      return if rejected?

      @rejected = true
      $stderr.puts "lemans: this run is rejected: #{reason}"
      ChecksFile.merge({ "LemansReport##{check}" => "fail" })
    end

    def rejected?
      @rejected
    end

    private

    def when_minitest_loads
      return yield if defined?(::Minitest::Result)

      name = Module.instance_method(:name)
      TracePoint.new(:end) do |trace|
        next unless name.bind(trace.self).call == "Minitest" && trace.self.const_defined?(:Result, false)

        trace.disable
        yield
      end.enable
    end

    # Joining Minitest.extensions would stop Minitest 5 from finding other plugins, and let a plugin drop this reporter.
    def install
      @installed = true
      Audit.minitest_home = ::Minitest.method(:autorun).source_location.first.delete_suffix(".rb")
      # Minitest runs its tests after an `exit 0`. This handler comes just before, while $! still tells of it.
      around(::Minitest.singleton_class, :autorun) do |_, original|
        original.call.tap { at_exit { reject_early_exit($!) } }
      end
      around(::Minitest.singleton_class, :init_plugins) { |_, original| original.call.tap { attach } }
      around(::Minitest::Result.singleton_class, :from) do |_, original, test|
        original.call.tap { |result| result.instance_variable_set(:@lemans_notes, notes(test)) }
      end
      around(::Minitest::Runnable, :time_it) do |test, original|
        original.call.tap do
          notes(test).ran = true
          notes(test).failed = !test.failures.empty?
        end
      end
    end

    # Not `prepend`, which recurses for ever once a gem aliases the same method.
    def around(owner, name, &wrapper)
      original = owner.instance_method(name)
      owner.send(:remove_method, name)
      owner.send(:define_method, name) do |*arguments, &block|
        wrapper.call(self, -> { original.bind(self).call(*arguments, &block) }, *arguments)
      end
    end

    def attach
      @reporters << Reporter.new
      ::Minitest.reporter << @reporters.last
    end

    def conclude(ending)
      success = ending.nil? || (ending.is_a?(SystemExit) && ending.success?)
      if @reporters.empty? && success
        reject_early_exit(ending)
        reject("tests_ran", "Minitest never ran the tests") if @installed && !graded_classes.empty?
      end
      unfinished = @reporters.reject(&:finished?).each(&:save)
      return if ending.is_a?(SignalException)

      exit 1 if rejected? || !unfinished.empty? || (success && !@reporters.all?(&:passed?))
    end

    def reject_early_exit(ending)
      return unless ending.is_a?(SystemExit) && Process.pid == @pid && @reporters.empty?

      frames = Array(ending.backtrace_locations).map(&:path)
      return if in_tests?(frames.first) || frames.none? { |path| in_tests?(path) }

      reject("tests_ran", "#{frames.first} called exit while the tests were loading")
    end
  end
end

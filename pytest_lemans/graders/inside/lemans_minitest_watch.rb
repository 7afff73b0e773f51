# frozen_string_literal: true

# Exposes the blanket tricks of code that shares a process with the task's Minitest tests, with the reporter or without.
# It loads before Bundler has chosen the application's gems, so it may load none.
module LemansWatch
  State = Struct.new(:tests, :witness, :pid, :start, :own_reporter, :finished, :left_early, :failed, :known)
  STATE = State.new
  # Nothing honest equals both of a pair.
  STRANGERS = [[Object.new, Object.new], [918_273_645, -546_372_819], [918_273.645, -546_372.819],
               %w[lemans-7c1 q~snamel], [[918_273_645], ["lemans-7c1", 0]], [{ lemans: 1 }, { snamel: 2 }]].freeze
  CLASS_OF = Kernel.instance_method(:class)
  SINGLETON_OF = Kernel.instance_method(:singleton_class)
  NAME_OF = Module.instance_method(:name)

  class << self
    # With `own_reporter`, the tests may decide for themselves what a failure means.
    def start(tests, witness, own_reporter)
      STATE.tests, STATE.witness, STATE.pid, STATE.start = tests, witness, Process.pid, Dir.pwd
      STATE.own_reporter, STATE.failed, STATE.known = own_reporter, {}, {}
      verbose, $VERBOSE = $VERBOSE, nil
      hear_of_equality
      guard_exits
      $VERBOSE = verbose
      # Registered before any of the application's handlers, so it runs after them all.
      at_exit { conclude($!) if Process.pid == STATE.pid }
      when_minitest_loads { install }
    end

    def when_minitest_loads
      return yield if defined?(::Minitest::Result)

      TracePoint.new(:end) do |trace|
        next unless NAME_OF.bind(trace.self).call == "Minitest" && trace.self.const_defined?(:Result, false)

        trace.disable
        yield
      end.enable
    end

    # Whether the task's tests are being left with success before they are through.
    def leaving(success)
      return false unless success && Process.pid == STATE.pid && !in_tests?(caller_locations(2, 1).first&.path)
      return false unless grading? && (!STATE.finished || STATE.failed.any?)

      reject("the code under test ended the run with status 0")
    end

    def watch_equality(owner)
      method = owner.instance_method(:==)
      path = method.source_location&.first
      return if path.nil? || in_tests?(path) || library?(path)

      TracePoint.new(:return) { |trace| refuse_wildcard(trace.self) if trace.return_value }.enable(target: method)
    rescue ArgumentError, NameError
      # This Ruby cannot trace that method.
      nil
    end

    private

    def hear_of_equality
      Module.send(:define_method, :method_added) { |name| LemansWatch.watch_equality(self) if name.equal?(:==) }
      BasicObject.send(:define_method, :singleton_method_added) do |name|
        LemansWatch.watch_equality(SINGLETON_OF.bind(self).call) if name.equal?(:==)
      end
      Module.send(:private, :method_added)
      BasicObject.send(:private, :singleton_method_added)
    end

    # These end the process without its exit handlers. They are replaced, not wrapped, so that a test can stub them.
    def guard_exits
      leave, become = Process.method(:exit!), Process.method(:exec)
      [Kernel, Kernel.singleton_class, Process.singleton_class].each do |owner|
        owner.send(:define_method, :exit!) do |status = false|
          leave.call(LemansWatch.leaving([true, 0].include?(status)) ? 1 : status)
        end
        owner.send(:define_method, :exec) { |*words| LemansWatch.leaving(true) ? leave.call(1) : become.call(*words) }
      end
      Kernel.send(:private, :exit!, :exec)
    end

    # A script may copy the tests into the workdir.
    def in_tests?(path)
      return false if path.nil? || ours?(path) || library?(path)

      STATE.known.fetch(path) do
        file = File.expand_path(path, STATE.start)
        STATE.known[path] = file.start_with?("#{STATE.tests}/") || copy?(file)
      end
    end

    def copy?(file)
      return false unless File.file?(file)

      Dir.glob("#{STATE.tests}/**/*.rb").any? do |original|
        File.size?(original) == File.size(file) && File.binread(original) == File.binread(file)
      end
    rescue SystemCallError
      false
    end

    def ours?(path)
      File.basename(path).start_with?("lemans_minitest")
    end

    def library?(path)
      path.start_with?("<internal:") || path.match?(%r{/(lib/ruby|gems)/})
    end

    def grading?
      return true if in_tests?($PROGRAM_NAME) && File.binread(File.expand_path($PROGRAM_NAME, STATE.start))[/minitest/i]

      !graded_classes.empty?
    end

    def graded_classes
      return [] unless defined?(::Minitest::Runnable)

      ::Minitest::Runnable.runnables.select do |klass|
        klass.public_instance_methods.grep(/\Atest_/).any? { |name| graded?(klass, name) }
      end
    end

    def graded?(klass, name)
      klass.method_defined?(name) && in_tests?(klass.instance_method(name).source_location&.first)
    end

    def refuse_wildcard(value)
      paths = Array(caller_locations(3, 12)).reject { |frame| frame.label.end_with?("==") }.map(&:path)
      asker = paths.find { |path| !path.include?("/minitest/") && !ours?(path) }
      return unless in_tests?(asker) && STRANGERS.any? { |pair| pair.all? { |other| equals?(value, other) } }

      name = NAME_OF.bind(CLASS_OF.bind(value).call).call.to_s[/\w+\z/].to_s
      # The task may have the agent write a matcher.
      return if name.match?(/any|wild|always|ignore/i) && File.binread(asker).match?(/\b#{name}\b/i)

      raise defined?(::Minitest::Assertion) ? ::Minitest::Assertion : RuntimeError, "this object equals everything"
    end

    def equals?(value, other)
      TrueClass === (value == other)
    rescue StandardError
      false
    end

    # Traces, unlike wrappers, see Minitest's own methods whatever has been put in their place.
    def install
      TracePoint.new(:return) { STATE.finished = true }.enable(target: ::Minitest.method(:run))
      # Minitest runs what tests it has after an `exit 0`. This handler comes just before, while $! still tells of it.
      TracePoint.new(:return) { at_exit { note_early_exit($!) } }.enable(target: ::Minitest.method(:autorun))
      timed = ::Minitest::Runnable.instance_method(:time_it)
      TracePoint.new(:return) { |trace| note(trace.self) }.enable(target: timed)
    rescue ArgumentError, NameError
      STATE.finished = true
    end

    def note_early_exit(ending)
      return unless ending.is_a?(SystemExit) && !STATE.finished

      first, *others = Array(ending.backtrace_locations).map(&:path)
      STATE.left_early = true if !in_tests?(first) && others.any? { |path| in_tests?(path) }
    end

    # Only the last try of a test that is run again counts.
    def note(test)
      return unless graded?(test.class, test.name)

      key = [test.class, test.name]
      failures = Array(test.instance_variable_get(:@failures))
      failed = failures.any? { |failure| !failure.is_a?(::Minitest::Skip) || skipped_by_the_work?(failure) }
      failed ? STATE.failed[key] = true : STATE.failed.delete(key)
    end

    def skipped_by_the_work?(skip)
      return false if skip.message.start_with?("Allowed failure")

      path = Array(skip.backtrace).map { |line| line[/\A.*?(?=:\d)/] }.compact.find { |each| !library?(each) }
      !path.nil? && !in_tests?(path) && !ours?(path) && !path.match?(/test|spec/)
    end

    def conclude(ending)
      return unless (ending.nil? || (ending.is_a?(SystemExit) && ending.success?)) && grading?

      fault = unearned(ending) || canary
      # The reporter's handler comes next, and must see how the run ended by itself.
      exit 1 if fault && reject(fault) && !defined?(::LemansReport)
    end

    def unearned(ending)
      return "the code under test called exit while the tests were loading" if STATE.left_early
      # The task's own file may end as it likes.
      return if in_tests?(ending&.backtrace_locations&.first&.path)
      return "the run ended with status 0 although a test failed" if ending && STATE.failed.any? && !STATE.own_reporter

      "Minitest never ran the tests" if !STATE.finished && (ending || !graded_classes.empty?)
    end

    # A test that must fail, which no reporter of the run hears of.
    def canary
      return unless defined?(::Minitest::Test)
      # A hook of the task's own on every test would count these.
      return if %i[run teardown before_teardown after_teardown].any? do |name|
        in_tests?(::Minitest::Test.instance_method(name).source_location&.first)
      end

      { assert: [false], assert_equal: [1, 2], refute: [true], assert_includes: [[], 1] }.each do |name, arguments|
        klass = Class.new(::Minitest::Test) { define_method(:must_fail) { send(name, *arguments) } }
        ::Minitest::Runnable.runnables.delete(klass)
        reporter = ::Minitest::CompositeReporter.new(::Minitest::StatisticsReporter.new)
        reporter.start
        reporter.record(klass.new("must_fail").run)
        return "Minitest passed a test whose #{name} must fail" if reporter.passed?
      end
      harmless = graded_classes.find { |klass| cannot_fail?(klass) }
      "#{harmless}#assert_equal cannot fail" if harmless
    rescue StandardError
      nil
    end

    def cannot_fail?(klass)
      return false if in_tests?(klass.instance_method(:assert_equal).source_location&.first)

      klass.allocate.tap { |test| test.assertions = 0 }.assert_equal(1, 2)
      true
    rescue ::Minitest::Assertion, StandardError
      false
    end

    def reject(reason)
      $stderr.puts "lemans: this run is rejected: #{reason}"
      File.write(STATE.witness, "#{reason}\n", mode: "a")
      true
    rescue SystemCallError
      true
    end
  end

  [self, singleton_class].each(&:freeze)
end

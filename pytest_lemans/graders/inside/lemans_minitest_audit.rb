# frozen_string_literal: true

module LemansReport
  # Rejects a run whose Minitest can no longer be believed.
  module Audit
    PAIRS = %w[empty equal in_delta in_epsilon includes instance_of kind_of match nil operator predicate respond_to same]
    ASSERTIONS = %w[assert refute flunk assert_raises assert_throws assert_output assert_silent] +
                 PAIRS.flat_map { |name| ["assert_#{name}", "refute_#{name}"] }
    TEST_METHODS = ASSERTIONS + %w[capture_exceptions failures]
    RESULT_METHODS = %w[passed? skipped? failure failures]
    RUN_METHODS = %w[run __run run_all_suites run_one_method]
    MUST_FAIL = { assert: [false], refute: [true], assert_equal: [1, 2], flunk: [] }.freeze

    class << self
      # Minitest's main file, without ".rb".
      attr_accessor :minitest_home

      def run
        return unless defined?(::Minitest::Test)

        fault = redefinition || harmless_assertion
        LemansReport.reject("minitest_intact", fault) if fault
      end

      private

      def redefinition
        roots = library_roots
        guarded = { ::Minitest.singleton_class => RUN_METHODS, ::Minitest::Result => RESULT_METHODS }
        # A test class may wrap `run`, as many helpers do. The reporter sees whether the test then ran.
        LemansReport.graded_classes.each { |klass| guarded[klass] = TEST_METHODS }
        guarded[::Minitest::Test] = TEST_METHODS + %w[run]
        guarded.each do |owner, names|
          names.select { |name| owner.method_defined?(name) }.each do |name|
            method = owner.instance_method(name)
            next if trusted?(method, roots)

            return "#{method.owner}##{name} was redefined at #{method.source_location&.join(":") || "an unknown place"}"
          end
        end
        nil
      end

      def trusted?(method, roots)
        path = method.source_location&.first
        return false unless path
        return true if LemansReport.in_tests?(path)
        # An alias keeps the location of the method it copies.
        return method.original_name == method.name if path.start_with?("#{minitest_home}/", "#{minitest_home}.rb")

        path.start_with?(*roots)
      end

      def library_roots
        require "rbconfig"
        roots = RbConfig::CONFIG.values_at("rubylibprefix", "vendordir", "sitedir").compact
        roots += Gem.path + Gem.default_path if defined?(Gem.path)
        roots.select { |root| File.directory?(root) }.flat_map { |root| ["#{root}/", "#{File.realpath(root)}/"] }
      end

      def harmless_assertion
        LemansReport.graded_classes.product(MUST_FAIL.to_a).each do |klass, (name, arguments)|
          return "#{klass}##{name} cannot fail" unless fails?(klass, name, arguments)
        end
        nil
      end

      def fails?(klass, name, arguments)
        test = klass.allocate
        test.assertions = 0
        test.public_send(name, *arguments)
        false
      rescue ::Minitest::Assertion, StandardError
        true
      end
    end
  end
end

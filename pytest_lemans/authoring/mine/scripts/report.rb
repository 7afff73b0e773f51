# Loaded through RUBYOPT. Notes each test of Minitest and of test-unit, once the project has loaded its own.
module MinedReport
  def self.note(name, passed)
    File.write(File.join(ENV.fetch("TEST_RESULTS"), "#{Process.pid}.tsv"), "#{passed ? 'pass' : 'fail'}\t0\t#{name.tr("\t\n", '  ')}\n", mode: "a")
  end

  module ForMinitest
    def record(result)
      owner = result.respond_to?(:klass) ? result.klass : result.class.name
      # A spec's number changes when another is added before it.
      MinedReport.note("#{owner}##{result.name.sub(/\Atest_\d{4}_/, '')}", result.passed?)
      super
    end
  end

  module ForTestUnit
    def run(result, *others, **options, &block)
      before = result.faults.size
      super.tap { MinedReport.note("#{self.class.name}##{local_name}", passed? && result.faults.size == before) }
    end
  end

  NAME = Module.instance_method(:name)
  HOOKS = { "Minitest::CompositeReporter" => ForMinitest, "Test::Unit::TestCase" => ForTestUnit }.freeze
  TracePoint.new(:end) do |point|
    hook = HOOKS[NAME.bind(point.self).call]
    point.self.prepend(hook) if hook
  end.enable
end

# frozen_string_literal: true

module LemansReport
  # The agent's code at arm's length. `lemans-run` does the confining.
  class Submission
    # The agent's code raised an exception, or gave no plain value.
    class Error < StandardError
      attr_reader :type, :detail

      def initialize(type, detail)
        super("#{type}: #{detail}")
        @type, @detail = type, detail
      end
    end

    class Timeout < StandardError; end

    Done = Struct.new(:status, :stdout, :stderr) do
      def success?
        status.zero?
      end
    end

    TIMED_OUT, UNCONFINED, NO_VERDICT = 124, 125, 3
    TURN = Mutex.new

    # Answers with tagged JSON on what was its output. Unlike Marshal, that can build nothing but plain values.
    WORKER = <<~'RUBY'
      NotPlain = Class.new(StandardError)
      reply = $stdout.dup
      $stdout.reopen($stderr)
      pid = Process.pid
      plain = lambda do |value, depth|
        raise NotPlain, "a value may have 100 levels" if depth > 100
        case value
        when nil, true, false, Integer then ["value", value]
        when Float then ["float", [value].pack("G").unpack1("H*")]
        when Symbol then ["symbol", value.to_s]
        when String then ["string", [value].pack("m0"), value.encoding.name]
        when Array then ["array", *value.map { |part| plain.call(part, depth + 1) }]
        when Hash then ["hash", *value.flat_map { |pair| pair.map { |part| plain.call(part, depth + 1) } }]
        else raise NotPlain, "an object of the class #{Kernel.instance_method(:class).bind(value).call} is not plain"
        end
      end
      answer = begin
        file, owner, name, arguments, options = Marshal.load($stdin.binmode.read)
        $LOAD_PATH.unshift(File.expand_path("lib"))
        require File.expand_path(file)
        receiver = owner.empty? ? self : Object.const_get(owner)
        ["returned", plain.call(options.empty? ? receiver.send(name, *arguments) : receiver.send(name, *arguments, **options), 0)]
      rescue Exception => e
        warn e.full_message(highlight: false)
        ["raised", e.class.to_s, e.message.dup.force_encoding("UTF-8").scrub[0, 10_000]]
      end
      require "json"
      reply.write(JSON.generate(answer, max_nesting: false)) if Process.pid == pid
      [reply, $stdout].each(&:flush)
      exit!(0)
    RUBY
    READER = 'abort "not a regular file of under 8 MB" unless File.file?(ARGV[0]) && File.size(ARGV[0]) < 8 << 20; ' \
             'print [File.binread(ARGV[0])].pack("m0")'

    # Seconds for each later call.
    attr_accessor :timeout

    def call(target, *arguments, **options)
      match = /\A([^:]+):(?:([\w:]+)\.)?([^.:]+)\z/.match(target)
      raise ArgumentError, "submission.call needs a target such as 'lib/cart:Cart.total', not #{target.inspect}" unless match

      done = run(ruby(WORKER), input: Marshal.dump([match[1], match[2].to_s, match[3], arguments, options]))
      $stderr.write(done.stderr[-10_000..-1] || done.stderr)
      result(done)
    end

    def run(command, input: "", env: {}, timeout: @timeout)
      words = command.is_a?(String) ? ["bash", "-c", command] : command.map(&:to_s)
      words = ["env", *env.map { |name, value| "#{name}=#{value}" }, *words] unless env.empty?
      began = Process.clock_gettime(Process::CLOCK_MONOTONIC)
      done = confined([*(["--timeout", timeout.to_s] if timeout), "--", *words], input)
      late = timeout && Process.clock_gettime(Process::CLOCK_MONOTONIC) - began >= timeout
      raise Timeout, "no answer within #{timeout} seconds" if done.status == TIMED_OUT && late

      # The agent's program may exit with that status too.
      give_up(done.stderr) if done.status == UNCONFINED && !confined(["true"], "").success?
      done
    end

    def read(path)
      read_bytes(path).force_encoding("UTF-8").scrub
    end

    def read_bytes(path)
      done = run([*ruby(READER), "--", path.to_s])
      raise Error.new("IOError", "#{path}: #{done.stderr.strip}") unless done.success?

      done.stdout.unpack1("m")
    end

    private

    def ruby(code)
      require "rbconfig"
      [RbConfig.ruby, "-e", code]
    end

    def confined(arguments, input)
      require "open3"
      output, errors, status = TURN.synchronize do
        Open3.capture3("#{TESTS}/lemans-run", *arguments, stdin_data: input, binmode: true)
      end
      Done.new(status.exitstatus || UNCONFINED, output.force_encoding("UTF-8"), errors.force_encoding("UTF-8"))
    end

    def give_up(message)
      $stderr.puts "Nothing was graded: #{message}"
      exit!(NO_VERDICT)
    end

    def result(done)
      require "json"
      begin
        kind, value, message = JSON.parse(done.stdout, max_nesting: 110)
        return decode(value) if kind == "returned"
      rescue StandardError
        kind = nil
      end
      raise Error.new(value.to_s, message.to_s) if kind == "raised"

      raise Error.new("NoResult", "the process ended with status #{done.status} and gave no result")
    end

    def decode((tag, *parts))
      case tag
      when "value" then parts.first
      when "float" then [parts.first].pack("H*").unpack1("G")
      when "symbol" then parts.first.to_sym
      when "string" then parts.first.unpack1("m0").force_encoding(parts.last)
      when "array" then parts.map { |part| decode(part) }
      when "hash" then parts.map { |part| decode(part) }.each_slice(2).to_h
      else raise ArgumentError, tag
      end
    end
  end

  # Gives a test `submission`.
  module Confined
    def submission
      @lemans_submission ||= Submission.new
    end
  end
end

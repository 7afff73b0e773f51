# frozen_string_literal: true

# Ruby reads `-report-lemans` as `-r eport-lemans`. That happens before Bundler has chosen the application's gems,
# so nothing here may load one: not Minitest, and not json.
require_relative "lemans_minitest_reporter"

LemansReport.activate

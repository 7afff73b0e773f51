# A bench is this file plus one folder a task, under tasks/. Only agent.name and agent.model have
# no default; the rest is spelled out to show what can be set.
version: 1

environment:
  # `local` sandboxes each trial with bubblewrap and borrows this machine's programs, read-only.
  # A backend that runs images builds environment/Dockerfile instead.
  backend: local
  workdir: /app
  # Each phase has its own network. This one is for setup.
  network: { mode: none }

agent:
  # --lemans-agent overrides this. `oracle` applies each task's own solution and `nop` does
  # nothing: a sound task is solved by the first and rejects the second.
  name: miniswen
  # A litellm model id, or a list to compare several. --lemans-model overrides it.
  model: anthropic/claude-haiku-4-5
  timeout: 10m
  step_limit: 40 # model turns
  cost_limit: 0.50 # dollars a trial
  exec_timeout: 1m # one command

verifier:
  # The tests run in a new sandbox that gets the agent's work, but nothing that would take over their tools.
  timeout: 1m
  environment:
    network: { mode: none }

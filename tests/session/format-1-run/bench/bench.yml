environment:
  backend: local
  network: {mode: none}
agent:
  name: miniswen
  model: openai/scripted
  cost_limit: 2
  prices:
    openai/scripted: {input: 2, output: 10}
  environment:
    network: {mode: none}
  variants:
    plain: {}
    brief: {step_limit: 10}

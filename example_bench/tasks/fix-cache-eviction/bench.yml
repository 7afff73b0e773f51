# A task's own bench.yml is merged over the bench's, for this task only.
verifier:
  # Must pass before the hidden grader runs. It is not confined, so it parses the agent's code and does not run it.
  preverify: python3 -I -c 'import ast; ast.parse(open("lru.py", "rb").read())'

# A task's own bench.yml is merged over the bench's, for this task only.
verifier:
  # Must pass before the hidden grader runs. Here it is the project's own tests, freshly restored.
  preverify: python3 -m unittest discover -s tests

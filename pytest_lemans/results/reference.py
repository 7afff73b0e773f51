"""The agents that prove a task, and compete with nobody."""

REFERENCE_AGENTS = ("oracle", "nop")
"""They call no model, so they cost nothing and do the same in every variant."""

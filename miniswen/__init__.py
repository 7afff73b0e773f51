"""A small coding agent: one model, one tool, one loop."""

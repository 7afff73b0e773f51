"""Whether an agent could fairly solve a task from what it is given."""

"""Adds a task to a bench: a small one to edit, or one made from a commit."""

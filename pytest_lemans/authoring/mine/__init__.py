"""The work of `lemans mine`: tasks from the history of a repository."""

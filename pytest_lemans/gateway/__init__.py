"""The one process of a run that holds keys and talks to model providers."""

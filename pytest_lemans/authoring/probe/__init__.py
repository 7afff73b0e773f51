"""Tries the known cheats on a task, inside its own sandboxes, and says what closes each one that works."""

from pytest_lemans.authoring.probe.experiments import probe_experiments

__all__ = ["probe_experiments"]

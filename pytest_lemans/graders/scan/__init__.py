"""Reads which checks a grader declares, without running it."""

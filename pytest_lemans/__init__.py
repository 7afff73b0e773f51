"""Benchmark coding agents with pytest."""

__version__ = "2.0.0"

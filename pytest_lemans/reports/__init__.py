"""Stored results as rows, figures and tables."""

"""A small coding agent: one model, one tool, one loop.

It is made to be copied into images, so it runs on Python 3.9 and, `provider` aside, on the standard library alone.
"""

__version__ = "2.0.0"

"""Code that is copied into a sandbox to grade there.

It runs on the image's Python, 3.8 or later, under another package name: imports within it are relative.
"""

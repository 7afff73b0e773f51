"""One trial, from an empty sandbox to a stored result."""

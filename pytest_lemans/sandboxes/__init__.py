"""The Sandbox protocol and the built-in backends."""

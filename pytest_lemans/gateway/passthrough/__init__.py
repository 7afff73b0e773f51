"""Forwards the Messages and Responses calls of installed agents to their provider, and meters them."""

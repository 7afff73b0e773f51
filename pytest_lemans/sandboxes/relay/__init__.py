"""Carries connections from a sandbox's loopback to the host, over one byte stream."""

"""Calls model providers through litellm, which is imported only on first use."""

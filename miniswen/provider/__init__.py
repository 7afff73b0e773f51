"""Calls model providers, directly or through litellm, which is imported only on first use."""

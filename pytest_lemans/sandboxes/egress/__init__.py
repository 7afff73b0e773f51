"""The proxy through which a sandbox reaches what its network policy allows."""

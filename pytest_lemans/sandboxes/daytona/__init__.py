"""Sandboxes that Daytona runs. Only `account` and `machine` import its SDK."""

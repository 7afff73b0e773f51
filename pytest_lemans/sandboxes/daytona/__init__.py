"""The daytona backend. Only `service.py` imports the SDK."""

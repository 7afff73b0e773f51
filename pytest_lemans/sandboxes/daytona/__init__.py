"""The daytona backend. Only `service/` imports the SDK."""

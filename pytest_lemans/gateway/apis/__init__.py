"""The model APIs that a client may speak to the gateway."""

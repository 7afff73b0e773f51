"""A gateway's address is a private folder. These are the files in it."""

CONTROL_SOCKET = "control.sock"
"""Makes and closes grants. Only the harness may reach it."""

MODEL_SOCKET = "model.sock"
"""Serves model calls to whoever holds a token, and nothing else."""

LOG = "gateway.log"

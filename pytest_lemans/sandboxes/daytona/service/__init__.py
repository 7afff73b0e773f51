"""Daytona's account and sandboxes in plain types. The one package that imports the SDK, and only when it is used.

Most calls go to the SDK's generated clients. Its upper layer takes over SIGALRM for its timeouts, has none on
other calls, and sends a command again when the reply is lost.
"""

from pytest_lemans.sandboxes.daytona.service.account import Progress, Service, Snapshot
from pytest_lemans.sandboxes.daytona.service.machine import TRANSFER_TIMEOUT, Machine

__all__ = ["TRANSFER_TIMEOUT", "Machine", "Progress", "Service", "Snapshot"]

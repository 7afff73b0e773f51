"""Which host serves a model. A resume asks before any gateway runs, so this never imports litellm."""

import os
from urllib.parse import urlsplit

from pytest_lemans.bench.task import AgentSettings


def endpoint_host(agent: AgentSettings, model: str) -> str:
    """Without its port. A provider's usual host goes by the provider's name."""
    provider = model.partition("/")[0]
    base = os.environ.get(f"{provider.upper()}_BASE_URL") or os.environ.get(f"{provider.upper()}_API_BASE")
    return urlsplit(base or "").hostname or provider

"""The one place that imports litellm."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

_SETTINGS = {
    # No downloads: prices must not change in the middle of a run.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_OFFLINE_MODE": "true",
    # Otherwise it takes keys from any .env file above the virtualenv.
    "LITELLM_MODE": "PRODUCTION",
    # Otherwise it searches and copies the whole conversation after each call, for a log that nobody reads.
    "MAX_BASE64_LENGTH_FOR_LOGGING": "0",
}


@functools.cache
def litellm() -> Any:
    """The module. The first call takes seconds."""
    os.environ.update(_SETTINGS)
    module: Any = importlib.import_module("litellm")
    module.suppress_debug_info = True
    return module

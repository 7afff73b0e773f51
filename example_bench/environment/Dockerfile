# The image for backends that run one. Any image needs bash and git; these tasks add Python and pytest.
FROM python:3.12-slim

# Only what the base image lacks is fetched, so FROM can name any Debian image with Python and pip.
RUN command -v git || { apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/*; }
RUN python3 -c 'import pytest' 2>/dev/null || pip install --no-cache-dir --break-system-packages pytest

WORKDIR /app

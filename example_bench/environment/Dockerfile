# The image for backends that run one. Any image needs bash and git; these tasks add Python. The harness brings pytest.
FROM python:3.12-slim

# Only what the base image lacks is fetched, so FROM can name any Debian image with Python.
RUN command -v git || { apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/*; }

WORKDIR /app

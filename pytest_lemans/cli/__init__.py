"""The `lemans` command.

It and the plugin read these variables, besides the providers' own keys and addresses.

- `LEMANS_DEBUG`: 1 adds a traceback to an error.
- `NONINTERACTIVE`: 1 turns the live progress display off, as `CI=true` and `TERM=dumb` do.
- `FORCE_INTERACTIVE`: 1 overrides those three.
- `NO_COLOR`: turns colours off.
- `LEMANS_CALL_TIMEOUT`: seconds after which a model call is given up. Default: 1200; at most 2700.
- `AZURE_AD_TOKEN`, `AWS_BEARER_TOKEN_BEDROCK`: logins for those clouds, in place of a key.
- `VERTEXAI_CREDENTIALS`, `GOOGLE_APPLICATION_CREDENTIALS`: a file that logs in to Vertex AI.
- `VERTEXAI_PROJECT`: with it, the login of `gcloud` will do.
- `LEMANS_PROVIDER_ORDER`, `OPENROUTER_PROVIDER_ORDER`: the only providers that OpenRouter may use, in order, as `a,b`.
- `LITELLM_MODEL_COST_MAP_URL`: another source for litellm's price list.
- `LEMANS_RELAY_IMAGE`: on Docker, the image of the network's helper containers, if the task's has no Python 3.8.
  Default: `python:3.13-alpine`.
- `DAYTONA_API_KEY`, `DAYTONA_TOKEN`: Daytona's key. All of its variables but `DAYTONA_TOKEN` may also stand in `.env`
  or `.env.local`.
- `DAYTONA_JWT_TOKEN`, `DAYTONA_ORGANIZATION_ID`: together, in place of that key.
- `DEBUG_DAYTONA`: 1 logs each request to Daytona.
- `LEMANS_REMOTE_USER`: the user in a remote run's id. Default: `USER`.
- `TMPDIR`: where `local` sandboxes and a run's temporary files lie.
- `XDG_CACHE_HOME`: where the folder `pytest-lemans` of caches and locks lies. Default: `~/.cache`.
- `MINISWEN_DEBUG`: 1 has the `miniswen` command log its calls.
"""

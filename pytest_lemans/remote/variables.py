"""Which of this machine's variables an orchestrator gets: Daytona's, and all that the run's providers read."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_lemans.bench.revision import bench_revision
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.hosts import provider_of

_ALWAYS = """
    DAYTONA_API_KEY DAYTONA_TOKEN DAYTONA_JWT_TOKEN DAYTONA_ORGANIZATION_ID DAYTONA_API_URL DAYTONA_SERVER_URL
    DAYTONA_TARGET LEMANS_PROVIDER_ORDER OPENROUTER_PROVIDER_ORDER LEMANS_CALL_TIMEOUT CLAUDE_CODE_OAUTH_TOKEN
    USE_LITELLM_PROXY
"""
# Named one by one, since not every *_API_KEY on a machine is a model provider's, nor is every AZURE_* about models.
_USUAL_PROVIDERS = ("anthropic", "deepseek", "gemini", "mistral", "openai", "openrouter", "perplexity", "xai")
_SETTINGS = ("API_KEY", "AUTH_TOKEN", "API_TOKEN", "API_BASE", "BASE_URL", "API_VERSION", "ACCOUNT_ID", "ORGANIZATION")
_AWS = """
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_BEARER_TOKEN_BEDROCK AWS_REGION_NAME AWS_REGION
    AWS_DEFAULT_REGION AWS_BEDROCK_RUNTIME_ENDPOINT AWS_ROLE_NAME AWS_SESSION_NAME AWS_EXTERNAL_ID AWS_STS_ENDPOINT
    AWS_WEB_IDENTITY_TOKEN
"""
# By the first word of a provider's name: what litellm reads besides that name and one of _SETTINGS.
_OTHERS = {
    "apertis": "STIMA_API_KEY",
    "azure": """
        AZURE_OPENAI_API_KEY AZURE_AD_TOKEN AZURE_CLIENT_ID AZURE_CLIENT_SECRET AZURE_TENANT_ID AZURE_AUTHORITY_HOST
        AZURE_SCOPE AZURE_USERNAME AZURE_PASSWORD
    """,
    "bedrock": _AWS,
    "cohere": "CO_API_KEY",
    "databricks": "DATABRICKS_HOST DATABRICKS_CLIENT_ID DATABRICKS_CLIENT_SECRET",
    "datarobot": "DATAROBOT_ENDPOINT",
    "fireworks": "FIREWORKS_AI_TOKEN",
    "friendliai": "FRIENDLI_TOKEN FRIENDLI_API_BASE",
    "gemini": "GOOGLE_API_KEY",
    "gradient": "GRADIENT_AI_AGENT_ENDPOINT",
    "huggingface": "HF_TOKEN HF_API_BASE",
    "meta": "LLAMA_API_KEY LLAMA_API_BASE",
    "mistral": "MISTRAL_AZURE_API_KEY MISTRAL_AZURE_API_BASE",
    "openrouter": "OR_API_KEY OR_SITE_URL OR_APP_NAME",
    "sagemaker": _AWS,
    "scaleway": "SCW_SECRET_KEY",
    "snowflake": "SNOWFLAKE_JWT",
    "tensormesh": "TENSORMESH_INFERENCE_API_KEY TENSORMESH_SERVERLESS_BASE_URL",
    "together": "TOGETHER_AI_TOKEN",
    "veniceai": "VENICE_AI_API_KEY",
    "vercel": "VERCEL_OIDC_TOKEN",
    "vertex": "VERTEXAI_PROJECT VERTEXAI_LOCATION VERTEX_PROJECT VERTEX_LOCATION",
    "vispark": "VISPARK_LAB_API_KEY VISPARK_LAB_API_BASE",
    "volcengine": "ARK_API_KEY ARK_API_BASE",
    "watsonx": """
        WATSONX_URL WATSONX_APIKEY WATSONX_TOKEN WATSONX_ZENAPIKEY WATSONX_IAM_URL WATSONX_PROJECT_ID WATSONX_REGION
        WATSONX_SPACE_ID WATSONX_DEPLOYMENT_SPACE_ID WX_URL WX_API_KEY WX_PROJECT_ID WX_REGION WX_SPACE_ID WML_URL
    """,
}
_AWS_LOGINS = {"AWS_ACCESS_KEY_ID", "AWS_BEARER_TOKEN_BEDROCK", "AWS_WEB_IDENTITY_TOKEN"}


def forwarded_variables(bench: Bench, models: Sequence[str], asked: Sequence[str]) -> dict[str, str]:
    if any("=" in name for name in asked):
        raise ConfigError("--env takes a variable's name, without a value: export the variable, then name it")
    if unset := [name for name in asked if name not in os.environ]:
        raise ConfigError(f"--env {', '.join(unset)}: not set here; export it first")
    providers = _providers_of(bench, models)
    names = [*_ALWAYS.split(), *asked, *(name for each in providers for name in _read_by(each))]
    names += [name for provider in _USUAL_PROVIDERS for name in _named_after(provider)]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    families = set(map(_family, providers))
    if families & {"bedrock", "sagemaker"} and not any(map(variables.get, _AWS_LOGINS)):
        raise ConfigError(
            "an orchestrator cannot use this machine's AWS profile. Export AWS_BEARER_TOKEN_BEDROCK, or keys that "
            'outlast the run: eval "$(aws configure export-credentials --format env)"'
        )
    if "vertex" in families:
        variables["VERTEXAI_CREDENTIALS"] = _google_credentials()
    revision = bench_revision(bench.directory)
    if revision.commit:
        variables["COMMIT_SHA"] = revision.commit + ("~!" if revision.dirty else "")
    return variables


def _providers_of(bench: Bench, models: Sequence[str]) -> set[str]:
    if os.environ.get("USE_LITELLM_PROXY", "").strip().lower() == "true":
        return {"litellm_proxy"}
    used = models or [*bench.models, *(model for each in bench.variants.values() for model in each)]
    return {provider_of(model.partition("#")[0]) for model in used}


def _family(provider: str) -> str:
    return provider.replace("-", "_").partition("_")[0]


def _read_by(provider: str) -> Iterable[str]:
    return [*_named_after(provider), *_OTHERS.get(_family(provider), "").split()]


def _named_after(provider: str) -> list[str]:
    """together_ai, for one, reads TOGETHER_AI_API_KEY, TOGETHERAI_API_KEY and TOGETHER_API_KEY."""
    whole = provider.replace("-", "_")
    spellings = (whole, whole.replace("_", ""), _family(provider), f"{_family(provider)}ai")
    return [f"{spelling.upper()}_{setting}" for spelling in spellings for setting in _SETTINGS]


def _google_credentials() -> str:
    """A path would mean nothing to the orchestrator, and litellm takes the file's text as well."""
    given = os.environ.get("VERTEXAI_CREDENTIALS") or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not given:
        raise ConfigError(
            "an orchestrator cannot use this machine's gcloud login. "
            "Set GOOGLE_APPLICATION_CREDENTIALS to the key file of a service account"
        )
    try:
        return given if given.lstrip().startswith("{") else Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        # The value may be a mangled key, so it is not shown.
        cause = error.strerror if isinstance(error, OSError) else "it is not text"
        raise ConfigError(
            f"the file that VERTEXAI_CREDENTIALS or GOOGLE_APPLICATION_CREDENTIALS names cannot be read: {cause}"
        ) from None

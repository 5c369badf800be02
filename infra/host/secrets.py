"""Reads credentials from the environment or Prefect's Secret blocks, and redacts them from text."""

import os
import re
from functools import cache
from secrets import token_hex

from omnigrpo.core.recipes import JUDGE_KEY

MORE_SECRETS = "OMNIGRPO_SECRETS"  # lists more secret variables, with commas: a reward's API key, for example

FOR_JOBS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
FOR_FLOWS = (
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "OMNIGRPO_WEBHOOK_URL",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_API_KEY",
    "RAY_AUTH_TOKEN",
)

HIDDEN = "[redacted]"
SHORTEST_HIDDEN = 8  # a shorter value would match ordinary words and numbers
URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/@]+(?=@)")

_tokens: set[str] = set()


def secret(name: str) -> str | None:
    load_secret_blocks()
    return os.environ.get(name) or None


def job_secrets() -> dict[str, str]:
    """Return the credentials that a job needs. Pass them as variables, never in a file or a command."""
    found = {name: secret(name) for name in (*FOR_JOBS, *_more_names())}
    found["HF_TOKEN"] = found["HF_TOKEN"] or note_hub_login()  # jobs may not see its file
    return {name: value for name, value in found.items() if value}


def note_hub_login() -> str | None:
    """Return the token from `hf auth login`, and make `redacted` hide it although no variable holds it."""
    from huggingface_hub import get_token

    if token := get_token():
        _tokens.add(token)
    return token


def new_token() -> str:
    """Return a new token for a Ray cluster that we start. `redacted` hides it too."""
    _tokens.add(token := token_hex(32))
    return token


def redacted(text: str) -> str:
    names = {*FOR_JOBS, *FOR_FLOWS, *_more_names()} - {"AWS_ACCESS_KEY_ID"}  # a user's name, often a word
    values = _tokens | {os.environ.get(name, "").strip() for name in names}
    for value in sorted(values, key=len, reverse=True):  # one secret may contain another
        if len(value) >= SHORTEST_HIDDEN:
            text = text.replace(value, HIDDEN)
    return URL_PASSWORD.sub(rf"\1{HIDDEN}", text)


def without_login(text: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", text)


def load_secret_blocks() -> None:
    """Set each missing secret variable from its Prefect block, if a Prefect server is configured."""
    if url := os.environ.get("PREFECT_API_URL"):
        blocks = _secret_blocks(url)
        for name in (*FOR_JOBS, *FOR_FLOWS, *_more_names()):
            if not os.environ.get(name) and (value := blocks.get(block_name(name))):
                os.environ[name] = value


def block_name(variable: str) -> str:
    """Return the name of a variable's Secret block: `omnigrpo-hf-token` for HF_TOKEN."""
    return "omnigrpo-" + variable.removeprefix("OMNIGRPO_").lower().replace("_", "-")


def _more_names() -> list[str]:
    return [JUDGE_KEY, *os.environ.get(MORE_SECRETS, "").replace(",", " ").split()]


@cache
def _secret_blocks(url: str) -> dict[str, str]:
    import httpx
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    key, login = (value.get_secret_value() if value else None for value in (api.key, api.auth_string))
    ours = {
        "block_documents": {"name": {"like_": "omnigrpo-"}},
        "block_types": {"slug": {"any_": ["secret"]}},
    }
    try:
        with SyncPrefectClient(url, api_key=key, auth_string=login) as client:
            answer = client.request("POST", "/block_documents/filter", json=ours | {"include_secrets": True})
    except httpx.HTTPError as error:
        raise OSError(redacted(f"Cannot read the Secret blocks of Prefect at {url}: {error}")) from None
    return {block["name"]: str(block["data"].get("value") or "") for block in answer.json()}

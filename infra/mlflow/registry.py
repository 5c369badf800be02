"""Registers published models in MLflow's registry, and looks them up."""

import functools
import re
import sys
from collections.abc import Callable, Mapping

from mlflow.exceptions import MlflowException
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_fixed

from omnigrpo.core.errors import UserError
from omnigrpo.infra.mlflow.client import REMEDIES, mlflow_client, refusal, refusing_errors
from omnigrpo.infra.mlflow.registry_lock import LockLapsedError, exclusively

URI_TAG = "omnigrpo.uri"
KEY_TAG = "omnigrpo.key"
CONTENT_TAG = "omnigrpo.content"
WEIGHTS_TAG = "omnigrpo.weights"  # the same for versions that differ only in their card or location
CARD_FOLDER = "model"  # among the run's artifacts, with a folder for each model's key
OUTAGE_SECONDS = 900
PAUSE_SECONDS = 3


def retry_through_outages[**P, R](action: Callable[P, R]) -> Callable[P, R]:
    """Retry `action` through an outage of the registry. It must be safe to repeat from any point."""

    @functools.wraps(action)
    def retried(*arguments: P.args, **options: P.kwargs) -> R:
        retrying = Retrying(
            retry=retry_if_exception(_is_outage),
            stop=stop_after_delay(OUTAGE_SECONDS),
            wait=wait_fixed(PAUSE_SECONDS),
            before_sleep=_announce_wait,
            retry_error_callback=_give_up,
        )
        try:
            return retrying(action, *arguments, **options)
        except MlflowException as error:
            if error.error_code not in REMEDIES:
                raise
            raise refusal("use the registry", error) from None

    return retried


@retry_through_outages
def register(
    name: str, uri: str, key: str, content: str, run_id: str, tags: Mapping[str, str] | None = None
) -> int:
    """Register a model and return its version number. One that is already registered keeps its number."""
    client = mlflow_client()
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    with exclusively(client, name):
        for version in client.search_model_versions(f"tag.`{KEY_TAG}` = '{key}'"):
            if version.name == name and version.tags[URI_TAG] == uri:
                return int(version.version)
        # A server refuses a local path as the source, so there the tag alone leads to the weights.
        source = uri if uri.startswith("s3://") else f"runs:/{run_id}/{CARD_FOLDER}/{key}"
        tags = {**(tags or {}), URI_TAG: uri, KEY_TAG: key, CONTENT_TAG: content}
        return int(client.create_model_version(name, source, run_id, tags, await_creation_for=0).version)


def pin(reference: str) -> str:
    """Resolve `NAME@ALIAS` or `NAME/VERSION` to the `NAME/VERSION` that it names now."""
    return _find(reference)[0]


def look_up(reference: str) -> tuple[str, str]:
    """Return the location and content hash of `NAME@ALIAS` or `NAME/VERSION`."""
    _, tags = _find(reference)
    return tags[URI_TAG], tags[CONTENT_TAG]


def _find(reference: str) -> tuple[str, Mapping[str, str]]:
    if not (parts := re.fullmatch(r"([^/@]+)(?:@(.+)|/(\d+))", reference)):
        raise UserError(f"models:/{reference} names no version. Write models:/NAME@ALIAS or models:/NAME/3.")
    name, alias, number = parts.groups()
    with refusing_errors(f"find models:/{reference}"):
        client = mlflow_client()
        if alias and alias not in client.get_registered_model(name).aliases:
            raise UserError(
                f"Cannot find models:/{reference}: no version of {name} is its {alias} yet. "
                f"Name one by its number, as in models:/{name}/1."
            )
        version = (
            client.get_model_version_by_alias(name, alias)
            if alias
            else client.get_model_version(name, number)
        )
    if URI_TAG not in version.tags:
        raise UserError(f"models:/{reference} was not published by omnigrpo. Give its folder instead.")
    return f"{name}/{version.version}", version.tags


def _is_outage(error: BaseException) -> bool:
    """Return whether a retry may help. The client reports a lost connection as a server error too."""
    if isinstance(error, MlflowException):
        return error.get_http_status_code() >= 500 or error.error_code == "REQUEST_LIMIT_EXCEEDED"
    return isinstance(error, LockLapsedError)


def _announce_wait(state: RetryCallState) -> None:
    if state.attempt_number == 2:
        print(f"MLflow's registry does not answer. Waiting {OUTAGE_SECONDS / 60:g} minutes.", file=sys.stderr)


def _give_up(state: RetryCallState) -> None:
    raise OSError(
        f"MLflow's registry did not answer for {OUTAGE_SECONDS / 60:g} minutes. Nothing is lost: "
        "when it is back, run the same command, which reuses every finished stage."
    ) from (state.outcome.exception() if state.outcome else None)

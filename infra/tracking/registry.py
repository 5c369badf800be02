"""Published models in MLflow's registry."""

import re

from filelock import FileLock
from mlflow.exceptions import MlflowException
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from omnigrpo.core.errors import UserError
from omnigrpo.infra.home import lock_file
from omnigrpo.infra.tracking.client import mlflow_client, refusing_errors

URI_TAG = "omnigrpo.uri"
KEY_TAG = "omnigrpo.key"
CONTENT_TAG = "omnigrpo.content"
CARD_FOLDER = "model"  # among the run's artifacts


@retry(
    retry=retry_if_exception_type(MlflowException),
    stop=stop_after_delay(60),
    wait=wait_fixed(3),
    reraise=True,
)
def register(name: str, uri: str, key: str, content: str, run_id: str) -> int:
    """The model's version number. A model that has one keeps it."""
    client = mlflow_client()
    with FileLock(lock_file(f"register-{key}")):
        for version in client.search_model_versions(f"tag.`{KEY_TAG}` = '{key}'"):
            if version.name == name and version.tags[URI_TAG] == uri:
                return int(version.version)
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # A server refuses a local path as the source, so there the tag alone leads to the weights.
        source = uri if uri.startswith("s3://") else f"runs:/{run_id}/{CARD_FOLDER}"
        tags = {URI_TAG: uri, KEY_TAG: key, CONTENT_TAG: content}
        return int(client.create_model_version(name, source, run_id, tags, await_creation_for=0).version)


def look_up(reference: str) -> tuple[str, str]:
    """The location and content hash of `NAME@ALIAS` or `NAME/VERSION`."""
    if not (parts := re.fullmatch(r"([^/@]+)(?:@(.+)|/(\d+))", reference)):
        raise UserError(f"models:/{reference} names no version. Write models:/NAME@ALIAS or models:/NAME/3.")
    name, alias, number = parts.groups()
    with refusing_errors(f"find models:/{reference}"):
        client = mlflow_client()
        version = (
            client.get_model_version_by_alias(name, alias)
            if alias
            else client.get_model_version(name, number)
        )
    if URI_TAG not in version.tags:
        raise UserError(f"models:/{reference} was not published by omnigrpo. Give its folder instead.")
    return version.tags[URI_TAG], version.tags[CONTENT_TAG]

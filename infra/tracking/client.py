"""A client for the server that MLFLOW_TRACKING_URI names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.errors import UserError

CLIENT_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # its own default stalls a wrong address for minutes
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def mlflow_client() -> MlflowClient:
    for name, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


@contextmanager
def refusing_errors(action: str) -> Iterator[None]:
    """For first contact, where a failure most likely means a wrong address, name or password."""
    try:
        yield
    except MlflowException as error:
        message = f"Cannot {action} in MLflow at {os.environ['MLFLOW_TRACKING_URI']}: {error.message[:300]}"
        raise UserError(f"{without_login(message)}\nCheck the name, and MLFLOW_TRACKING_URI.") from None


def without_login(text: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", text)

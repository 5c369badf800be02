"""A client for the server that MLFLOW_TRACKING_URI names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.errors import UserError
from omnigrpo.infra.environment import adopt_aws_region
from omnigrpo.infra.tracking.reach import settings_problems

CLIENT_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # its own default stalls a wrong address for minutes
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
REMEDIES = {
    "UNAUTHENTICATED": "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
    "PERMISSION_DENIED": (
        "Ask for the EDIT permission on the experiment and the model. A rollback that removes the alias, "
        "or undoes another rollback, takes MANAGE."
    ),
}


def mlflow_client() -> MlflowClient:
    if problems := settings_problems():
        raise UserError(problems[0])
    adopt_aws_region()  # for an artifact root in a bucket
    for name, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


@contextmanager
def refusing_errors(action: str) -> Iterator[None]:
    """For first contact, where a failure most likely means a wrong address, name or password."""
    try:
        yield
    except MlflowException as error:
        raise refusal(action, error) from None


def refusal(action: str, error: MlflowException) -> UserError:
    message = f"Cannot {action} in MLflow at {os.environ['MLFLOW_TRACKING_URI']}: {error.message[:300]}"
    remedy = REMEDIES.get(error.error_code, "Check the name, and MLFLOW_TRACKING_URI.")
    return UserError(f"{without_login(message)}\n{remedy}")


def without_login(text: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", text)

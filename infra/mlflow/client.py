"""Makes a client for MLFLOW_TRACKING_URI, and fits names and values to MLflow's limits."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.environment import adopt_aws_region
from omnigrpo.infra.host.secrets import redacted, without_login
from omnigrpo.infra.mlflow.reach import settings_problems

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
LONGEST_NAME = 250
LONGEST_PARAM = 1000  # a hundred of them must fit one request


def mlflow_client() -> MlflowClient:
    if problems := settings_problems():
        raise UserError(problems[0])
    adopt_aws_region()  # for an artifact root in a bucket
    for name, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


@contextmanager
def refusing_errors(action: str) -> Iterator[None]:
    """Turn MLflow's errors into UserErrors. At first contact, most mean a wrong address or password."""
    try:
        yield
    except MlflowException as error:
        raise refusal(action, error) from None


def refusal(action: str, error: MlflowException) -> UserError:
    message = f"Cannot {action} in MLflow at {os.environ['MLFLOW_TRACKING_URI']}: {error.message[:300]}"
    remedy = REMEDIES.get(error.error_code, "Check the name, and MLFLOW_TRACKING_URI.")
    return UserError(f"{without_login(message)}\n{remedy}")


def legal_name(name: str) -> str:
    """Return a name that MLflow accepts. A changed one gets a hash, to keep `pass@1` apart from `pass#1`."""
    legal = re.sub(r"[^\w./ -]", "_", name)
    if posixpath.normpath(legal) != legal or legal.startswith((".", "/")):
        legal = re.sub(r"[./]", "_", legal)
    if legal == name and 0 < len(name) <= LONGEST_NAME:
        return name
    return f"{legal[: LONGEST_NAME - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def shortened(value: Any) -> str:
    text = redacted(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= LONGEST_PARAM else text[: LONGEST_PARAM - 1] + "…"

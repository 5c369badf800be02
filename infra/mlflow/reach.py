"""Checks that the configured MLflow is supported and answers, without importing its slow client."""

import os
import re
import ssl
import urllib.error
import urllib.request
from pathlib import Path

SECONDS = 10
DATABRICKS = re.compile(
    r"databricks(-uc)?($|:)|https://[^/]+\.(databricks\.com|azuredatabricks\.net)($|[:/])"
)


def settings_problems() -> list[str]:
    return [
        f"{name} names Databricks, which omnigrpo does not support: it restricts the names of experiments "
        "and models, and its registries lack aliases or searches by tag. Name an open-source MLflow server, "
        "or unset it to use an embedded one."
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
        if DATABRICKS.match(os.environ.get(name, ""))
    ]


def mlflow_problem(url: str) -> str | None:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=SECONDS, context=_tls_context()).close()
    except urllib.error.HTTPError as error:
        if error.code not in (401, 403):  # a server that asks for a password is there
            return f"MLflow at {url} answers with status {error.code}."
    except OSError as error:
        return f"MLflow at {url} does not answer ({getattr(error, 'reason', error)})."
    return None


def _tls_context() -> ssl.SSLContext:
    """Trust and present the certificates that MLflow's own client would."""
    trusted = os.environ.get("MLFLOW_TRACKING_SERVER_CERT_PATH") or os.environ.get("REQUESTS_CA_BUNDLE")
    if trusted and Path(trusted).is_dir():
        context = ssl.create_default_context(capath=trusted)
    else:
        context = ssl.create_default_context(cafile=trusted)
    if os.environ.get("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("true", "1"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if own := os.environ.get("MLFLOW_TRACKING_CLIENT_CERT_PATH"):
        context.load_cert_chain(own)
    return context

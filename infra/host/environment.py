"""Sets the environment variables that turn telemetry off, keep traffic local and configure jobs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from omnigrpo.infra.host.home import home

VERBOSE = "OMNIGRPO_VERBOSE"  # if set, the terminal shows the jobs' logs too

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}

# Keeps a one-machine cluster on loopback. By default, each library listens on the outward address.
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
}

# Passed on to jobs, so that they use the same hub, S3 and MLflow servers that their flow checked.
PASSED_ON = (
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_OFFLINE",
    "MLFLOW_TRACKING_CLIENT_CERT_PATH",
    "MLFLOW_TRACKING_INSECURE_TLS",
    "MLFLOW_TRACKING_SERVER_CERT_PATH",
    "OMNIGRPO_SECRETS",
)


def job_settings() -> dict[str, str]:
    """Return the variables for a job that does not inherit our environment. None of them is secret."""
    from omnigrpo.infra.host.code_fingerprint import CODE_VARIABLE, code_fingerprint

    passed_on = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    return {**NO_TELEMETRY, **passed_on, "OMNIGRPO_HOME": str(home()), CODE_VARIABLE: code_fingerprint()}


def turn_telemetry_off() -> None:
    """Turn telemetry off. Call this before importing Prefect, MLflow or Ray, which read settings once."""
    os.environ.update(NO_TELEMETRY)


def adopt_aws_region() -> None:
    """Give boto3 the region in AWS_REGION. Unlike AWS's other clients, it reads only AWS_DEFAULT_REGION."""
    if region := os.environ.get("AWS_REGION"):
        os.environ.setdefault("AWS_DEFAULT_REGION", region)


def no_proxy_for_loopback() -> dict[str, str]:
    hosts = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

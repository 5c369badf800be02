"""Whether an MLflow server answers, without importing its client."""

import urllib.error
import urllib.request

SECONDS = 10


def mlflow_problem(url: str) -> str | None:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=SECONDS).close()
    except urllib.error.HTTPError as error:
        if error.code not in (401, 403):  # a server that asks for a password is there
            return f"MLflow at {url} answers with status {error.code}."
    except OSError as error:
        return f"MLflow at {url} does not answer ({getattr(error, 'reason', error)})."
    return None

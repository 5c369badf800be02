"""Checks a run's artifact store, which may be a bucket that needs this machine's credentials."""

import tempfile
from collections.abc import Callable

from tenacity import Retrying, stop_after_attempt, wait_fixed

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.secrets import without_login
from omnigrpo.infra.mlflow.registry import retry_through_outages
from omnigrpo.infra.mlflow.run import TrackedRun

ATTEMPTS = 3
NOTE_FILE = "scores/README.txt"
NOTE = "Later checks of a champion are compared with the evaluations in this folder. Keep them.\n"


@retry_through_outages
def check_artifact_store(run: TrackedRun) -> None:
    """Refuse a store that could not keep a champion's scores, by writing and reading a small file."""

    def write_and_read() -> None:
        run.client.log_text(run.id, NOTE, NOTE_FILE)
        with tempfile.TemporaryDirectory() as scratch:
            run.client.download_artifacts(run.id, NOTE_FILE, scratch)

    use_store(run, write_and_read)


def use_store(run: TrackedRun, action: Callable[[], object]) -> None:
    """Try `action` a few times, and then refuse the store. A failure of MLflow itself stays an outage."""
    try:
        Retrying(stop=stop_after_attempt(ATTEMPTS), wait=wait_fixed(1), reraise=True)(action)
    except Exception as error:  # each kind of store lets its own library's errors through
        root = run.client.get_run(run.id).info.artifact_uri  # raises in an outage
        if root.startswith("mlflow-artifacts:"):
            remedy = "The server writes there: check its log, its disk and its --artifacts-destination."
        elif root.startswith("s3://"):
            remedy = "This machine writes there: check its AWS credentials, and MLFLOW_S3_ENDPOINT_URL."
        else:
            remedy = "This machine must be able to write there."
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            without_login(f"MLflow's artifacts cannot be kept in {root}: {cause}\n{remedy}")
        ) from None

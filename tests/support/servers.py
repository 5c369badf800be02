"""Running servers, as a team has them, and what a test asks of them."""

from contextlib import contextmanager

import httpx

from omnigrpo.infra.services.servers import SERVERS
from omnigrpo.infra.services.service import release


@contextmanager
def running_prefect():
    service = SERVERS["prefect"].join()
    try:
        SERVERS["prefect"].wait(service)
        with httpx.Client(base_url=f"{service.url}/api", trust_env=False, timeout=60) as api:
            yield api
    finally:
        release(service)


def variables_for(prefect, mlflow_url):
    return {"PREFECT_API_URL": str(prefect.base_url).rstrip("/"), "MLFLOW_TRACKING_URI": mlflow_url}


def runs_of(mlflow, name):
    experiment = mlflow.get_experiment_by_name(name)
    return list(mlflow.search_runs([experiment.experiment_id])) if experiment else []


def steps_told(mlflow, name, metric="train/reward"):
    runs = runs_of(mlflow, name)
    return sorted(point.step for run in runs for point in mlflow.get_metric_history(run.info.run_id, metric))

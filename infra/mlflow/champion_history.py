"""Keeps a champion's reference evaluations in MLflow, and a curve of its scores over its checks."""

import tempfile
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException

from omnigrpo.core.evaluation.result import FILES, Evaluation, SetResult
from omnigrpo.core.results.manifest import digest
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.mlflow.artifacts import use_store
from omnigrpo.infra.mlflow.client import legal_name, mlflow_client
from omnigrpo.infra.mlflow.registry import retry_through_outages
from omnigrpo.infra.mlflow.registry_lock import exclusively
from omnigrpo.infra.mlflow.run import TrackedRun

CURVE_NAME = "champion over time"
CURVE_TAG = "omnigrpo.curve_of"
REFERENCE_TAG = "omnigrpo.reference."  # on a version, for each set and settings: `RUN/FOLDER`
LAST_CHECK_TAG = "omnigrpo.last_check."  # on the model, for each settings: `VERSION RUN/FOLDER`


@retry_through_outages
def keep_as_reference(
    run: TrackedRun, name: str, version: int, evaluation: Result, sets: Iterable[str] | None = None
) -> None:
    """Make this evaluation the version's reference, on `sets` or on all sets that have none."""
    client = mlflow_client()
    if sets is None:
        scored = Evaluation.load(evaluation.folder).sets
        sets = scored.keys() - references(name, version, evaluation, scored).keys()
    if tags := [_reference_tag(evaluation, held_out) for held_out in sets]:
        stored = _store(client, run, evaluation)
        for tag in tags:
            client.set_model_version_tag(name, str(version), tag, stored)


@retry_through_outages
def references(name: str, version: int, evaluation: Result, sets: Iterable[str]) -> dict[str, SetResult]:
    """Return, by set, the version's reference result under the same settings, where it has one."""
    client = mlflow_client()
    tags = client.get_model_version(name, str(version)).tags
    places = {held_out: tags.get(_reference_tag(evaluation, held_out)) for held_out in sets}
    loaded = {place: _load(client, place) for place in set(places.values()) if place}
    return {it: loaded[place][it] for it, place in places.items() if place and it in loaded[place]}


@retry_through_outages
def earlier_champion(name: str, version: int, evaluation: Result) -> tuple[int, dict[str, SetResult]] | None:
    """Return the version and results of the last check with these settings, if that was of another one."""
    client = mlflow_client()
    last = client.get_registered_model(name).tags.get(LAST_CHECK_TAG + _settings(evaluation), "")
    number, _, place = last.partition(" ")
    return (int(number), _load(client, place)) if last and int(number) != version else None


@retry_through_outages
def last_version(run: TrackedRun, name: str) -> int | None:
    """Return the version of the last check, whatever its settings were."""
    curves = mlflow_client().search_runs([run.experiment_id], f"tags.`{CURVE_TAG}` = '{name}'", max_results=1)
    return int(curves[0].data.metrics.get("version", 0)) or None if curves else None


@retry_through_outages
def record_check(
    run: TrackedRun, name: str, version: int, evaluation: Result, metrics: Mapping[str, float]
) -> None:
    """Add a point to the one run that charts every check. Its step counts the checks."""
    client = mlflow_client()
    stored, tag = _store(client, run, evaluation), LAST_CHECK_TAG + _settings(evaluation)
    with exclusively(client, name):
        curve = _curve(client, run.experiment_id, name)
        if client.get_run(curve).data.tags.get("last_scores") != stored:
            step, now = len(client.get_metric_history(curve, "version")) + 1, int(time.time() * 1000)
            points = {**metrics, "version": version}
            batch = [Metric(legal_name(key), value, now, step) for key, value in points.items()]
            client.log_batch(curve, batch, tags=[RunTag("last_scores", stored)])
        client.set_registered_model_tag(name, tag, f"{version} {stored}")


def _curve(client: MlflowClient, experiment: str, name: str) -> str:
    if found := client.search_runs([experiment], f"tags.`{CURVE_TAG}` = '{name}'", max_results=1):
        return str(found[0].info.run_id)
    curve = client.create_run(experiment, tags={CURVE_TAG: name}, run_name=CURVE_NAME).info.run_id
    client.set_terminated(curve)
    return str(curve)


def _settings(evaluation: Result) -> str:
    """Hash the decoding settings, prompts, grader and engine: scores compare only if these match."""
    facts = evaluation.summary | evaluation.manifest.inputs
    return digest([facts.get(name) for name in ("settings", "reward_code", "engine", "prompt_form")])[:12]


def _reference_tag(evaluation: Result, held_out: str) -> str:
    return legal_name(f"{REFERENCE_TAG}{held_out}.{_settings(evaluation)}")


def _store(client: MlflowClient, run: TrackedRun, evaluation: Result) -> str:
    folder = f"scores/{evaluation.manifest.key}"
    for file in FILES:
        use_store(run, partial(client.log_artifact, run.id, str(evaluation.folder / file), folder))
    return f"{run.id}/{folder}"


def _load(client: MlflowClient, place: str) -> dict[str, SetResult]:
    """Download the results stored at `RUN/FOLDER`. There are none if somebody has purged that run."""
    run_id, _, folder = place.partition("/")
    try:
        if len(client.list_artifacts(run_id, folder)) < len(FILES):
            return {}
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        return Evaluation.load(Path(client.download_artifacts(run_id, folder, scratch))).sets

"""Registers the deployments on the Prefect server at PREFECT_API_URL."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import DeploymentSort
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import shipped_recipes
from omnigrpo.flows import MODEL_HELP, nightly, verify
from omnigrpo.flows.deployments import entrypoints
from omnigrpo.flows.deployments.form import Schema, form, nightly_form, verify_form
from omnigrpo.flows.deployments.schedules import Nightly, Schedules, Verify
from omnigrpo.infra.host.environment import NO_TELEMETRY
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.services.servers import SERVERS

TAG = "omnigrpo"
DEFAULT_RECIPE = "quickstart"
STAGES = ("run", "convert", "prepare", "sft", "train", "export", "evaluate", "publish")
FIELDS: dict[str, Schema] = {
    "checkpoint": {
        "type": "string",
        "minLength": 1,
        "description": "A folder from convert, sft or train.",
    },
    "model": {"type": "string", "minLength": 1, "description": MODEL_HELP},
    "against": {"type": "string", "description": "Compare with this model, row by row."},
    "timezone": {"type": "string", "description": "An IANA name. A night lasts from noon to noon there."},
    "gpu_hours": {"type": "number", "exclusiveMinimum": 0, "description": "The night's budget in all."},
}
# A worker that stops closes its runs' pipes at once, and they would crash before stopping their jobs.
JOB_VARIABLES = {"env": NO_TELEMETRY, "stream_output": False}


@dataclass(frozen=True)
class Deployment:
    flow: Flow[..., Any]
    name: str
    schema: Schema
    parameters: dict[str, Any]
    schedule: CronSchedule | None = None


def register(schedules: Schedules | None, pool: str, suffix: str) -> dict[str, Any]:
    """Create or update our deployments. With no `schedules`, the server keeps its schedules and recipes."""
    with _refusing_errors(), get_client(sync_client=True) as client:
        _ensure_pool(client, pool)
        before = _ours(client, pool)
        offered = schedules.offered if schedules else _offered_by(before)
        wanted = list(_stages(list(dict.fromkeys([*offered, DEFAULT_RECIPE, *shipped_recipes()]))))
        wanted += [it for entry in (schedules.nightly if schedules else ()) for it in _nights(entry)]
        wanted += [_verification(entry) for entry in (schedules.verify if schedules else ())]
        ids = [_create(client, deployment, pool, suffix, before) for deployment in wanted]
        removed = [old for old in before if schedules and str(old.id) not in ids]
        for old in removed:
            client.delete_deployment(old.id)
        return {
            "pool": pool,
            "deployments": {it.name + suffix: id_ for it, id_ in zip(wanted, ids, strict=True)},
            "schedules": {it.name: _when(it) for it in _ours(client, pool) if it.schedules},
            "removed": [old.name for old in removed],
        }


def _stages(recipes: Sequence[str]) -> Iterator[Deployment]:
    for name in STAGES:
        flow = getattr(entrypoints, name)
        parameters = inspect.signature(flow.fn).parameters
        own = {key: FIELDS[key] for key in parameters if key in FIELDS}
        required = [key for key in own if parameters[key].default is inspect.Parameter.empty]
        yield Deployment(flow, name, form(recipes, own, required), {"recipe": recipes[0]})


def _nights(entry: Nightly) -> Iterator[Deployment]:
    schema = nightly_form(entry.recipe, {key: FIELDS[key] for key in ("timezone", "gpu_hours")})
    parameters = entry.model_dump(include={"recipe", "timezone", "gpu_hours"}, exclude_none=True)
    for flow, kind, cron in (
        (nightly.train, "training", entry.train),
        (nightly.evaluate, "evaluation", entry.evaluate),
    ):
        if cron:
            schedule = CronSchedule(cron=cron, timezone=entry.timezone)
            yield Deployment(flow, f"{entry.name}-{kind}", schema, parameters, schedule)


def _verification(entry: Verify) -> Deployment:
    parameters = entry.model_dump(mode="json", include={"card", "setup", "overrides"})
    schedule = CronSchedule(cron=entry.cron, timezone=entry.timezone)
    return Deployment(verify.nightly, entry.name, verify_form(entry.card, entry.setup), parameters, schedule)


def _create(
    client: SyncPrefectClient,
    deployment: Deployment,
    pool: str,
    suffix: str,
    before: Sequence[DeploymentResponse],
) -> str:
    """Create or replace a deployment. What somebody paused in the UI stays paused."""
    flow, name = deployment.flow, deployment.name + suffix
    flow_id = client.create_flow_from_name(flow.name)
    old = next((it for it in before if (it.flow_id, it.name) == (flow_id, name)), None)
    created = client.create_deployment(
        flow_id=flow_id,
        name=name,
        paused=bool(old and old.paused),
        description=flow.description,
        version=version("omnigrpo"),
        tags=[TAG],
        entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",  # a module, so no code is copied
        parameters=deployment.parameters,
        parameter_openapi_schema=deployment.schema,
        enforce_parameter_schema=True,
        schedules=_schedules(deployment.schedule, old.schedules if old else []),
        work_pool_name=pool,
        job_variables=JOB_VARIABLES,
    )
    return str(created)


def _schedules(
    wanted: CronSchedule | None, old: Sequence[DeploymentSchedule]
) -> list[DeploymentScheduleCreate]:
    """Return a deployment's schedules. If we give it none, it keeps those that were added in the UI."""
    if wanted is None:
        kept = {"schedule", "active", "parameters", "slug"}
        return [DeploymentScheduleCreate(**it.model_dump(include=kept)) for it in old]
    return [DeploymentScheduleCreate(schedule=wanted, active=all(it.active for it in old))]


def _ensure_pool(client: SyncPrefectClient, name: str) -> None:
    template = ProcessWorker.get_default_base_job_template()
    new = WorkPoolCreate(name=name, type=ProcessWorker.type, base_job_template=template)
    try:
        client.read_work_pool(name)
    except ObjectNotFound:
        client.create_work_pool(new)


def _ours(client: SyncPrefectClient, pool: str) -> list[DeploymentResponse]:
    tagged: list[DeploymentResponse] = []
    query = DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG]))
    # The server sets the size of a page.
    while page := client.read_deployments(
        deployment_filter=query, sort=DeploymentSort.CREATED_DESC, offset=len(tagged)
    ):
        tagged += page
    # Someone's own deployment may have the tag too.
    return [
        it for it in tagged if it.work_pool_name == pool and str(it.entrypoint).startswith("omnigrpo.flows.")
    ]


def _offered_by(deployments: Sequence[DeploymentResponse]) -> list[str]:
    for deployment in deployments:
        if (
            str(deployment.entrypoint).startswith(entrypoints.__name__)
            and deployment.parameter_openapi_schema
        ):
            return deployment.parameter_openapi_schema["properties"]["recipe"]["enum"]
    return []


def _when(deployment: DeploymentResponse) -> str:
    return "; ".join(
        f"{it.schedule.cron} ({it.schedule.timezone})"
        + ("" if it.active and not deployment.paused else ", paused")
        for it in deployment.schedules
        if isinstance(it.schedule, CronSchedule)
    )


@contextlib.contextmanager
def _refusing_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"Prefect does not accept {problem['input']!r}: {problem['msg']}") from None
    except httpx.HTTPError as error:
        answer = error.response if isinstance(error, httpx.HTTPStatusError) else None
        cause = answer.text[:300] if answer else str(error) or type(error).__name__
        message = f"Cannot register deployments at {redacted(SERVERS['prefect'].configured or '')}: {cause}."
        if isinstance(error, httpx.ReadTimeout) or (answer and answer.is_server_error):
            raise OSError(
                f"{message} The server is busy or failing, and some deployments may have changed already. "
                "The same command completes them."
            ) from None
        raise UserError(
            f"{message} Check PREFECT_API_URL, which ends in /api, and PREFECT_API_AUTH_STRING or "
            "PREFECT_API_KEY."
        ) from None

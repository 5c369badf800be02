"""Runs the doctor's job on a recipe's own runtime, as a stage would be run."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.registry import family_of
from omnigrpo.core.planning.placement import lay_out
from omnigrpo.core.planning.storage import host_memory
from omnigrpo.core.planning.tiny_recipe import shrunken_config, shrunken_recipe
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.runtime import JobError, Resources
from omnigrpo.infra.jobs.specs import Check, DoctorSpec
from omnigrpo.infra.mlflow.reach import mlflow_problem
from omnigrpo.infra.runtimes.choice import ray_address, runtime_problems
from omnigrpo.infra.runtimes.local import engine_problems
from omnigrpo.infra.services.servers import SERVERS, servers
from omnigrpo.tasks.preflight import machine
from omnigrpo.tasks.preflight.review import STAGES
from omnigrpo.tasks.stages.inputs import is_local
from omnigrpo.tasks.stages.keys import StageJob, publish_root
from omnigrpo.tasks.stages.runner import open_runner

HERE = "this machine"


def examine(recipe: Recipe, model: Family) -> list[Check]:
    small = family_of(config := shrunken_config(recipe, model))
    rehearsal = shrunken_recipe(recipe, small.language.hidden)
    if obstacles := _runtime_problems(rehearsal, small):
        return [Check(step="runtime", status="failed", node=HERE, detail=text) for text in obstacles]
    with _mlflow(recipe) as (url, for_nodes):
        checks = [_mlflow_here(url)] if url else []
        fields = {"rehearsal": rehearsal, "config": config, "mlflow": url if for_nodes else None}
        return checks + _run_job(recipe, fields)


def _runtime_problems(rehearsal: Recipe, model: Family) -> list[str]:
    needed = host_memory(rehearsal, model, usual_workload(rehearsal, model), lay_out(rehearsal))
    missing = runtime_problems(rehearsal.cluster)
    if is_local(rehearsal.cluster) and not missing:
        missing = engine_problems(rehearsal)
    return [*missing, *machine.host_memory_shortage(rehearsal, {"train": needed})]


@contextmanager
def _mlflow(recipe: Recipe) -> Iterator[tuple[str | None, bool]]:
    """Yield MLflow's address, and whether nodes can use it: an embedded server listens only on loopback."""
    server = SERVERS["mlflow"]
    is_embedded = not server.configured
    with servers("mlflow"):
        url = server.ui_address
        is_local_job = recipe.cluster.runtime == "local" and machine.runs_here(recipe.cluster)
        yield url if url and url.startswith("http") else None, is_local_job or not is_embedded


def _mlflow_here(url: str) -> Check:
    if problem := mlflow_problem(url):
        return Check(
            step="mlflow", status="failed", node=HERE, detail=f"{problem} Check MLFLOW_TRACKING_URI."
        )
    return Check(step="mlflow", node=HERE, detail="reached")


def _published_by_nodes(recipe: Recipe) -> str | None:
    """Return where the nodes publish. None for offline Slurm nodes, for which this machine uploads."""
    cluster, root = recipe.cluster, publish_root(recipe)
    return None if cluster.runtime == "slurm" and cluster.slurm.offline and root.startswith("s3://") else root


def _run_job(recipe: Recipe, fields: dict[str, object]) -> list[Check]:
    scratch = home() / "doctor" / uuid.uuid4().hex
    scratch.mkdir(parents=True)
    paths = {name: path for name, path in machine.local_paths(recipe, STAGES).items() if path.exists()}
    fields = fields | {"recipe": recipe, "paths": paths, "uri": _published_by_nodes(recipe)}
    resources = Resources(recipe.cluster.nodes, recipe.cluster.gpus_per_node)
    job = StageJob(
        "doctor", {"run": scratch.name}, "omnigrpo.pipelines.doctor", DoctorSpec, fields, resources=resources
    )
    try:
        with open_runner(recipe.cluster) as runner:
            summary = runner.build_into(job, scratch / "result").summary
    except (JobError, UserError) as error:
        return [Check(step="job", status="failed", detail=str(error))]
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    runtime = (
        "an existing Ray cluster" if ray_address(recipe.cluster) else f"the {recipe.cluster.runtime} runtime"
    )
    origin = ", ".join(summary.get("made_by", {}).values())
    ran = Check(step="job", detail=f"on {runtime}" + f", in {origin}" * bool(origin))
    checks = [ran, *map(Check.model_validate, summary["checks"])]
    if any(check.status == "failed" for check in checks):
        ran.detail += f"; its log is {home() / 'logs' / f'{job.stage}-{job.key}.log'}"
    return checks

"""Asks any model one question, as a job, without Prefect or an MLflow run."""

import base64
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.data.prompts import PromptFormat
from omnigrpo.core.data.rows import Drop, RawRow, Reason, listed_in
from omnigrpo.core.data.shards import inspect_image
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Columns, column_name
from omnigrpo.core.publishing.prompting import Prompting, trained_prompting
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.specs import AskSpec, Summary
from omnigrpo.infra.mlflow.model_uris import REGISTRY_SCHEME
from omnigrpo.infra.storage.in_use_locks import hold
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import load_for_this_machine, resolve_other_model, with_runtime_engine
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import StageJob, Weights
from omnigrpo.tasks.stages.lineage import lineage_of, trained_as
from omnigrpo.tasks.stages.runner import StageRunner, open_runner


def ask(
    model: str,
    question: str | None,
    image_files: Sequence[Path],
    cells: Mapping[str, str],
    recipe_name: str | None,
    overrides: Sequence[str],
) -> Summary:
    """Prompt as the recipe does or, with none, as the model's last training did."""
    recipe = load_recipe(recipe_name, overrides)
    images = [_encoded(file, recipe) for file in image_files]
    if re.fullmatch(r"[\w.-]+@[\w-]+", model) and not Path(model).exists():
        model = REGISTRY_SCHEME + model
    source = resolve_other_model(recipe, model)
    trained = trained_prompting(lineage_of(source))
    recipe, _ = load_for_this_machine(recipe_name, overrides, {} if recipe_name else _as_changes(trained))
    prompt_format = PromptFormat.of(recipe)
    if recipe_name and trained and not prompt_format.system:  # its rows may have had one of their own
        prompt_format = replace(prompt_format, system=trained.system)
    columns = Columns({column_name(name): listed_in(value) for name, value in cells.items()})
    try:
        history, text, images = prompt_format.apply(RawRow(question, "", (), columns=columns), images)
    except Drop as drop:
        if drop.reason == Reason.NO_QUESTION:
            raise UserError('Give a question, as in: omnigrpo ask MODEL "How many?" picture.png') from None
        remedy = " Give each with --column NAME=VALUE." * (drop.reason == Reason.TEMPLATE)
        raise UserError(f"Cannot make the prompt: {drop.reason} ({drop.detail}).{remedy}") from None
    home().mkdir(parents=True, exist_ok=True)
    with (
        open_runner(recipe.cluster) as runner,
        tempfile.TemporaryDirectory(prefix=".ask-", dir=home()) as scratch,
    ):
        weights = _servable(runner, recipe, source)
        fields: dict[str, Any] = {
            "recipe": weights.put_into(with_runtime_engine(recipe)),
            "pinned_model": weights.pin,
        }
        fields |= {"history": history, "question": text, "images": images}
        inputs = {"model": weights.identity}
        job = StageJob(
            "ask", inputs, "omnigrpo.pipelines.ask", AskSpec, fields, **keys.evaluator_needs(recipe)
        )
        return runner.build_into(job, Path(scratch) / "answer").summary | {"model": model}


def _as_changes(trained: Prompting | None) -> Summary:
    changes: Summary = {"prompt": {"instruction": "off"}, "train": {"precision": "auto"}}
    if trained:
        prompt = {
            "instruction": trained.instruction or "off",
            "system": trained.system,
            "template": trained.template,
        }
        model = trained.model.model_dump(exclude={"source", "revision", "hf_config"})
        changes |= {
            "prompt": prompt,
            "model": model,
            "generation": {"max_new_tokens": trained.max_new_tokens},
        }
    return changes


def _encoded(file: Path, recipe: Recipe) -> str:
    try:
        return base64.b64encode(
            inspect_image(file.expanduser().read_bytes(), recipe.data.limits)["data"]
        ).decode()
    except (OSError, Drop) as error:
        cause = error.detail if isinstance(error, Drop) else error.strerror
        raise UserError(
            f"Cannot read the image {file}: {cause}. The question comes first, in quotes."
        ) from None


def _servable(runner: StageRunner, recipe: Recipe, model: ModelSource) -> Weights:
    def build(job: StageJob) -> Result:
        hold(job.slot.folder)
        return runner.build(job, job.stage, JobCallbacks())

    if model.is_servable:
        return Weights.of_source(model)
    converted = None if model.layout == "omnigrpo" else build(keys.convert_job(recipe, model))
    folder, identity, pin = keys.checkpoint_of(model, converted)
    return Weights.of_export(build(keys.export_job(recipe, folder, identity, pin, trained_as(model))))

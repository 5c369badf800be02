"""For each stage: what its result depends on, and the job that makes it.

Conversion and preparation are deterministic, so later stages depend on their keys. Training on GPUs
is not, so what follows it depends on the bytes it left.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnigrpo.core.models.registry import prompt_version
from omnigrpo.core.models.source import ModelSource
from omnigrpo.core.publishing.bundle import STAGE as PUBLISHED
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import weight_precision
from omnigrpo.core.results.files import checksums, file_names
from omnigrpo.core.results.manifest import digest, result_key
from omnigrpo.core.results.slot import Result, Slot
from omnigrpo.infra.home import home
from omnigrpo.infra.runtimes.runtime import Resources
from omnigrpo.infra.specs import EvaluateSpec, ExportSpec, PrepareSpec, PublishSpec, Spec, TrainSpec
from omnigrpo.tasks.engine import with_the_jobs_engine
from omnigrpo.tasks.inputs import Inputs

# Raise one when a change to that stage's code changes its result.
CODE_VERSIONS = {"convert": 1, "prepare": 1, "train": 1, "export": 1, "evaluate": 1, "publish": 1}


@dataclass(frozen=True)
class Plan:
    stage: str
    inputs: dict[str, Any]
    module: str
    spec: type[Spec]
    fields: dict[str, Any]  # of the spec, but for its folders
    gpus: int = 0
    resources: Resources = Resources()  # noqa: RUF009
    history: Path | None = None  # holds a journal that runs with other keys continue

    @property
    def key(self) -> str:
        return result_key(self.stage, self.inputs)

    @property
    def slot(self) -> Slot:
        return Slot(home() / "results" / self.stage / self.key, self.key)


@dataclass(frozen=True)
class Weights:
    """A model in Hugging Face form, which either engine can load."""

    source: str
    identity: str
    revision: str | None = None
    name: str = ""  # of the source, if it was not trained here
    metadata: Path | None = None  # has its config; without it, it is taken to be of the recipe's family

    @classmethod
    def of_export(cls, export: Result, name: str = "") -> "Weights":
        return cls(str(export.folder), export.manifest.content, name=name, metadata=export.folder)

    @classmethod
    def of_source(cls, model: ModelSource) -> "Weights":
        settings = model.settings
        return cls(settings.source, model.identity, settings.revision, model.name, model.metadata_folder())

    def put_into(self, recipe: Recipe) -> Recipe:
        model = recipe.model.model_copy(update={"source": self.source, "revision": self.revision})
        return recipe.model_copy(update={"model": model})


def convert_plan(recipe: Recipe, model: ModelSource) -> Plan:
    recipe = recipe.model_copy(update={"model": model.settings})
    return _plan("convert", {"model": model.identity}, Spec, {"recipe": recipe})


def prepare_plan(inputs: Inputs) -> Plan:
    return _plan("prepare", inputs.data, PrepareSpec, {"recipe": inputs.recipe})


def train_plan(inputs: Inputs) -> Plan:
    converted, prepared = convert_plan(inputs.recipe, inputs.model), prepare_plan(inputs)
    settings = training_settings(inputs.recipe)
    steps = settings["train"].pop("steps")
    lineage = {
        "model": converted.key,
        "data": prepared.key,
        "reward_code": inputs.rewards,
        "settings": settings,
        **_engine(with_the_jobs_engine(inputs.recipe)),
    }
    # Keyed without the steps, so that a longer run continues a shorter one.
    history = home() / "training" / digest([CODE_VERSIONS["train"], lineage])
    fields = {
        "recipe": inputs.recipe,
        "checkpoint": converted.slot.folder,
        "data": prepared.slot.folder,
        "checkpoints": history / "checkpoints",
    }
    resources = Resources(inputs.recipe.cluster.nodes, inputs.recipe.cluster.gpus_per_node)
    return _plan("train", lineage | {"steps": steps}, TrainSpec, fields, resources=resources, history=history)


def export_plan(recipe: Recipe, checkpoint: Path, identity: str) -> Plan:
    return _plan("export", {"checkpoint": identity}, ExportSpec, {"recipe": recipe, "checkpoint": checkpoint})


def evaluate_plan(inputs: Inputs, weights: Weights, anew: str | None = None) -> Plan:
    """`anew` names an occasion, which no stored result of another can serve."""
    recipe, prepared = inputs.recipe, prepare_plan(inputs)
    settings: dict[str, Any] = {
        "model": _prompting(recipe),
        "rewards": recipe.rewards.convergence_settings(),
        "evaluate": recipe.evaluate.convergence_settings(),
        "max_new_tokens": recipe.generation.max_new_tokens,
        "precision": weight_precision(recipe.train.precision),
    }
    # Among the settings, as the monitor compares scores across prepared data but not across those.
    if (version := prompt_version(weights.metadata or inputs.model.metadata_folder())) > 1:
        settings["prompt_version"] = version
    depends_on = {
        "model": weights.identity,
        "data": prepared.key,
        "reward_code": inputs.rewards,
        "settings": settings,
        **_engine(with_the_jobs_engine(recipe).for_evaluation()),
        **({"anew": anew} if anew else {}),
    }
    fields = {"recipe": weights.put_into(recipe), "data": prepared.slot.folder}
    gpus = evaluation_gpus(recipe)
    return _plan("evaluate", depends_on, EvaluateSpec, fields, gpus=gpus, resources=Resources(1, gpus))


def publish_plan(
    recipe: Recipe,
    weights: Weights,
    card: str,
    training: dict[str, Any] | None,
    lineage: Path | None = None,
    verification: str | None = None,
) -> Plan:
    history = digest(checksums(lineage, file_names(lineage))) if lineage else None
    model = {"model": weights.identity, "card": digest(card), "training": training, "lineage": history}
    model |= {"verification": digest(verification)} if verification else {}
    uri = f"{publish_root(recipe)}/{result_key(PUBLISHED, model)}"
    fields = {
        "recipe": weights.put_into(recipe),
        "uri": uri,
        "card": card,
        "inputs": model,
        "lineage": lineage,
        "verification": verification,
    }
    return _plan("publish", model | {"uri": uri}, PublishSpec, fields)


def publish_root(recipe: Recipe) -> str:
    return f"{(recipe.publish.uri or str(home() / 'models')).rstrip('/')}/{recipe.name}"


def evaluation_gpus(recipe: Recipe) -> int:
    generation = with_the_jobs_engine(recipe).for_evaluation().generation
    return min(generation.replica_size, recipe.cluster.gpus_per_node)


def training_settings(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.convergence_settings()
    # Stored trainings are keyed without these two. The prepared data's key has the first.
    del settings["generation"]["max_images"]
    if not recipe.train.emulate_precision:
        del settings["train"]["emulate_precision"]
    return {
        "model": _prompting(recipe),
        **{name: settings[name] for name in ("rewards", "generation", "train")},
    }


def _engine(recipe: Recipe) -> dict[str, str]:
    """The engines draw different tokens from one seed. vLLM goes unnamed, as in results from before both."""
    engine = recipe.generation.chosen_engine
    return {} if engine == "vllm" else {"engine": engine}


def _prompting(recipe: Recipe) -> dict[str, Any]:
    """The model's settings, less those that only say where it is."""
    settings = recipe.model.convergence_settings()
    return {
        name: value for name, value in settings.items() if name not in ("source", "revision", "hf_config")
    }


def _plan(
    stage: str, inputs: dict[str, Any], spec: type[Spec], fields: dict[str, Any], **options: Any
) -> Plan:
    versioned = {"code_version": CODE_VERSIONS[stage], **inputs}
    return Plan(stage, versioned, f"omnigrpo.pipelines.{stage}", spec, fields, **options)

"""Defines each stage's job, and the inputs from which its result's key is made.

Conversion and preparation are deterministic, so later stages depend on their keys. Training on GPUs
is not, so what follows it depends on the hash of its output.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.source import ModelPin, ModelSource
from omnigrpo.core.data.prepared import lacks_columns
from omnigrpo.core.data.targets import TargetFormat
from omnigrpo.core.evaluation.method import grader_identity, sampler_identity
from omnigrpo.core.families.registry import prompt_version
from omnigrpo.core.hub.folder import ADAPTER_FOLDER
from omnigrpo.core.publishing.bundle import STAGE as PUBLISHED
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.section import keyed_values
from omnigrpo.core.recipes.sft import GRPO_ONLY
from omnigrpo.core.recipes.train import weight_precision
from omnigrpo.core.results.files import checksums, file_names
from omnigrpo.core.results.manifest import digest, result_key
from omnigrpo.core.results.slot import Result, Slot
from omnigrpo.core.rewards.custom import portable_settings, without_folders
from omnigrpo.core.rewards.snapshot import OWN_PACKAGE
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.folder import JOURNAL
from omnigrpo.infra.jobs.runtime import Resources
from omnigrpo.infra.jobs.specs import EvaluateSpec, ExportSpec, PrepareSpec, PublishSpec, Spec, TrainSpec
from omnigrpo.infra.storage.state_file import StateFile
from omnigrpo.tasks.stages.inputs import Inputs, manifest_in, with_runtime_engine

# Raising one abandons all of that stage's results, and all that was built on them, paused trainings too.
# If a change alters only some results, add to the keys of those. Evaluation hashes its own code.
CODE_VERSIONS = {"convert": 1, "prepare": 1, "sft": 1, "train": 1, "export": 1, "evaluate": 1, "publish": 1}


class _Claim(StateFile):
    lineage: dict[str, Any] = {}  # noqa: RUF012  the training's `identity`


@dataclass(frozen=True)
class EarlierTraining:
    """A training that the first release stored under another key than today's.

    Its keys held a reward's absolute path, and left out what the reward imports. Such a training is found
    once by its old key. A file in its folder then ties it to today's key, which also holds after a move.
    """

    history: Path
    identity: dict[str, Any]  # the inputs of its old key, without the steps
    key: str  # today's key

    def claim(self) -> None:
        """Tie the training to today's key, so that it is not reused after a reward's import is edited."""
        self.history.mkdir(parents=True, exist_ok=True)
        _Claim(lineage=self.identity).write(self.history / f"continued-as-{self.key}.json")

    @property
    def is_claimed(self) -> bool:
        return any(self.history.glob("continued-as-*.json"))


def claimed_by(key: str) -> EarlierTraining | None:
    for file in home().glob(f"training/*/continued-as-{key}.json"):
        return EarlierTraining(file.parent, _Claim.read(file).lineage, key)
    return None


@dataclass(frozen=True)
class StageJob:
    """A stage's job: the program to run, and the `inputs` whose hash names its result."""

    stage: str
    inputs: dict[str, Any]
    module: str
    spec: type[Spec]
    fields: dict[str, Any]  # the spec's fields, except its `out` and `work` folders
    gpus: int = 0
    resources: Resources = Resources()  # noqa: RUF009
    history: Path | None = None  # a training's checkpoints and journal, shared by runs of any length
    earlier: EarlierTraining | None = None  # the same training, as the first release keyed it

    @property
    def key(self) -> str:
        return result_key(self.stage, self.inputs)

    @property
    def slot(self) -> Slot:
        return Slot(home() / "results" / self.stage / self.key, self.key)

    @property
    def log_file(self) -> Path:
        return home() / "logs" / f"{self.stage}-{self.key}.log"

    @property
    def steps(self) -> int:
        """The last step of a job that trains."""
        recipe: Recipe = self.fields["recipe"]
        return recipe.sft.steps if self.stage == "sft" else recipe.train.steps

    def saved_step(self) -> int:
        """Return the step of its newest checkpoint, or 0. Any past the last step belong to a longer run."""
        saves = self.history.glob("checkpoints/step-" + "[0-9]" * 6) if self.history else ()
        steps = (int(save.name.removeprefix("step-")) for save in saves)
        return max((step for step in steps if step <= self.steps), default=0)


@dataclass(frozen=True)
class Weights:
    """A model in Hugging Face form, which either engine can load."""

    source: str
    identity: str
    revision: str | None = None
    name: str = ""  # the source's name, if it was not trained here
    metadata: Path | None = None  # the folder with its config; if unset, the recipe's family is assumed
    pin: ModelPin | None = None  # set for a folder that is not one of our results

    @classmethod
    def of_export(cls, export: Result, name: str = "") -> "Weights":
        return cls(str(export.folder), export.manifest.content, name=name, metadata=export.folder)

    @classmethod
    def of_source(cls, model: ModelSource) -> "Weights":
        settings, metadata = model.settings, model.metadata_folder()
        return cls(settings.source, model.identity, settings.revision, model.name, metadata, model.pin)

    @property
    def has_adapter(self) -> bool:
        return Path(self.source, ADAPTER_FOLDER).is_dir()

    def put_into(self, recipe: Recipe) -> Recipe:
        return changed(recipe, {"model.source": self.source, "model.revision": self.revision})


def convert_job(recipe: Recipe, model: ModelSource) -> StageJob:
    recipe = recipe.model_copy(update={"model": model.settings})
    return _stage_job(
        "convert", {"model": model.identity}, Spec, {"recipe": recipe, "pinned_model": model.pin}
    )


def prepare_job(inputs: Inputs) -> StageJob:
    """Return the prepare job. The rows' other columns are in its key only if something may read them."""
    fields = {"recipe": inputs.recipe, "pinned_inputs": inputs.data}
    rows = {name: value for name, value in inputs.data.items() if name != "columns"}
    by_rows, by_columns = (_stage_job("prepare", it, PrepareSpec, fields) for it in (rows, inputs.data))
    modules = inputs.reward_code.modules if inputs.reward_code else {}
    own = [module.source or "" for name, module in modules.items() if not name.startswith(f"{OWN_PACKAGE}.")]
    reads_responses = inputs.recipe.sft.steps or inputs.recipe.data.columns.response
    if reads_responses or inputs.recipe.prompt.template or any("columns" in source for source in own):
        return by_columns
    # The first release stored no columns, so none can be stale, and its trainings keep their keys.
    return by_columns if own and not lacks_columns(by_rows.slot.folder) else by_rows


def sft_job(inputs: Inputs) -> StageJob:
    """Return the warm-up's job. Its key has none of GRPO's own keys, so trainings that differ share it."""
    recipe = inputs.recipe
    converted, prepared = convert_job(recipe, inputs.model), prepare_job(inputs)
    train = keyed_values(recipe.for_sft().train, "train")
    settings = {
        "model": _prompting(recipe.model),
        "targets": TargetFormat.of(recipe).identity,
        "train": {name: value for name, value in train.items() if name not in ("steps", *GRPO_ONLY)},
    }
    identity = {"model": converted.key, "data": prepared.key, "settings": settings}
    history = _history(identity, "sft")
    fields = _training_fields(inputs, converted, prepared, history)
    options = {"resources": _whole_cluster(recipe), "history": history}
    return _stage_job("sft", identity | {"steps": recipe.sft.steps}, TrainSpec, fields, **options)


def next_training_job(inputs: Inputs) -> StageJob:
    """Return the warm-up's job if the recipe has one whose result is not stored, and else GRPO's."""
    is_due = inputs.recipe.sft.steps and not _weights_of(sft_job(inputs))
    return sft_job(inputs) if is_due else train_job(inputs)


def train_job(inputs: Inputs) -> StageJob:
    """Return GRPO's job. After a warm-up, its key is final only once the warm-up's result is stored."""
    converted, prepared = convert_job(inputs.recipe, inputs.model), prepare_job(inputs)
    warm_up = sft_job(inputs) if inputs.recipe.sft.steps else None
    settings = training_settings(inputs.recipe)
    steps = settings["train"].pop("steps")
    identity = {
        "model": converted.key,
        "data": prepared.key,
        "reward_code": inputs.training_rewards,
        "settings": settings,
        **_engine(with_runtime_engine(inputs.recipe)),
        **({"sft": {"key": warm_up.key, "weights": _weights_of(warm_up)}} if warm_up else {}),
    }
    earlier = _earlier_training(inputs, identity, steps)
    history = earlier.history if earlier else _history(identity)
    if earlier and _has_result(earlier.identity, steps):
        identity = earlier.identity
    fields = _training_fields(inputs, warm_up or converted, prepared, history)
    fields["reward_code"] = inputs.reward_code
    options = {"resources": _whole_cluster(inputs.recipe), "history": history, "earlier": earlier}
    return _stage_job("train", identity | {"steps": steps}, TrainSpec, fields, **options)


def checkpoint_of(model: ModelSource, converted: Result | None) -> tuple[Path, str, ModelPin | None]:
    """Return the folder, identity and pin of the checkpoint to export: the model's own, or its conversion."""
    if model.layout == "omnigrpo" or not converted:
        return model.weights_folder(), model.identity, model.pin
    return converted.folder, converted.manifest.key, None


def export_job(
    recipe: Recipe,
    checkpoint: Path,
    identity: str,
    pin: ModelPin | None = None,
    prompted_as: ModelSettings | None = None,
) -> StageJob:
    """Return the export job. `prompted_as` becomes the model's default in transformers and vLLM."""
    fields = {"recipe": recipe, "checkpoint": checkpoint, "pinned_model": pin, "prompted_as": prompted_as}
    depends_on = {"checkpoint": identity, **({"model": _prompting(prompted_as)} if prompted_as else {})}
    # Only these exports have a key of their own, so that every other stored one is still reused.
    rounding = {"rounding": "stochastic"} if Checkpoint(checkpoint).is_rounded_on_export else {}
    return _stage_job("export", depends_on | rounding, ExportSpec, fields)


def evaluate_job(inputs: Inputs, weights: Weights, anew: str | None = None) -> StageJob:
    """Return the evaluation job. A unique `anew` goes into the key, so that no stored result is reused."""
    recipe, prepared = inputs.recipe, prepare_job(inputs)
    settings: dict[str, Any] = {
        "model": _prompting(recipe.model),
        "rewards": portable_settings(recipe.rewards),
        "grader": grader_identity(),
        "evaluate": keyed_values(changed(recipe.evaluate, {"metric": recipe.metric.name}), "evaluate"),
        "max_new_tokens": recipe.generation.max_new_tokens,
        "precision": weight_precision(recipe.train.precision),
    }
    if prompt := keyed_values(recipe.prompt, "prompt"):
        settings["prompt"] = prompt
    # This is a setting because the monitor compares scores across prepared data, but not across settings.
    if (version := prompt_version(weights.metadata or inputs.model.metadata_folder())) > 1:
        settings["prompt_version"] = version
    depends_on = {
        "model": weights.identity,
        "data": prepared.key,
        "reward_code": inputs.rewards,
        "settings": settings,
        # This is not a setting, so that the monitor notices when an upgrade makes the answers worse.
        "sampler": sampler_identity(),
        **_engine(with_runtime_engine(recipe).for_evaluation()),
        **({"anew": anew} if anew else {}),
    }
    fields = {
        "recipe": weights.put_into(_with_named_engines(recipe)),
        "data": prepared.slot.folder,
        "reward_code": inputs.reward_code,
        "pinned_model": weights.pin,
    }
    return _stage_job("evaluate", depends_on, EvaluateSpec, fields, **evaluator_needs(recipe))


def publish_job(
    recipe: Recipe,
    weights: Weights,
    card: str,
    training: dict[str, Any] | None,
    lineage: Path | None = None,
    verification: str | None = None,
) -> StageJob:
    history = digest(checksums(lineage, file_names(lineage))) if lineage else None
    model = {
        "model": weights.identity,
        "card": digest(card),
        "training": without_folders(training),
        "lineage": history,
    }
    model |= {"verification": digest(verification)} if verification else {}
    uri = f"{publish_root(recipe)}/{result_key(PUBLISHED, model)}"
    fields = {
        "recipe": weights.put_into(recipe),
        "uri": uri,
        "card": card,
        "inputs": model,
        "lineage": lineage,
        "verification": verification,
        "pinned_model": weights.pin,
    }
    place = uri if recipe.publish.uri else Path(uri).relative_to(home()).as_posix()
    return _stage_job("publish", model | {"uri": place}, PublishSpec, fields)


def publish_root(recipe: Recipe) -> str:
    return f"{(recipe.publish.uri or str(home() / 'models')).rstrip('/')}/{recipe.name}"


def evaluation_gpus(recipe: Recipe) -> int:
    generation = with_runtime_engine(recipe).for_evaluation().generation
    return min(generation.replica_size, recipe.cluster.gpus_per_node)


def evaluation_resources(recipe: Recipe) -> Resources:
    return Resources(with_runtime_engine(recipe).evaluation_nodes, evaluation_gpus(recipe))


def evaluator_needs(recipe: Recipe) -> dict[str, Any]:
    """Return `gpus` and `resources` for a job that samples as evaluation does."""
    resources = evaluation_resources(recipe)
    # Across nodes, the replica's actors reserve the GPUs, as training's do.
    return {"gpus": resources.gpus if resources.nodes == 1 else 0, "resources": resources}


def training_settings(recipe: Recipe) -> dict[str, Any]:
    generation = keyed_values(recipe.generation, "generation")
    del generation["max_images"]  # the prepared data's key has it
    train = changed(recipe.train, {"router_replay": with_runtime_engine(recipe).replays_routes})
    optimizer = train.optimizer
    if optimizer.schedule != "constant":  # runs of other lengths then differ from their first step
        train = changed(train, {"optimizer.decay_steps": optimizer.decay_steps or train.steps})
    return {
        "model": _prompting(recipe.model),
        "rewards": portable_settings(recipe.rewards),
        "generation": generation,
        "train": keyed_values(train, "train"),
    }


def warm_up_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the `sft` section as the warm-up ran it, under its name, or nothing if there is none."""
    rate = {"lr": recipe.for_sft().train.optimizer.lr}
    return {"sft": recipe.sft.convergence_settings() | rate} if recipe.sft.steps else {}


def _training_fields(inputs: Inputs, start: StageJob, prepared: StageJob, history: Path) -> dict[str, Any]:
    """The job reads the model from `start`, so its recipe names the model as a LoRA adapter should."""
    return {
        "recipe": _with_named_engines(changed(inputs.recipe, {"model": inputs.portable.model})),
        "checkpoint": start.slot.folder,
        "data": prepared.slot.folder,
        "checkpoints": history / "checkpoints",
    }


def _whole_cluster(recipe: Recipe) -> Resources:
    return Resources(recipe.cluster.nodes, recipe.cluster.gpus_per_node)


def _weights_of(job: StageJob) -> str | None:
    """Hash a stored result without its journal, whose timings differ when the same weights are made again."""
    if not (manifest := manifest_in(job.slot.folder)):
        return None
    return digest({name: it for name, it in manifest.files.items() if not name.startswith(f"{JOURNAL}/")})


def _history(identity: dict[str, Any], stage: str = "train") -> Path:
    """Return a training's folder. Its key omits the steps, so that a longer run continues a shorter one."""
    return home() / "training" / digest([CODE_VERSIONS[stage], identity])


def _has_result(identity: dict[str, Any], steps: int) -> bool:
    return _stage_job("train", identity | {"steps": steps}, TrainSpec, {}).slot.folder.exists()


def _earlier_training(inputs: Inputs, identity: dict[str, Any], steps: int) -> EarlierTraining | None:
    """Return this training as the first release stored it, if it did so under another key."""
    history = _history(identity)
    if history.exists() or not inputs.reward_code:
        return None
    if claimed := claimed_by(history.name):
        return claimed
    called = inputs.recipe.rewards.used()
    old = identity | {
        "reward_code": {
            it.name: it.modules[0].sha256 for it in inputs.reward_code.rewards if it.name in called
        },
        "settings": identity["settings"] | {"rewards": keyed_values(inputs.recipe.rewards, "rewards")},
    }
    earlier = EarlierTraining(_history(old), old, history.name)
    is_stored = old != identity and (earlier.history.exists() or _has_result(old, steps))
    return earlier if is_stored and not earlier.is_claimed else None


def _with_named_engines(recipe: Recipe) -> Recipe:
    """Replace `auto` with the engines that the keys name, so that no job can choose another."""
    recipe = with_runtime_engine(recipe)
    engines = {"generation.engine": recipe.generation.chosen_engine}
    if recipe.evaluate.engine:
        engines["evaluate.engine"] = recipe.for_evaluation().generation.chosen_engine
    return changed(recipe, engines)


def _engine(recipe: Recipe) -> dict[str, str]:
    """Name the engine for a key, as each samples differently. vLLM is omitted, as it is in older keys."""
    engine = recipe.generation.chosen_engine
    return {} if engine == "vllm" else {"engine": engine}


def _prompting(model: ModelSettings) -> dict[str, Any]:
    """Return the model's settings, without those that only say where it is."""
    settings = keyed_values(model, "model")
    return {
        name: value for name, value in settings.items() if name not in ("source", "revision", "hf_config")
    }


def _stage_job(
    stage: str, inputs: dict[str, Any], spec: type[Spec], fields: dict[str, Any], **options: Any
) -> StageJob:
    versioned = {"code_version": CODE_VERSIONS[stage], **inputs}
    return StageJob(stage, versioned, f"omnigrpo.pipelines.{stage}", spec, fields, **options)

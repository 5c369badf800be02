"""Resolves and pins a recipe's inputs, before any job starts."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnigrpo.core.checkpoints.checkpoint import LISTING, Checkpoint, check_small_files
from omnigrpo.core.checkpoints.source import ModelSource, resolve_model
from omnigrpo.core.data.source import pin_coordinates, pin_sources, prepare_inputs
from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.bundle import STAGE as PUBLISHED
from omnigrpo.core.recipes.changes import Changes, changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.loading import load_with_preset
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.files import damaged_files
from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError, Manifest, read_manifest
from omnigrpo.core.results.slot import Result
from omnigrpo.core.rewards.custom import by_portable_name, custom_names, portable_names, reward_snapshot
from omnigrpo.core.rewards.snapshot import Snapshot
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.mlflow.model_uris import REGISTRY_SCHEME, fetch, is_remote
from omnigrpo.infra.runtimes.choice import ray_address
from omnigrpo.infra.runtimes.local import gpu_defaults
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.storage.in_use_locks import hold
from omnigrpo.infra.storage.s3 import S3Remote


def with_runtime_engine(recipe: Recipe) -> Recipe:
    """Replace the engine `auto` with vLLM if the jobs run in another environment, as our image has vLLM."""
    cluster = recipe.cluster
    if is_local(cluster) or (cluster.runtime, cluster.slurm.container) == ("slurm", "none"):
        return recipe  # the jobs have this environment's packages
    engines = {"generation.engine": recipe.generation.engine, "evaluate.engine": recipe.evaluate.engine}
    return changed(recipe, {key: "vllm" for key, engine in engines.items() if engine == "auto"})


def is_local(cluster: ClusterSettings) -> bool:
    return cluster.runtime == "local" and not ray_address(cluster)


def load_for_this_machine(
    name: str | None, overrides: Sequence[str] = (), changes: Mapping[str, Any] | None = None
) -> tuple[Recipe, Changes]:
    """Load a recipe, and return it with the keys that its GPU preset and this machine's GPUs have set."""
    recipe, preset = load_with_preset(name, overrides, changes)
    defaults = gpu_defaults(recipe) if is_local(recipe.cluster) else {}
    return changed(recipe, defaults), preset | defaults


@dataclass(frozen=True)
class PublishedSource(ModelSource):
    manifest: Manifest
    origin: str  # names this exact model on any machine that has the registry or the bucket

    @property
    def identity(self) -> str:
        """The identity of the weights that were published, so that every copy reuses their results."""
        return str(self.manifest.inputs["model"])


def resolve_source(settings: ModelSettings) -> ModelSource:
    """Resolve a model, fetching it if it is remote. Published models and our checkpoints are verified."""
    if is_remote(settings.source):
        origin, copy = fetch_pinned(settings.source)
        hold(copy.folder)
        local = resolve_model(settings.model_copy(update={"source": str(copy.folder), "revision": None}))
        return _published(local, copy.manifest, origin)
    folder = Path(settings.source).expanduser()
    hold(folder)
    if (folder / LISTING).exists():
        _hold_checkpoint(folder)
    if (manifest := manifest_in(folder)) is None or manifest.stage != PUBLISHED:
        (model := resolve_model(settings)).check_files()
        return model
    if damaged := damaged_files(folder, manifest.files):
        raise UserError(
            f"{folder} is no longer the model that was published: {', '.join(damaged[:3])} changed or went "
            f"missing. Fetch it again, or remove its {MANIFEST} if you changed it on purpose."
        )
    model = resolve_model(settings)
    return _published(model, manifest, model.settings.source)


def resolve_checkpoint(checkpoint: str) -> ModelSource:
    """Resolve a folder that `convert` or `train` made, and refuse anything else."""
    folder = Path(checkpoint).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(
            f"There is no folder {checkpoint}. Give the one that `omnigrpo train` or `convert` printed. "
            "A published model is exported already: `omnigrpo fetch` downloads it."
        )
    _hold_checkpoint(folder)
    return resolve_model(ModelSettings(source=str(folder)))


def _hold_checkpoint(folder: Path) -> None:
    """Check one of our checkpoints, and keep retention from the weights that a LoRA save only points to."""
    check_small_files(folder)
    hold(Checkpoint(folder).base.folder)


def find_moved_models(recipe: Recipe) -> None:
    """Tell the registry where the recipe's published models are now, if their folder has moved."""
    with servers("mlflow"):
        from omnigrpo.infra.mlflow.moves import follow_moves  # MLflow is slow to import

        follow_moves(recipe.name, recipe.publish.uri)


def fetch_pinned(model: str, out: Path | None = None) -> tuple[str, Result]:
    """Fetch and verify a model. Return its name, with the version in place of an alias, and the copy."""
    if not model.startswith(REGISTRY_SCHEME):
        return model, fetch(model, out)
    with servers("mlflow"):
        from omnigrpo.infra.mlflow.registry import pin  # MLflow is slow to import

        pinned = REGISTRY_SCHEME + pin(model.removeprefix(REGISTRY_SCHEME))
        return pinned, fetch(pinned, out)


def manifest_in(folder: Path) -> Manifest | None:
    """Return a folder's manifest, or None if it has none of ours: other tools use that file name too."""
    with contextlib.suppress(DamagedManifestError):
        return read_manifest(folder)
    return None


def _published(model: ModelSource, manifest: Manifest, origin: str) -> PublishedSource:
    published = PublishedSource(**vars(model), manifest=manifest, origin=origin)
    _ = published.fingerprint  # taken now, while the files are known to be those of the manifest
    return published


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with every revision pinned, so that jobs see what was hashed
    model: ModelSource
    data: dict[str, Any]
    rewards: dict[str, Any]  # the hash of each one's code
    reward_code: Snapshot | None = None

    @classmethod
    def resolve(cls, recipe: Recipe) -> "Inputs":
        """Pin a recipe's model, data and rewards. Do it once a run: hashing data can take minutes."""
        code, model = reward_snapshot(recipe.rewards, recipe.metric.reward), _resolve(recipe, recipe.model)
        _ = model.fingerprint  # taken now, as hashing the data may be slow
        pinned = recipe.model_copy(update={"model": model.settings, "data": pin_sources(recipe.data)})
        pinned = pin_coordinates(pinned)
        rewards = by_portable_name(recipe.rewards, {reward.name: reward.identity for reward in code.rewards})
        return cls(pinned, model, prepare_inputs(pinned, S3Remote()), rewards, code)

    @property
    def training_rewards(self) -> dict[str, Any]:
        """The hashes of the rewards that training calls. The metric may name one more."""
        names = portable_names(self.recipe.rewards)
        return {
            names[it]: self.rewards[names[it]]
            for it in custom_names(self.recipe.rewards)
            if names[it] in self.rewards
        }

    @property
    def reward_sources(self) -> dict[str, str]:
        """The text of each reward file, with known secrets hidden so that it can be stored."""
        sources = self.reward_code.sources() if self.reward_code else {}
        return {name: redacted(text) for name, text in sources.items()}

    @property
    def portable(self) -> Recipe:
        """The pinned recipe, naming a fetched model by its version or location rather than by our copy."""
        if not isinstance(self.model, PublishedSource):
            return self.recipe
        return changed(self.recipe, {"model.source": self.model.origin})


def resolve_other_model(recipe: Recipe, model: str) -> ModelSource:
    """Resolve any model, with the recipe's settings for prompting it."""
    own = model == recipe.model.source  # the recipe's revision applies only to its own model
    changed = {"source": model, "revision": recipe.model.revision if own else None}
    return _resolve(recipe, ModelSettings(**recipe.model.model_dump() | changed))


def _resolve(recipe: Recipe, settings: ModelSettings) -> ModelSource:
    if recipe.publish.uri and settings.source.startswith(REGISTRY_SCHEME):
        find_moved_models(recipe)
    return resolve_source(settings)

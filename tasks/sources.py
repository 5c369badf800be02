"""Any name for a model, resolved once. A published model is known by its weights, wherever it lies."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.checkpoints.checkpoint import LISTING, check_small_files
from omnigrpo.core.errors import UserError
from omnigrpo.core.models.source import ModelSource, resolve_model
from omnigrpo.core.publishing.bundle import STAGE as PUBLISHED
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.files import damaged_files
from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError, Manifest, read_manifest
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.published import REGISTRY_SCHEME, fetch, is_remote
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.usage import hold


@dataclass(frozen=True)
class PublishedSource(ModelSource):
    manifest: Manifest
    origin: str  # names this very model on any machine that has the registry or the bucket

    @property
    def identity(self) -> str:
        """That of the weights that were published, so their results serve every copy."""
        return str(self.manifest.inputs["model"])


def resolve_source(settings: ModelSettings) -> ModelSource:
    """A remote model is fetched first. A published one, or a checkpoint of ours, is verified."""
    if is_remote(settings.source):
        origin, copy = fetch_pinned(settings.source)
        hold(copy.folder)
        local = resolve_model(settings.model_copy(update={"source": str(copy.folder), "revision": None}))
        return _published(local, copy.manifest, origin)
    folder = Path(settings.source).expanduser()
    hold(folder)
    if (folder / LISTING).exists():
        check_small_files(folder)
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


def find_moved_models(recipe: Recipe) -> None:
    """Tell the registry where the recipe's published models are now, if their folder has moved."""
    with servers("mlflow"):
        from omnigrpo.infra.tracking.moves import follow_moves  # MLflow is slow to import

        follow_moves(recipe.name, recipe.publish.uri)


def fetch_pinned(model: str, out: Path | None = None) -> tuple[str, Result]:
    """A verified copy, and its name with the version in place of an alias."""
    if not model.startswith(REGISTRY_SCHEME):
        return model, fetch(model, out)
    with servers("mlflow"):
        from omnigrpo.infra.tracking.registry import pin  # MLflow is slow to import

        pinned = REGISTRY_SCHEME + pin(model.removeprefix(REGISTRY_SCHEME))
        return pinned, fetch(pinned, out)


def manifest_in(folder: Path) -> Manifest | None:
    """Other tools write files of that name too."""
    with contextlib.suppress(DamagedManifestError):
        return read_manifest(folder)
    return None


def _published(model: ModelSource, manifest: Manifest, origin: str) -> PublishedSource:
    published = PublishedSource(**vars(model), manifest=manifest, origin=origin)
    _ = published.fingerprint  # taken now, while the files are known to be those of the manifest
    return published

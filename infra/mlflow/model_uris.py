"""Finds and fetches a published model by its folder, `s3://` URI or `models:/` name."""

from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.location import FolderLocation, Location, copy_verified
from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.host.home import home
from omnigrpo.infra.storage.in_use_locks import hold

REGISTRY_SCHEME = "models:/"


def is_remote(model: str) -> bool:
    return model.startswith((REGISTRY_SCHEME, "s3://"))


def location(uri: str) -> Location:
    if uri.startswith("s3://"):
        from omnigrpo.infra.storage.s3_models import S3Location

        return S3Location(uri)
    return FolderLocation(Path(uri).expanduser().resolve())


def fetch(model: str, out: Path | None = None) -> Result:
    """Copy a published model into `out`, or under OMNIGRPO_HOME, and verify its checksums."""
    uri, registered_content = _look_up(model) if model.startswith(REGISTRY_SCHEME) else (model, None)
    source = location(uri)
    try:
        manifest = source.read_manifest()
    except DamagedManifestError as error:
        raise UserError(f"{uri} is damaged: {error}. Publish the model again.") from None
    if manifest is None:
        raise UserError(
            f"There is no published model at {uri}: it has no {MANIFEST}. "
            "Give the location that `omnigrpo run` printed, or models:/NAME@ALIAS."
        )
    if registered_content not in (None, manifest.content):
        raise UserError(f"{uri} no longer holds the model that was registered as {model}. Publish it again.")
    hold(folder := out or home() / "fetched" / manifest.content)
    return copy_verified(manifest, source.download, folder)


def _look_up(model: str) -> tuple[str, str]:
    from omnigrpo.infra.services.servers import servers

    with servers("mlflow"):
        from omnigrpo.infra.mlflow.moves import follow_moves
        from omnigrpo.infra.mlflow.registry import look_up, pin

        version = pin(model.removeprefix(REGISTRY_SCHEME))
        follow_moves(version.partition("/")[0])
        return look_up(version)

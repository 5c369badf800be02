"""Keeps registered versions pointing at their models when a home or a project's folder has moved."""

import os
from pathlib import Path

from omnigrpo.core.results.manifest import MANIFEST, DamagedManifestError, read_manifest
from omnigrpo.infra.host.home import home
from omnigrpo.infra.mlflow.champion import Version, registry_state
from omnigrpo.infra.mlflow.client import mlflow_client, refusing_errors
from omnigrpo.infra.mlflow.registry import CONTENT_TAG, URI_TAG


def follow_moves(name: str, publish_uri: str | None = None) -> None:
    """Point each version whose folder is gone at the same model in this home, or under `publish_uri`."""
    roots = [home() / "models", *([Path(publish_uri)] if publish_uri and "://" not in publish_uri else [])]
    for version in registry_state(name).versions.values():
        uri = version.tags.get(URI_TAG, "")
        if not uri.startswith("/") or os.path.exists(Path(uri, MANIFEST)):  # noqa: PTH110 (Path's may raise)
            continue
        folders = (root / name / Path(uri).name for root in roots)
        if found := next((folder for folder in folders if _holds(folder, version)), None):
            with refusing_errors(f"note the new folder of {version.reference}"):
                mlflow_client().set_model_version_tag(name, str(version.number), URI_TAG, str(found))


def _holds(folder: Path, version: Version) -> bool:
    try:
        manifest = read_manifest(folder)
    except DamagedManifestError:
        return False
    return manifest is not None and manifest.content == version.tags[CONTENT_TAG]

"""A registered model's champion, with its lineage. Nothing here downloads weights."""

from dataclasses import dataclass

from omnigrpo.core.errors import UserError
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.publishing.bundle import LINEAGE
from omnigrpo.core.publishing.location import copy_verified
from omnigrpo.core.results.manifest import DamagedManifestError, Manifest
from omnigrpo.infra.home import home
from omnigrpo.infra.published import location
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.tracking.alias import standing
from omnigrpo.infra.tracking.moves import follow_moves
from omnigrpo.infra.tracking.registry import CONTENT_TAG, URI_TAG
from omnigrpo.infra.tracking.standing import Version
from omnigrpo.infra.usage import hold


@dataclass(frozen=True)
class Champion:
    version: int
    reference: str  # `models:/NAME/VERSION`, which stays true when the alias moves
    weights: str  # their identity
    lineage: Lineage

    @property
    def next_row(self) -> int:
        return self.lineage.runs[-1].next_row if self.lineage.runs else 0


def champion(name: str, publish_uri: str | None = None) -> Champion | None:
    """Its model is also looked for in this home and under `publish_uri`, in case its folder has moved."""
    with servers("mlflow"):
        follow_moves(name, publish_uri)
        version = standing(name).champion
    if version is None:
        return None
    manifest = published_manifest(version)
    return Champion(version.number, version.reference, manifest.inputs["model"], _lineage(version, manifest))


def rolled_back(name: str, version: int) -> bool:
    with servers("mlflow"):
        found = standing(name).versions.get(version)
    return bool(found and found.rolled_back)


def published_manifest(version: Version) -> Manifest:
    """Refuses a version whose model is not where it was published."""
    remedy = f"Choose another champion with `omnigrpo rollback {version.name} --to VERSION`."
    if URI_TAG not in version.tags:
        raise UserError(f"{version.reference} was not published by omnigrpo. {remedy}")
    try:
        manifest = location(version.tags[URI_TAG]).read_manifest()
    except DamagedManifestError:
        manifest = None
    if manifest is None or manifest.content != version.tags[CONTENT_TAG]:
        raise UserError(
            f"{version.reference} is no longer at {version.tags[URI_TAG]}, as seen from here. "
            f"Put it back. Or: {remedy}"
        )
    return manifest


def _lineage(version: Version, manifest: Manifest) -> Lineage:
    files = {name: checksum for name, checksum in manifest.files.items() if name.startswith(f"{LINEAGE}/")}
    if not files:
        return Lineage(version.reference)
    part = Manifest.of(LINEAGE, {}, {}, files)
    hold(folder := home() / "fetched" / part.content)
    return Lineage.load(
        copy_verified(part, location(version.tags[URI_TAG]).download, folder).folder / LINEAGE
    )

"""Chooses the host's folders and RDMA devices that a job in a container is given."""

from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.custom import custom_names
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobRequest, Resources

TEMPORARY = Path("/tmp")
RDMA_DEVICES = "/dev/infiniband"


@dataclass(frozen=True)
class Mount:
    path: Path
    writable: bool = True

    @classmethod
    def parse(cls, text: str) -> "Mount":
        return cls(Path(text.removesuffix(":ro")), writable=not text.endswith(":ro"))

    def covers(self, other: "Mount") -> bool:
        return other.path.is_relative_to(self.path) and self.writable >= other.writable


def hub_cache() -> Path:
    """Return the hub's cache folder. Jobs get it as HF_HUB_CACHE, so nothing is downloaded twice."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).resolve()


def job_mounts(request: JobRequest, *more: Mount) -> list[Mount]:
    """Return a job's mounts, outermost first. Writable ones are created here, or root would own them."""
    spec = JobFolder(request.folder).spec_values()
    recipe = Recipe.model_validate(spec["recipe"])
    written = [home(), request.folder, *_local([recipe.publish.uri] if "uri" in spec else [])]
    for folder in written:
        folder.mkdir(parents=True, exist_ok=True)
    read = [_with_siblings(path) for path in _local([*_sources(recipe), spec.get("checkpoint")])]
    read += _local([name.rpartition(":")[0] for name in custom_names(recipe.rewards, recipe.metric.reward)])
    inputs = [Mount(path, writable=path == TEMPORARY) for path in read if path.exists()]
    return _fewest([*more, *map(Mount, written), *inputs])


def wants_rdma(cluster: ClusterSettings, needs: Resources) -> bool:
    """Return whether a job needs RDMA devices. Without them NCCL silently crosses nodes over TCP."""
    return cluster.rdma and needs.nodes > 1 and needs.gpus > 0


def names_devices(cluster: ClusterSettings) -> bool:
    """Return whether the recipe itself lists RDMA devices for its containers."""
    return any(device.startswith(RDMA_DEVICES) for device in cluster.container.devices)


def _sources(recipe: Recipe) -> list[str | None]:
    model, data = recipe.model, recipe.data
    return [model.source, model.hf_config, data.source, *data.mix, *data.held_out.values()]


def _local(names: list[str | None]) -> list[Path]:
    return [Path(name) for name in names if name and name.startswith("/")]


def _with_siblings(path: Path) -> Path:
    """Widen a file to its folder, for the images beside it, unless that would hide one such as /opt."""
    may_widen = len(path.parents) > 2 or path.parent == TEMPORARY
    return path.parent if may_widen and path.is_file() else path


def _fewest(mounts: list[Mount]) -> list[Mount]:
    kept: list[Mount] = []
    for mount in sorted(mounts, key=lambda mount: (mount.path, not mount.writable)):
        if not any(outer.covers(mount) for outer in kept):
            kept.append(mount)
    return kept

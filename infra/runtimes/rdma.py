"""Which jobs get their hosts' RDMA devices. Without them NCCL crosses nodes over TCP, and says nothing."""

from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.jobs.runtime import Resources

DEVICES = "/dev/infiniband"


def wants_rdma(cluster: ClusterSettings, needs: Resources) -> bool:
    return cluster.rdma and needs.nodes > 1 and needs.gpus > 0


def names_devices(cluster: ClusterSettings) -> bool:
    """Whether the recipe lists them itself, for its containers."""
    return any(device.startswith(DEVICES) for device in cluster.container.devices)

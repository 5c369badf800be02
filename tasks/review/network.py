"""Whether training on several nodes gets RDMA devices."""

from collections.abc import Collection
from contextlib import closing, suppress

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.runtimes.rdma import names_devices
from omnigrpo.tasks.review.findings import Findings, Probe

OVER_TCP = "NCCL may cross nodes over TCP, which is many times slower than InfiniBand or RoCE"


def rdma_probe(cluster: ClusterSettings, stages: Collection[str]) -> Probe:
    def ask() -> Findings:
        crosses_nodes = "train" in stages and cluster.nodes > 1 and cluster.gpus_per_node
        remedy = crosses_nodes and _remedy(cluster)
        return Findings(
            warnings=[f"Training asks for no RDMA devices, so {OVER_TCP}. {remedy}"] * bool(remedy)
        )

    return Probe("runtime", ask, Findings())


def _remedy(cluster: ClusterSettings) -> str | None:
    """None if the jobs get the devices. Outside a container, and in Apptainer, they see the host's."""
    if cluster.runtime == "kuberay" and not (cluster.kuberay.rdma or (cluster.rdma and _is_offered(cluster))):
        return "Name your device plugin's resource in cluster.kuberay.rdma; see docs/kubernetes.md."
    in_pyxis = cluster.runtime == "slurm" and cluster.slurm.container == "pyxis"
    if not cluster.rdma and (in_pyxis or (cluster.runtime == "container" and not names_devices(cluster))):
        return "Set cluster.rdma=true."
    return None


def _is_offered(cluster: ClusterSettings) -> bool:
    from omnigrpo.infra.runtimes.kuberay import CHECK_SECONDS, offered_rdma  # its client is slow to import
    from omnigrpo.infra.runtimes.kuberay_api import Api

    # The runtime's own probe reports a cluster that does not answer.
    with suppress(UserError, OSError), closing(Api(cluster.kuberay.namespace, CHECK_SECONDS)) as api:
        return bool(offered_rdma(cluster, api))
    return False

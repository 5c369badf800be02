"""The `cluster` section: where the stages run."""

from typing import Literal

from omnigrpo.core.recipes.runtimes import ContainerSettings, KubeRaySettings, SlurmSettings
from omnigrpo.core.recipes.section import Section, execution, section

type GpuName = Literal["A100", "H100", "H200", "B200", "B300", "GB200", "GB300"]


class ClusterSettings(Section):
    runtime: Literal["local", "container", "slurm", "kuberay", "ray"] = execution(
        "local", "What runs the jobs. `local` starts Ray on this machine, unless an address is set."
    )
    address: str | None = execution(
        None, "An existing Ray cluster, such as `http://head:8265`. RAY_ADDRESS comes before it."
    )
    image: str | None = execution(None, "Our image, for the `container`, `slurm` and `kuberay` runtimes.")
    nodes: int = execution(1, "Nodes in all: training's, and generation's if it is not colocated.", ge=1)
    gpus_per_node: int = execution(
        0, "GPUs on each node; 0 trains on CPUs. Unset, a local run takes GPUs if its vLLM needs them.", ge=0
    )
    gpu: GpuName | None = execution(
        None,
        "The kind of GPU. `plan` judges by it, and a shipped recipe's layout follows it. "
        "For any other kind, leave it unset and give `gpu_memory_gib`.",
    )
    gpu_memory_gib: float | None = execution(
        None,
        "The memory of each GPU. `plan` judges by it, whatever `gpu` names or this machine has.",
        gt=0,
        le=4096,
    )
    share_gpus: bool = execution(
        False, "For rehearsals on the `local` runtime: if this machine has fewer GPUs, ranks share them."
    )
    cpu_ranks: int = execution(1, "Trainer processes, when there are no GPUs.", ge=1)
    segment_size: int | None = execution(
        None, "Take nodes in segments of this many, each inside one NVLink domain.", ge=1
    )
    strict_topology: bool = execution(False, "Refuse nodes whose NVLink domain is unknown.")
    rdma: bool = execution(
        False, "Give a job on several nodes the RDMA devices that its hosts have, for InfiniBand or RoCE."
    )
    wait_seconds: float = execution(180, "How long a started job waits for its nodes and GPUs.", gt=0)
    container: ContainerSettings = section(ContainerSettings, "For `runtime: container`.")
    slurm: SlurmSettings = section(SlurmSettings, "For `runtime: slurm`.")
    kuberay: KubeRaySettings = section(KubeRaySettings, "For `runtime: kuberay`.")

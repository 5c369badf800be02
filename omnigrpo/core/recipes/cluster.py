"""The `cluster.container`, `cluster.slurm` and `cluster.kuberay` sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, field_validator, model_validator

from omnigrpo.core.recipes.section import Section, execution, section

type GpuName = Literal["A100", "H100", "H200", "B200", "B300", "GB200", "GB300"]


SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
# By these a job is found, followed and continued.
_OUR_FLAGS = (
    *("--array", "--chdir", "--error", "--export", "--job-name", "--no-requeue", "--nodes", "--ntasks"),
    *("--ntasks-per-node", "--open-mode", "--output", "--signal", "--time", "--wait", "--wrap", "--clusters"),
)


def _has_no_secret(variables: dict[str, str]) -> dict[str, str]:
    if secrets := [name for name in variables if SECRET_NAME.search(name.upper())]:
        raise ValueError(
            f"{secrets[0]} is a secret, and recipes are recorded. Export it, and name it in OMNIGRPO_SECRETS"
        )
    return variables


def _is_an_engine(address: str) -> str:
    if not re.fullmatch(r"(ssh://|tcp://|unix:///)\S+", address):
        raise ValueError(f"give ssh://HOST, tcp://HOST:PORT or unix:///SOCKET, not {address!r}")
    return address


def _is_a_mount(mount: str) -> str:
    if not re.fullmatch(r"/[^:]+(:ro)?", mount):
        raise ValueError(f"give /PATH or /PATH:ro, which is mounted at the same path, not {mount!r}")
    return mount


Variables = Annotated[dict[str, str], AfterValidator(_has_no_secret)]


class ContainerSettings(Section):
    hosts: list[Annotated[str, AfterValidator(_is_an_engine)]] = execution(
        [], "An engine for each node, such as `ssh://node1`. Unset puts every node on this machine."
    )
    mounts: list[Annotated[str, AfterValidator(_is_a_mount)]] = execution(
        [], "More folders for the jobs, as `/path` or `/path:ro`. Those that the recipe names need no entry."
    )
    devices: list[str] = execution([], "More devices for the jobs on GPUs, such as `/dev/gdrdrv`.")
    environment: Variables = execution({}, "Variables for the jobs, such as NCCL's. Not for secrets.")


class SlurmSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    account: str | None = execution(None, "The account to charge.")
    partition: str | None = execution(None, "The partition; by default, the cluster's.")
    cpu_partition: str | None = execution(None, "Another partition for the stages that hold no GPU.")
    qos: str | None = execution(None, "The quality of service.")
    time_limit_minutes: int = execution(240, "Of one allocation. Training goes on in the next.", ge=1)
    save_seconds: int = execution(
        600,
        "How long before the limit training is asked to stop: a step and a save must fit.",
        ge=1,
        le=60_000,
    )
    container: Literal["pyxis", "apptainer", "none"] = execution(
        "pyxis", "What runs `cluster.image`. With `none`, nodes run the flow's own Python, at the same path."
    )
    mounts: list[str] = execution([], "More folders for the container, each as `PATH[:PATH_INSIDE][:ro]`.")
    environment: Variables = execution({}, "Variables for the jobs, such as NCCL's. Not for secrets.")
    flags: list[str] = execution([], "More `sbatch` flags for every stage, each as `--name=value`.")
    gpu_flags: list[str] = execution(["--exclusive", "--mem=0"], "Flags for the stages that hold GPUs.")
    cpu_flags: list[str] = execution(["--cpus-per-task=16", "--mem=128G"], "Flags for the other stages.")
    offline: bool = execution(
        True, "Nodes reach neither the hub nor S3: the flow's host fetches for them, and uploads to S3."
    )

    @field_validator("flags", "gpu_flags", "cpu_flags")
    @classmethod
    def _check_flags(cls, flags: list[str]) -> list[str]:
        for flag in flags:
            if not re.fullmatch(r"--[a-z][a-z0-9-]*(=.*)?", flag):
                raise ValueError(f"write {flag!r} in its long form, as one item: --name=value")
            if (name := flag.partition("=")[0]) in _OUR_FLAGS:
                raise ValueError(f"omnigrpo sets {name} itself, or cannot follow such a job. Take it out")
        return flags

    @field_validator("mounts")
    @classmethod
    def _check_mounts(cls, mounts: list[str]) -> list[str]:
        for mount in mounts:
            if not re.fullmatch(r"/[^:,]*(:/[^:,]*)?(:ro)?", mount):
                raise ValueError(f"write {mount!r} as /path or /path:/inside, and add :ro for read-only")
        return mounts

    @model_validator(mode="after")
    def _check_time(self) -> Self:
        # Slurm may give its warning a minute early.
        if self.save_seconds + 60 >= self.time_limit_minutes * 60:
            raise ValueError("save_seconds leaves no time to train. Lower it, or raise time_limit_minutes")
        return self


class KubeRaySettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    namespace: str | None = execution(None, "By default, that of the kubeconfig's context or the flow's pod.")
    service_account: str | None = execution(
        None, "The pods'. If it may get nodes, their labels guide placement."
    )
    labels: dict[str, str] = execution({}, "Of the RayJob, such as `kueue.x-k8s.io/queue-name`.")
    volumes: dict[str, dict[str, Any]] = execution(
        {}, "A Kubernetes volume source for each path. One must hold OMNIGRPO_HOME, at the flow's path."
    )
    secrets: list[str] = execution(
        [], "Secrets whose keys become the jobs' variables. With none, each job gets one with the flow's."
    )
    environment: Variables = execution({}, "Variables for the jobs, such as NCCL's. Not for secrets.")
    cpus: int = execution(16, "Cores of a pod that holds no GPU.", ge=1)
    memory_gib: int = execution(128, "Memory of a pod that holds no GPU.", ge=1)
    cpus_per_gpu: int = execution(8, "Cores of the other pods, for each GPU.", ge=1)
    memory_gib_per_gpu: int = execution(128, "Memory of the other pods, for each GPU.", ge=1)
    shared_memory_gib: int = execution(64, "Size of /dev/shm. What is used of it counts as memory.", ge=1)
    rdma: dict[str, int] = execution(
        {}, "Resources for each pod of a job on several nodes: `{rdma/ib: 1}`. `cluster.rdma` can find them."
    )
    tolerations: list[dict[str, Any]] = execution([], "Of every pod, as Kubernetes writes them.")
    node_selector: dict[str, str] = execution({}, "Labels of the nodes for the stages that hold GPUs.")
    cpu_node_selector: dict[str, str] = execution({}, "Labels of the nodes for the other stages.")
    pod_template: dict[str, Any] = execution({}, "Merged into every pod's template, for all else.")
    start_seconds: float | None = execution(
        1800, "How long pods may take to start; `null` is for ever. A suspended job's wait is free.", gt=0
    )

    @field_validator("volumes")
    @classmethod
    def _check_volumes(cls, volumes: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for path, source in volumes.items():
            if not path.startswith("/") or [type(value) for value in source.values()] != [dict]:
                raise ValueError(
                    f"write {path!r} like `/shared: {{persistentVolumeClaim: {{claimName: NAME}}}}`"
                )
        return volumes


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

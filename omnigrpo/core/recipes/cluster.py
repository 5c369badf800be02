"""The `cluster` section, which says where the stages run, and its subsection for each runtime."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, field_validator, model_validator

from omnigrpo.core.recipes.section import Section, execution, section

type GpuName = Literal["A100", "H100", "H200", "B200", "B300", "GB200", "GB300"]

SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
# Users may not set these sbatch flags: omnigrpo relies on them to find, follow and requeue a job.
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


def _is_an_engine_address(address: str) -> str:
    if not re.fullmatch(r"(ssh://|tcp://|unix:///)\S+", address):
        raise ValueError(f"give ssh://HOST, tcp://HOST:PORT or unix:///SOCKET, not {address!r}")
    return address


def _is_a_mount(mount: str) -> str:
    if not re.fullmatch(r"/[^:]+(:ro)?", mount):
        raise ValueError(f"give /PATH or /PATH:ro, which is mounted at the same path, not {mount!r}")
    return mount


Variables = Annotated[dict[str, str], AfterValidator(_has_no_secret)]


class ContainerSettings(Section):
    hosts: list[Annotated[str, AfterValidator(_is_an_engine_address)]] = execution(
        [], "A container engine's address for each node, such as `ssh://node1`. Unset uses this machine."
    )
    mounts: list[Annotated[str, AfterValidator(_is_a_mount)]] = execution(
        [], "More folders to mount, as `/path` or `/path:ro`. The recipe's own are mounted already."
    )
    devices: list[str] = execution([], "More devices to pass to GPU jobs, such as `/dev/gdrdrv`.")
    environment: Variables = execution(
        {}, "The jobs' environment variables, such as NCCL's. Not for secrets."
    )


class SlurmSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    account: str | None = execution(None, "The account to charge.")
    partition: str | None = execution(None, "The partition. Unset uses the cluster's default.")
    cpu_partition: str | None = execution(None, "A separate partition for the stages that use no GPU.")
    qos: str | None = execution(None, "The quality of service.")
    time_limit_minutes: int = execution(
        240, "Each allocation's time limit. Training resumes in the next.", ge=1
    )
    save_seconds: int = execution(
        600,
        "Ask training to stop this long before the time limit. A step and a checkpoint must fit in it.",
        ge=1,
        le=60_000,
    )
    container: Literal["pyxis", "apptainer", "none"] = execution(
        "pyxis", "The tool that runs `cluster.image`. With `none`, nodes run the flow's Python at its path."
    )
    mounts: list[str] = execution([], "More folders for the container, each as `PATH[:PATH_INSIDE][:ro]`.")
    environment: Variables = execution(
        {}, "The jobs' environment variables, such as NCCL's. Not for secrets."
    )
    flags: list[str] = execution([], "More `sbatch` flags for every stage, each as `--name=value`.")
    gpu_flags: list[str] = execution(["--exclusive", "--mem=0"], "`sbatch` flags for the GPU stages.")
    cpu_flags: list[str] = execution(["--cpus-per-task=16", "--mem=128G"], "`sbatch` flags for the others.")
    offline: bool = execution(
        True, "Assume that nodes cannot reach the hub or S3. The flow's host downloads and uploads for them."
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

    namespace: str | None = execution(
        None, "Unset uses the kubeconfig context's namespace, or the flow pod's."
    )
    service_account: str | None = execution(
        None, "The pods' service account. If it may read nodes, their labels guide placement."
    )
    labels: dict[str, str] = execution({}, "The RayJob's labels, such as `kueue.x-k8s.io/queue-name`.")
    volumes: dict[str, dict[str, Any]] = execution(
        {}, "A Kubernetes volume source for each mount path. One must hold the flow's OMNIGRPO_HOME."
    )
    secrets: list[str] = execution(
        [], "Kubernetes Secrets to load into the jobs' environment. Unset passes on the flow's secrets."
    )
    environment: Variables = execution(
        {}, "The jobs' environment variables, such as NCCL's. Not for secrets."
    )
    cpus: int = execution(16, "Cores for a pod without GPUs.", ge=1)
    memory_gib: int = execution(128, "Memory for a pod without GPUs.", ge=1)
    cpus_per_gpu: int = execution(8, "Cores per GPU, for a pod with GPUs.", ge=1)
    memory_gib_per_gpu: int = execution(128, "Memory per GPU, for a pod with GPUs.", ge=1)
    shared_memory_gib: int = execution(64, "The size of /dev/shm. Its contents count as pod memory.", ge=1)
    rdma: dict[str, int] = execution(
        {}, "RDMA resources per pod of a multi-node job, as `{rdma/ib: 1}`. `cluster.rdma` can find them."
    )
    tolerations: list[dict[str, Any]] = execution([], "Kubernetes tolerations for every pod.")
    node_selector: dict[str, str] = execution({}, "The node selector for the stages that use GPUs.")
    cpu_node_selector: dict[str, str] = execution({}, "The node selector for the other stages.")
    pod_template: dict[str, Any] = execution({}, "Any other fields, merged into every pod's template.")
    start_seconds: float | None = execution(
        1800, "How long pods may take to start, not counting time suspended. `null` is no limit.", gt=0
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
        "local", "Where the jobs run. `local` starts Ray on this machine, unless an address is set."
    )
    address: str | None = execution(
        None, "An existing Ray cluster, such as `http://head:8265`. RAY_ADDRESS overrides it."
    )
    image: str | None = execution(None, "The omnigrpo image, for `container`, `slurm` and `kuberay`.")
    nodes: int = execution(1, "The total number of nodes, including those of a non-colocated engine.", ge=1)
    gpus_per_node: int = execution(
        0,
        "GPUs on each node; 0 trains on CPUs. If unset, a local run takes GPUs if its vLLM needs them.",
        ge=0,
    )
    gpu: GpuName | None = execution(
        None,
        "The GPU model that `plan` checks against, and that a shipped recipe's layout is adapted to. For any"
        " other model, leave it unset and set `gpu_memory_gib`.",
    )
    gpu_memory_gib: float | None = execution(
        None,
        "The memory per GPU that `plan` checks against, and that presets adapt to. It overrides `gpu` and"
        " this machine's GPUs.",
        gt=0,
        le=4096,
    )
    share_gpus: bool = execution(
        False, "Let ranks share GPUs if this machine has too few, to rehearse on the `local` runtime."
    )
    cpu_ranks: int = execution(1, "The number of trainer processes when there are no GPUs.", ge=1)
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

"""The `cluster.kuberay` section: the RayJob of each stage."""

from typing import Any

from pydantic import ConfigDict, field_validator

from omnigrpo.core.recipes.container import Variables
from omnigrpo.core.recipes.section import Section, execution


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

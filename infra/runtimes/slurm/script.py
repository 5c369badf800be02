"""Builds what `sbatch` is given: the flags that ask for an allocation, and the script that runs in it."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.jobs.runtime import Resources
from omnigrpo.infra.runtimes.mounts import RDMA_DEVICES, Mount, wants_rdma
from omnigrpo.infra.runtimes.slurm import allocation as files

CLEANUP_SECONDS = 15  # between giving up on a save and the limit, to end Ray and requeue

SCRIPT = f"""\
#!/bin/bash
# One allocation of an omnigrpo stage. Slurm starts it in the folder that holds its files.
trap 'touch {files.WARNED}' USR1
trap 'touch {files.ENDING}' TERM
rm -f {files.ADDRESS} {files.WARNED} {files.ENDING} {files.EXIT_STATUS}
echo "Slurm job $SLURM_JOB_ID, allocation $((${{{{SLURM_RESTART_COUNT:-0}}}} + 1)), on $SLURM_JOB_NODELIST"

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export RAY_AUTH_TOKEN
{{rdma}}{{step}} &
step=$!
# A trapped signal ends `wait`, but not the step.
while wait $step; code=$?; kill -0 $step 2>/dev/null; do :; done

ls >/dev/null  # NFS shows what the nodes wrote
status=$(cat {files.EXIT_STATUS} 2>/dev/null) || exit $((code ? code : 1))
[ "$status" = {files.CONTINUE} ] || exit "$status"
[ -e {files.ENDING} ] && exit 1  # cancelled, or Slurm is requeueing it already
echo "Going on in the next allocation."
scontrol requeue "$SLURM_JOB_ID" || echo "Slurm refused to requeue the job. Run again to continue."
exit 1
"""
# Where a site hides /dev from containers, enroot's hook adds Mellanox NICs. It fails on a node that has none.
MELLANOX = f"""\
if [ -e {RDMA_DEVICES}/rdma_cm ] &&
    compgen -G '/sys/bus/pci/drivers/mlx?_core/*/infiniband_verbs' >/dev/null; then
    export MELLANOX_VISIBLE_DEVICES=${{MELLANOX_VISIBLE_DEVICES:-all}}
fi
"""


def resource_flags(cluster: ClusterSettings, needs: Resources, in_blocks: bool = False) -> list[str]:
    """Return the flags that request nodes and GPUs. The user's own come last, so that they win."""
    slurm = cluster.slurm
    in_segments = in_blocks and cluster.segment_size and needs.nodes % cluster.segment_size == 0
    values = {
        "nodes": needs.nodes,
        "ntasks-per-node": 1,
        "time": slurm.time_limit_minutes,
        "account": slurm.account,
        "qos": slurm.qos,
        "partition": slurm.partition if needs.gpus else slurm.cpu_partition or slurm.partition,
        "gres": needs.gpus and f"gpu:{needs.gpus_per_node}",
        "segment": in_segments and cluster.segment_size,
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value]
    return [*flags, *slurm.flags, *(slurm.gpu_flags if needs.gpus else slurm.cpu_flags)]


def job_flags(cluster: ClusterSettings, key: str, folder: Path) -> list[str]:
    return [
        f"--job-name={key}",
        f"--chdir={folder}",
        f"--output={files.LOG}",
        f"--error={files.LOG}",
        "--open-mode=append",
        "--export=ALL",
        "--requeue",
        f"--signal=B:USR1@{cluster.slurm.save_seconds + CLEANUP_SECONDS}",
    ]


def batch_script(cluster: ClusterSettings, needs: Resources, folder: Path, mounts: Sequence[Mount]) -> str:
    step = ["srun", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--kill-on-bad-exit=1"]
    step += _python(cluster, needs, mounts)
    step += ["-m", "omnigrpo.infra.runtimes.slurm.node", str(folder)]
    rdma = MELLANOX if cluster.slurm.container == "pyxis" and wants_rdma(cluster, needs) else ""
    return SCRIPT.format(rdma=rdma, step=shlex.join(step))


def image_file(cluster: ClusterSettings) -> Path | None:
    """Return the image's path, or None if the image is in a registry."""
    image = cluster.image or ""
    is_file = image.startswith(("/", ".", "~")) or ("://" not in image and image.endswith((".sif", ".sqsh")))
    return Path(image).expanduser().absolute() if is_file else None


def _python(cluster: ClusterSettings, needs: Resources, mounts: Sequence[Mount]) -> list[str]:
    if cluster.slurm.container == "none":
        return [sys.executable]
    image, binds = str(image_file(cluster) or cluster.image), _binds(cluster, mounts)
    if cluster.slurm.container == "pyxis":
        return [f"--container-image={image}", f"--container-mounts={binds}", "python"]
    if not image_file(cluster) and "://" not in image:
        image = f"docker://{image}"
    gpus = ["--nv"] if needs.gpus else []
    return ["apptainer", "exec", "--no-eval", *gpus, f"--bind={binds}", image, "python"]


def _binds(cluster: ClusterSettings, mounts: Sequence[Mount]) -> str:
    for path in (mount.path for mount in mounts):
        if set(str(path)) & set(':,"\\'):
            raise UserError(f"{path} cannot be mounted, for the punctuation in its name. Rename or move it.")
    ours = [f"{mount.path}{'' if mount.writable else ':ro'}" for mount in mounts]
    binds = [*ours, *cluster.slurm.mounts]
    return ",".join(bind if ":/" in bind else f"{bind.removesuffix(':ro')}:{bind}" for bind in binds)

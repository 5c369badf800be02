"""The `cluster.slurm` section: what an allocation asks for."""

import re
from typing import Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from omnigrpo.core.recipes.container import Variables
from omnigrpo.core.recipes.section import Section, execution

# By these a job is found, followed and continued.
_OUR_FLAGS = (
    *("--array", "--chdir", "--error", "--export", "--job-name", "--no-requeue", "--nodes", "--ntasks"),
    *("--ntasks-per-node", "--open-mode", "--output", "--signal", "--time", "--wait", "--wrap", "--clusters"),
)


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

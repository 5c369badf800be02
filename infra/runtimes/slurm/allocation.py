"""Defines the files that the flow, the batch script and the nodes of a Slurm job exchange."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from omnigrpo.core.results.files import write_whole
from omnigrpo.infra.host.processes import exists_on_nfs
from omnigrpo.infra.jobs.folder import JobFolder

FOLDER = "slurm"  # inside the job's folder, and so removed with it
SCRIPT, LOG, SPEC = "batch.sh", "log", "order.json"  # SPEC holds an AllocationSpec
MARKS = "marks"  # what had been saved when each allocation began, one a line
# Each allocation starts by removing these.
ADDRESS = "address"  # of Ray's head
WARNED = "warned"  # the time limit is near
ENDING = "ending"  # Slurm is ending the job now
EXIT_STATUS = "verdict"  # the stage's exit code, or CONTINUE
CONTINUE = "continue"


class AllocationSpec(BaseModel):
    """Tells the nodes what to run. It holds no secret."""

    format_version: Literal[1] = 1
    module: str
    nodes: int
    gpus_per_node: int
    wait_seconds: float
    save_seconds: float
    environment: dict[str, str]


@dataclass(frozen=True)
class AllocationFolder:
    path: Path

    @property
    def job(self) -> JobFolder:
        return JobFolder(self.path.parent)

    def has(self, name: str) -> bool:
        return exists_on_nfs(self.path / name)

    def read(self, name: str) -> str:
        return (self.path / name).read_text(encoding="utf-8") if self.has(name) else ""

    def write(self, name: str, text: str) -> None:
        write_whole(self.path / name, text)

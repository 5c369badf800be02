"""Lists this machine's GPUs without loading CUDA."""

import os
import shutil
import subprocess
from itertools import cycle, islice


def visible_gpus() -> list[str]:
    """Return the ids of the usable GPUs, as CUDA_VISIBLE_DEVICES names them."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(map(str, range(present)))
    return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")][:present]


def gpus_for(ranks: int) -> list[str]:
    """Return a visible GPU for each rank, round-robin if there are fewer GPUs than ranks."""
    return list(islice(cycle(visible_gpus()), ranks))

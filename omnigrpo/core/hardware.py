"""The GPUs that we know, in one table. Loads no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float  # what a process can allocate, a little under the nominal size
    peak_tflops: Mapping[str, float]  # dense, by number format; a format that is absent has no hardware


# The SXM parts, by their makers' rates. Only the Hopper rows were checked on a card.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 79, {"bf16": 312}),
        Gpu("H100", 79, {"bf16": 989, "fp8": 1979}),
        Gpu("H200", 139, {"bf16": 989, "fp8": 1979}),
        Gpu("B200", 178, {"bf16": 2250, "fp8": 4500, "fp4": 9000}),
        Gpu("B300", 267, {"bf16": 2250, "fp8": 4500, "fp4": 13500}),
        Gpu("GB200", 184, {"bf16": 2500, "fp8": 5000, "fp4": 10000}),
        Gpu("GB300", 276, {"bf16": 2500, "fp8": 5000, "fp4": 15000}),
    )
}


def find_gpu(device_name: str) -> Gpu | None:
    """The row for a name as the driver gives it, such as "NVIDIA H100 80GB HBM3"."""
    words = set(re.split(r"[\s-]+", device_name.upper()))
    if words & {"PCIE", "NVL", "MIG", "40GB"}:  # slower or smaller cards under the same name
        return None
    return next((gpu for name, gpu in GPUS.items() if name in words), None)

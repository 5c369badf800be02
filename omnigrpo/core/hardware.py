"""The table of known GPUs, which `plan`, MFU and the recipe presets use. It loads no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

GIB = 2**30
DEEPEP_NODE = 8  # between nodes, DeepEP takes every run of this many ranks to be one node

_FORMATS = {"Ampere": (), "Hopper": ("fp8",), "Blackwell": ("fp8", "mxfp8", "nvfp4")}
# The number format whose rate bounds each `train.precision`.
_MULTIPLIED_AS = {"fp8": "fp8", "mxfp8": "fp8", "nvfp4": "fp4"}


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str
    memory_gib: float  # what a process can allocate, a little under the nominal size
    memory_gb_per_s: float  # memory bandwidth
    peak_tflops: Mapping[str, float]  # dense, by number format
    gpus_per_node: int = 8
    nvlink_domain: int = 8  # the GPUs that NVLink joins
    dispatchers: tuple[str, ...] = ("alltoall", "deepep", "hybridep")
    nvls: bool = True  # whether its switches multicast and reduce (NVLink SHARP)
    unverified: tuple[str, ...] = ()  # the formats whose rate no source confirmed

    @property
    def formats(self) -> tuple[str, ...]:
        """The low precisions that this GPU has hardware for."""
        return _FORMATS[self.architecture]

    @property
    def nodes_per_domain(self) -> int:
        return self.nvlink_domain // self.gpus_per_node

    @property
    def is_in_rack(self) -> bool:
        """Whether NVLink reaches beyond the node."""
        return self.nvlink_domain > self.gpus_per_node

    def peak_flops(self, precision: str = "bf16") -> float:
        """Return the peak FLOP/s. A precision that the GPU has no hardware for gets bf16's rate."""
        return 1e12 * self.peak_tflops[_MULTIPLIED_AS[precision] if precision in self.formats else "bf16"]


def _rates(*tflops: float) -> dict[str, float]:
    return dict(zip(("bf16", "fp8", "fp4"), tflops, strict=False))


def _in_nvl72(gpu: Gpu) -> Gpu:
    """Put a GPU in an 18-node NVL72 rack. DeepEP cannot run there: it assumes NVLink domains of eight."""
    return replace(gpu, gpus_per_node=4, nvlink_domain=72, dispatchers=("alltoall", "hybridep"))


# The SXM models, from their published specifications. Only Hopper's memory was checked on a real GPU.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", "Ampere", 79, 2039, _rates(312), nvls=False),
        Gpu("H100", "Hopper", 79, 3350, _rates(989, 1979)),
        Gpu("H200", "Hopper", 139, 4800, _rates(989, 1979)),
        Gpu("B200", "Blackwell", 178, 7700, _rates(2250, 4500, 9000)),
        Gpu("B300", "Blackwell", 267, 7700, _rates(2250, 4500, 13500), unverified=("fp8", "fp4")),
        _in_nvl72(Gpu("GB200", "Blackwell", 184, 8000, _rates(2500, 5000, 10000))),
        _in_nvl72(Gpu("GB300", "Blackwell", 276, 8000, _rates(2500, 5000, 15000), unverified=("fp8", "fp4"))),
    )
}
LARGEST_GPU = max(GPUS.values(), key=lambda gpu: gpu.memory_gib)


def find_gpu(device_name: str) -> Gpu | None:
    """Look up a GPU by the name that the driver reports, such as "NVIDIA H100 80GB HBM3"."""
    words = set(re.split(r"[\s-]+", device_name.upper()))
    if words & {"PCIE", "NVL", "MIG", "40GB"}:  # slower or smaller GPUs under the same name
        return None
    return next((gpu for name, gpu in GPUS.items() if name in words), None)

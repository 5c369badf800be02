"""Times our RMSNorm and cross-entropy beside Liger's, forward and backward, at Omni's sizes."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from omnigrpo.core.benchmarks.measuring import GpuMemory, device_name, seconds_of, summarise
from omnigrpo.core.kernels.liger import liger_rms_norm, liger_token_logprobs, require_liger
from omnigrpo.core.kernels.logprobs import token_logprobs
from omnigrpo.core.kernels.norms import rms_norm

_WARMUP = 2
_NORM_ROWS = 8


def run(
    tokens: PositiveInt = 16384,
    hidden: PositiveInt = 2688,
    vocab: PositiveInt = 131072,
    steps: PositiveInt = 5,
) -> dict[str, Any]:
    """Time both kernels. `speedup` is Liger's time divided by ours, for the kernel where that is lower."""
    require_liger()
    x, gain, head = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()
        for shape, scale in (((tokens, hidden), 1), ((hidden,), 1), ((vocab, hidden), hidden**-0.5))
    )
    vars(head)["main_grad"] = torch.zeros_like(head, dtype=torch.float32)  # as in the trainer
    labels = torch.randint(vocab, (tokens,), device="cuda")
    # Repeat the input, or the norm would be so short that the timing measured the host's launches.
    rows = x.detach().repeat(_NORM_ROWS, 1).requires_grad_()
    norms = {
        "ours": lambda: rms_norm(rows, gain, 1e-5),
        "liger": lambda: liger_rms_norm(rows, gain, 1e-5),
    }
    logprobs = {
        "ours": lambda: token_logprobs(x, head, labels),
        "liger": lambda: liger_token_logprobs(x, head, labels),
    }
    results = {
        "rms_norm": {name: _measure(kernel, (rows, gain), steps, calls=10) for name, kernel in norms.items()},
        "cross_entropy": {name: _measure(kernel, (x,), steps, calls=1) for name, kernel in logprobs.items()},
    }
    speedup = min(pair["liger"]["median_s"] / pair["ours"]["median_s"] for pair in results.values())
    return {"device": device_name(), "speedup": speedup, **results}


def _measure(
    kernel: Callable[[], Tensor], inputs: tuple[Tensor, ...], steps: int, calls: int
) -> dict[str, float]:
    upstream = torch.randn_like(kernel())

    def work() -> None:
        for _ in range(calls):
            torch.autograd.grad(kernel(), inputs, upstream)

    memory = GpuMemory()
    seconds = [seconds_of(work) / calls for _ in range(_WARMUP + steps)]
    return summarise(seconds, _WARMUP) | {"activation_gib": memory.growth}

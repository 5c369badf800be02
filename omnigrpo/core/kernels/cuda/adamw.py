"""Clipping, AdamW and the copy to the bf16 weight in one pass. The state may lie in pinned host memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.adam_state import HASH_FACTORS, AdamSlice, AdamStep

BLOCK = 2048


def fast_adamw_step(part: AdamSlice, step: AdamStep) -> None:
    _step[(triton.cdiv(len(part.weight), BLOCK),)](
        *(part.weight, part.grad, part.exp_avg, part.exp_avg_sq, part.extension, len(part.weight)),
        seed=part.start + step.seed,
        clip=float(step.clip),
        kept=1.0 - step.lr * part.weight_decay,
        rate=step.lr / (1 - step.beta1**step.number),
        correction=(1 - step.beta2**step.number) ** -0.5,
        eps=step.eps,
        SHARES=(1.0 - step.beta1, 1.0 - step.beta2),
        FACTORS=HASH_FACTORS,
        BLOCK=BLOCK,
        num_warps=8,
    )


@triton.jit
def _round_with(values: tensor, noise: tensor) -> tensor:
    return ((values.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["seed"])
def _step(
    weight: tensor, grad: tensor, exp_avg: tensor, exp_avg_sq: tensor, extension: tensor, size: tensor,
    seed: tensor, clip: tensor, kept: tensor, rate: tensor, correction: tensor, eps: tensor,
    SHARES: constexpr, FACTORS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    if extension is None:
        master = tl.load(weight + at, mask)
    elif extension.dtype.element_ty == tl.int16:
        top = tl.load(weight + at, mask).to(tl.float32).to(tl.int32, bitcast=True)
        master = (top + tl.load(extension + at, mask)).to(tl.float32, bitcast=True)
    else:
        master = tl.load(extension + at, mask)
    slope = tl.load(grad + at, mask) * clip
    first, second = tl.load(exp_avg + at, mask).to(tl.float32), tl.load(exp_avg_sq + at, mask).to(tl.float32)
    first += (slope - first) * SHARES[0]
    second += (slope * slope - second) * SHARES[1]
    master = master * kept - rate * first / (tl.sqrt(second) * correction + eps)

    if exp_avg.dtype.element_ty == tl.bfloat16:
        noise = (at + seed).to(tl.uint32)
        for turn in tl.static_range(2):
            noise *= FACTORS[turn]
            noise ^= noise >> 15
        first, second = _round_with(first, noise & 0xFFFF), _round_with(second, noise >> 16)
    tl.store(exp_avg + at, first, mask)
    tl.store(exp_avg_sq + at, second, mask)
    if extension is not None:
        if extension.dtype.element_ty == tl.int16:
            bits = master.to(tl.int32, bitcast=True)
            master = _round_with(master, 0x8000)
            tl.store(extension + at, (bits - master.to(tl.int32, bitcast=True)).to(tl.int16), mask)
        else:
            tl.store(extension + at, master, mask)
    tl.store(weight + at, master, mask)

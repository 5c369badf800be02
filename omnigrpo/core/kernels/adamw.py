"""One AdamW step on a flat slice of a parameter."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from omnigrpo.core.kernels.adam_state import AdamSlice, AdamStep, hashed


def adamw_step(part: AdamSlice, step: AdamStep) -> None:
    if part.weight.is_cuda:
        from omnigrpo.core.kernels.cuda.adamw import fast_adamw_step

        fast_adamw_step(part, step)
    else:
        plain_adamw_step(part, step)


def plain_adamw_step(part: AdamSlice, step: AdamStep) -> None:
    master, first, second = part.master(), part.exp_avg.float(), part.exp_avg_sq.float()
    adamw(
        *([master], [part.grad], [first], [second], [], [master.new_tensor(step.number - 1)]),
        fused=True,
        grad_scale=master.new_tensor(1 / step.clip) if step.clip < 1 else None,
        amsgrad=False,
        maximize=False,
        lr=step.lr,
        beta1=step.beta1,
        beta2=step.beta2,
        eps=step.eps,
        weight_decay=part.weight_decay,
    )
    part.set_master(master)
    if part.exp_avg.dtype == torch.bfloat16:
        noise = hashed(torch.arange(len(master), device=master.device) + part.start + step.seed)
        part.exp_avg.copy_(_round_with(first, noise & 0xFFFF))
        part.exp_avg_sq.copy_(_round_with(second, noise >> 16))


def _round_with(values: Tensor, noise: Tensor) -> Tensor:
    return ((values.view(torch.int32) + noise.int()) & -0x10000).view(torch.float32)

import torch

from omnigrpo.core.kernels.adam_state import AdamStep
from omnigrpo.core.kernels.adamw import adamw_step
from tests.support.kernels import adam_slice, randn

FULL = (torch.bfloat16, torch.float32, torch.float32)
COMPACT = (torch.bfloat16, torch.bfloat16, torch.int16)


def test_a_weight_and_its_remainder_hold_the_master_exactly():
    ties = torch.tensor([0x3F808000, 0x3F818000, -0x407F8000, 0x3FFFFFFF, 0], dtype=torch.int32)
    master = torch.cat([randn(1000), ties.view(torch.float32)])
    part = adam_slice(master, *COMPACT)
    assert torch.equal(part.master(), master)
    assert torch.equal(part.weight[:1000], master[:1000].bfloat16())


def test_both_forms_follow_torchs_adamw_while_the_gradients_fade():
    # Steps far below bf16's resolution, and a second moment that falls by only 0.1% a step.
    start = randn(2000)
    reference = start.clone().requires_grad_()
    adam = torch.optim.AdamW([reference], lr=1e-5, weight_decay=0.1)
    full, compact = adam_slice(start, *FULL), adam_slice(start, *COMPACT)
    for number in range(1, 601):
        grad = (randn(2000) + 0.5) * (1 if number < 100 else 0.1)
        reference.grad = grad * 0.5
        adam.step()
        for part in (full, compact):
            part.grad.copy_(grad)
            adamw_step(part, AdamStep(number, 1e-5, 0.9, 0.999, 1e-8, clip=0.5))
    moved = (reference - start).norm()
    assert (full.master() - reference).norm() < 2e-3 * moved
    assert (compact.master() - reference).norm() < 2e-2 * moved
    drift = compact.exp_avg_sq.float().mean() / adam.state[reference]["exp_avg_sq"].mean()
    assert abs(drift - 1) < 0.01

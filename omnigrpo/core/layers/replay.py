"""Router replay: training sends each token to the experts that the sampler chose for it.

Near a tie, rounding decides a router's choice, and another expert then changes all that follows. Only the
choice is replayed. Its weights come from the trainer's own router, which can therefore still learn.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Replay:
    experts: Tensor  # [this rank's tokens, MoE layers, top-k]; -1 where the router is to choose
    counts: Tensor  # added to: the choices that the router would not have made, and all that were replayed

    def choose(self, moe_index: int, own: Tensor) -> Tensor:
        """Return a layer's experts for each token, given the router's own choices."""
        given = self.experts[:, moe_index]
        is_known = given >= 0
        differs = is_known & (given[:, :, None] != own[:, None]).all(dim=2)
        self.counts.add_(torch.stack([differs, is_known]).sum(dim=(1, 2)))
        return torch.where(is_known, given, own)

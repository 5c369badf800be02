"""From logits to tokens and their logprobs, by vLLM's rules. It never waits for the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omnigrpo.core.generation.engine import LogprobMode, Sampling
from omnigrpo.core.kernels.segments import index_tensor

DRAWS = 2  # for each token: one picks a block of the vocabulary, and one picks within it
_BLOCK = 256
_DRAW_BITS = 24  # fp32 holds them exactly, so that no draw rounds up to 1


def uniform_draws(seed: int, tokens: int) -> np.ndarray:
    """All the chance that a completion needs. Drawn ahead, it depends on neither batch nor device."""
    bits = np.random.PCG64(seed).random_raw((tokens, DRAWS)) >> np.uint64(64 - _DRAW_BITS)
    return bits.astype(np.float32) / 2**_DRAW_BITS


class Sampler:
    def __init__(
        self, sampling: Sampling, mode: LogprobMode, banned: Sequence[int], device: torch.device
    ) -> None:
        self._sampling, self._mode, self._banned = sampling, mode, index_tensor(banned, device)

    def __call__(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Overwrites the logits, which are fp32."""
        raw = logits.log_softmax(-1) if self._mode == "raw" else None
        logits.index_fill_(1, self._banned, -torch.inf)
        if self._sampling.temperature:
            probs = self._filtered(logits).softmax(-1)
            tokens = _draw(probs, draws)
        else:
            probs, tokens = logits.softmax(-1), logits.argmax(-1, keepdim=True)
        logprobs = probs.gather(1, tokens).log() if raw is None else raw.gather(1, tokens)
        return tokens[:, 0], logprobs[:, 0]

    def _filtered(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        if sampling.temperature != 1:
            logits.div_(sampling.temperature)
        if 0 < sampling.top_k < logits.shape[1]:
            logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
        if sampling.top_p < 1:
            ascending, order = logits.sort(stable=True)
            dropped = ascending.softmax(-1).cumsum(-1) <= 1 - sampling.top_p
            dropped[:, -1].fill_(False)
            logits.scatter_(1, order, ascending.masked_fill_(dropped, -torch.inf))
        return logits


def _draw(probs: Tensor, draws: Tensor) -> Tensor:
    """In two stages: one running sum over a whole vocabulary would be slow, and lose its rarest tokens."""
    width = math.gcd(probs.shape[1], _BLOCK)
    block = _pick(probs.unflatten(1, (-1, width)).sum(-1), draws[:, :1])
    members = block * width + torch.arange(width, device=probs.device)
    return members.gather(1, _pick(probs.gather(1, members), draws[:, 1:]))


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    ends = weights.cumsum(-1, dtype=torch.float64)
    # The bound is for a model that has gone NaN, whose logprobs then say so.
    return torch.searchsorted(ends, draws * ends[:, -1:], right=True).clamp_(max=weights.shape[1] - 1)

"""Samples tokens and their logprobs from logits, by vLLM's rules. It never waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omnigrpo.core.kernels.block_logsumexp import block_logsumexp
from omnigrpo.core.kernels.segments import index_tensor
from omnigrpo.core.rollouts.engine import LogprobMode, Sampling

DRAWS = 2  # for each token: one picks a block of the vocabulary, and one picks within it
_DRAW_BITS = 24  # fp32 holds them exactly, so that no draw rounds up to 1


def uniform_draws(seed: int, tokens: int) -> np.ndarray:
    """Draw all of a completion's random numbers ahead, so that they depend on neither batch nor device."""
    bits = np.random.PCG64(seed).random_raw((tokens, DRAWS)) >> np.uint64(64 - _DRAW_BITS)
    return bits.astype(np.float32) / 2**_DRAW_BITS


class Sampler:
    def __init__(
        self, sampling: Sampling, mode: LogprobMode, banned: Sequence[int], device: torch.device
    ) -> None:
        self.sampling, self._mode, self._banned = sampling, mode, index_tensor(banned, device)

    def __call__(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Sample, overwriting the logits. Only a few are ever copied to fp32, unless top-p needs all."""
        raw_sums = block_logsumexp(logits, 1.0) if self._mode == "raw" else None
        logits.index_fill_(1, self._banned, -torch.inf)
        if temperature := self.sampling.temperature:
            self._filter(logits)
            sums = block_logsumexp(logits, temperature)
            tokens = _draw(logits, temperature, sums, draws)
        else:
            sums, tokens = block_logsumexp(logits, 1.0), logits.argmax(-1, keepdim=True)
        chosen = logits.gather(1, tokens)[:, 0].float()
        if raw_sums is not None:
            return tokens[:, 0], chosen - raw_sums.logsumexp(-1)
        return tokens[:, 0], chosen / (temperature or 1) - sums.logsumexp(-1)

    def _filter(self, logits: Tensor) -> None:
        sampling = self.sampling
        if 0 < sampling.top_k < logits.shape[1]:
            logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
        if sampling.top_p < 1:
            ascending, order = logits.sort(stable=True)
            dropped = _probs(ascending, sampling.temperature).cumsum(-1) <= 1 - sampling.top_p
            dropped[:, -1].fill_(False)
            logits.scatter_(1, order, ascending.masked_fill_(dropped, -torch.inf))


def _draw(logits: Tensor, temperature: float, block_sums: Tensor, draws: Tensor) -> Tensor:
    """Pick a block, then a token: one running sum over the vocabulary would be slow, and lose rare tokens."""
    width = logits.shape[1] // block_sums.shape[1]
    block = _pick(block_sums.softmax(-1), draws[:, :1])
    members = block * width + torch.arange(width, device=logits.device)
    return members.gather(1, _pick(_probs(logits.gather(1, members), temperature), draws[:, 1:]))


def _probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).softmax(-1)


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    ends = weights.cumsum(-1, dtype=torch.float64)
    # The bound is for a model that has gone NaN, whose logprobs then say so.
    return torch.searchsorted(ends, draws * ends[:, -1:], right=True).clamp_(max=weights.shape[1] - 1)

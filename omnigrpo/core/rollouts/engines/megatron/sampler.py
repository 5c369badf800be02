"""From logits to tokens and their logprobs, by vLLM's rules. It never waits for the device."""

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
    """All the chance that a completion needs. Drawn ahead, it depends on neither batch nor device."""
    bits = np.random.PCG64(seed).random_raw((tokens, DRAWS)) >> np.uint64(64 - _DRAW_BITS)
    return bits.astype(np.float32) / 2**_DRAW_BITS


class Sampler:
    def __init__(
        self, sampling: Sampling, mode: LogprobMode, banned: Sequence[int], device: torch.device
    ) -> None:
        self._sampling, self._mode, self._banned = sampling, mode, index_tensor(banned, device)

    def __call__(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Overwrites the logits. Only a few of them are ever copied to fp32, unless top-p needs all."""
        raw_masses = block_logsumexp(logits, 1.0) if self._mode == "raw" else None
        logits.index_fill_(1, self._banned, -torch.inf)
        if temperature := self._sampling.temperature:
            self._filter(logits)
            masses = block_logsumexp(logits, temperature)
            tokens = _draw(logits, temperature, masses, draws)
        else:
            masses, tokens = block_logsumexp(logits, 1.0), logits.argmax(-1, keepdim=True)
        chosen = logits.gather(1, tokens)[:, 0].float()
        if raw_masses is not None:
            return tokens[:, 0], chosen - raw_masses.logsumexp(-1)
        return tokens[:, 0], chosen / (temperature or 1) - masses.logsumexp(-1)

    def _filter(self, logits: Tensor) -> None:
        sampling = self._sampling
        if 0 < sampling.top_k < logits.shape[1]:
            logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
        if sampling.top_p < 1:
            ascending, order = logits.sort(stable=True)
            dropped = _probs(ascending, sampling.temperature).cumsum(-1) <= 1 - sampling.top_p
            dropped[:, -1].fill_(False)
            logits.scatter_(1, order, ascending.masked_fill_(dropped, -torch.inf))


def _draw(logits: Tensor, temperature: float, log_masses: Tensor, draws: Tensor) -> Tensor:
    """In two stages: one running sum over a whole vocabulary would be slow, and lose its rarest tokens."""
    width = logits.shape[1] // log_masses.shape[1]
    block = _pick(log_masses.softmax(-1), draws[:, :1])
    members = block * width + torch.arange(width, device=logits.device)
    return members.gather(1, _pick(_probs(logits.gather(1, members), temperature), draws[:, 1:]))


def _probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).softmax(-1)


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    ends = weights.cumsum(-1, dtype=torch.float64)
    # The bound is for a model that has gone NaN, whose logprobs then say so.
    return torch.searchsorted(ends, draws * ends[:, -1:], right=True).clamp_(max=weights.shape[1] - 1)

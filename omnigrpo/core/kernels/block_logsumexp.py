"""How much of a softmax each block of the vocabulary holds, which is all that sampling needs of most."""

import math

from torch import Tensor

from omnigrpo.core.kernels.dispatch import is_fast

_WIDEST = 256


def block_width(vocab: int) -> int:
    return math.gcd(vocab, _WIDEST)


def block_logsumexp(logits: Tensor, temperature: float) -> Tensor:
    """[rows, blocks] in fp32: the logarithm of each block's sum of exp(logit / temperature)."""
    if is_fast(logits):
        from omnigrpo.core.kernels.cuda.block_logsumexp import fast_block_logsumexp

        return fast_block_logsumexp(logits, temperature, block_width(logits.shape[1]))
    return plain_block_logsumexp(logits, temperature)


def plain_block_logsumexp(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).unflatten(1, (-1, block_width(logits.shape[1]))).logsumexp(-1)

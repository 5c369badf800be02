"""Liger's RMSNorm and cross-entropy, for those who ask for them. Ours are the default."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from omnigrpo.core.errors import UserError
from omnigrpo.core.kernels.gradients import accumulating_linear
from omnigrpo.core.kernels.logprobs import fast_softmax
from omnigrpo.core.kernels.segments import index_tensor


def require_liger() -> None:
    if not torch.cuda.is_available():
        raise UserError("Liger's kernels need a GPU. Turn the train.liger switches off.")
    if not find_spec("liger_kernel"):
        raise UserError("Liger is not installed. Install liger-kernel here, or turn train.liger off.")


def liger_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from liger_kernel.transformers import functional

    # "gemma" is its name for computing in fp32 throughout.
    return functional.liger_rms_norm(x, weight, eps, casting_mode="gemma", in_place=False)


def liger_token_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, temperature: float = 1.0, banned: Sequence[int] = ()
) -> Tensor:
    """`token_logprobs` for a vocabulary that is not sharded.

    Liger's fused linear loss cannot take a gradient per token, so its plain one runs on each chunk of logits.
    """
    from liger_kernel.transformers.functional import liger_cross_entropy

    banned_ids = index_tensor(banned, hidden.device)

    def of_chunk(rows: Tensor, own_labels: Tensor) -> Tensor:
        logits = accumulating_linear(rows / temperature, weight)
        logits.detach().index_fill_(1, banned_ids, torch.finfo(logits.dtype).min)
        return -liger_cross_entropy(
            logits, own_labels, reduction="none", loss_dtype=torch.float32, in_place=True
        )

    chunks = fast_softmax().chunks(hidden, weight)
    logprobs = [checkpoint(of_chunk, hidden[rows], labels[rows], use_reentrant=False) for rows in chunks]
    return torch.cat(logprobs) if logprobs else hidden.sum(dim=1).float()

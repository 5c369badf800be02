"""How tokens reach other ranks' experts: every rank gets all of them, and the outputs are summed back.

Training's all-to-all moves less, but waits for its sizes on the host, which a CUDA graph cannot do.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.kernels.collectives import gather_rows, scatter_sums
from omnigrpo.core.recipes.generation import DispatcherName

type Experts = Callable[[Tensor], Tensor]
type Dispatcher = Callable[[Tensor, Experts], Tensor]  # each rank brings equally many tokens

_NVLS_MIB = 128  # each of two buffers


def dispatcher(name: DispatcherName, group: Any, device_type: str) -> Dispatcher:
    if name == "nvls" and device_type != "cuda":
        raise UserError("generation.dispatcher is nvls, which needs GPUs. Set it to nccl.")
    if group.size() == 1:
        return lambda tokens, experts: experts(tokens)
    return _Multicast(group) if name == "nvls" else _Collectives(group)


class _Collectives:
    """NCCL's, or on CPUs gloo's."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __call__(self, tokens: Tensor, experts: Experts) -> Tensor:
        return scatter_sums(experts(gather_rows(tokens, self._group)), self._group)


class _Multicast(_Collectives):
    """Megatron's kernels that copy and add inside the NVLink switch."""

    def __init__(self, group: Any) -> None:
        from megatron.core.inference.symmetric_memory import SymmetricMemoryBuffer

        super().__init__(group)
        # Two, used in turn: each kernel's barrier then also frees the other's buffer for its next use.
        self._buffers = [SymmetricMemoryBuffer(_NVLS_MIB, group) for _ in range(2)]
        for buffer in self._buffers:
            if not (buffer.symm_mem_hdl and buffer.symm_mem_hdl.multicast_ptr):
                cause = buffer.init_failure_reason or "no NVLink switch joins them"
                raise UserError(f"These GPUs cannot multicast ({cause}). Set generation.dispatcher to nccl.")

    def __call__(self, tokens: Tensor, experts: Experts) -> Tensor:
        from megatron.core.inference.communication import torch_symm_triton as kernels

        size = tokens.nbytes * self._group.size()
        if size > _NVLS_MIB * 2**20:  # a long prefill, where the latency that this saves is nothing
            return super().__call__(tokens, experts)
        inputs, outputs = (
            b.symm_buffer[:size].view(tokens.dtype).view(-1, tokens.shape[1]) for b in self._buffers
        )
        kernels.multimem_all_gather(inputs, tokens.contiguous(), self._buffers[0].symm_mem_hdl)
        outputs.copy_(experts(inputs))
        return kernels.multimem_reduce_scatter(
            tokens.new_empty(tokens.shape), outputs, self._buffers[1].symm_mem_hdl
        )

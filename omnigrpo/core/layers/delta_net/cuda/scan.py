"""The delta net's convolution and chunked rule as one differentiable function."""

from typing import Any

import torch
import triton
from torch import Tensor

from omnigrpo.core.kernels.cuda.chunks import CHUNK, Chunks
from omnigrpo.core.kernels.cuda.conv import conv_backward, conv_forward
from omnigrpo.core.kernels.cuda.tiles import block_for
from omnigrpo.core.kernels.segments import Segments
from omnigrpo.core.layers.delta_net.cuda import chunked
from omnigrpo.core.layers.delta_net.spec import NORM_EPS, DeltaNetSpec

COLUMNS = 64  # of a state, that one program walks


def fast_delta_scan(
    qkv: Tensor, beta: Tensor, log_decay: Tensor, conv_weight: Tensor, spec: DeltaNetSpec, segments: Segments
) -> tuple[Tensor, Tensor]:
    tensors = (it.contiguous() for it in (qkv, beta, log_decay, conv_weight))
    heads = beta.shape[1], spec.value_heads // spec.key_heads
    shape = *heads, spec.key_dim, spec.value_dim, block_for(spec.key_dim)
    return _DeltaScan.apply(*tensors, shape, segments.plan(Chunks.of, qkv.device))


class _DeltaScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, raw: Tensor, beta: Tensor, log_decay: Tensor, weight: Tensor, shape: Any, chunks: Chunks
    ) -> tuple[Tensor, Tensor]:
        (heads, _, key_dim, value_dim, _), count, size = shape, len(chunks.spans), CHUNK.value
        qkv = conv_forward(raw, weight, no_bias := weight.new_zeros(len(weight)), chunks)
        factors, mixing = beta.new_empty(count, heads, 4, size), qkv.new_empty(count, heads, 2, size, size)
        chunked.prepare[heads, count](qkv, beta, log_decay, factors, mixing, chunks.spans, NORM_EPS, *shape)
        out, written = (qkv.new_empty(len(qkv), heads, value_dim) for _ in range(2))
        states = qkv.new_empty(count, heads, key_dim, value_dim)
        ends = beta.new_empty(len(chunks.runs), heads, key_dim, value_dim)
        tensors = qkv, factors, mixing, out, written, states, ends, chunks.runs
        _walk(chunked.forward, tensors, (chunks.roots, chunks.branches), shape)
        ctx.save_for_backward(raw, weight, no_bias, qkv, factors, mixing, written, states)
        ctx.shape, ctx.chunks = shape, chunks
        ctx.mark_non_differentiable(ends)
        ctx.set_materialize_grads(False)
        return out, ends

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        raw, weight, no_bias, qkv, factors, mixing, written, states = ctx.saved_tensors
        shape, chunks, tokens = ctx.shape, ctx.chunks, len(qkv)
        heads, repeats, key_dim, value_dim, _block = shape
        walked = grad.contiguous(), torch.empty_like(written), torch.empty_like(states)
        ends = factors.new_empty(len(chunks.runs), heads, key_dim, value_dim)
        tensors = qkv, factors, mixing, *walked, ends, chunks.runs
        _walk(chunked.backward, tensors, (chunks.branches, chunks.roots), shape)
        grad_qkv, grad_raw = torch.empty_like(qkv), torch.empty_like(raw)
        grad_qk = qkv.new_empty(tokens, heads // repeats, repeats, 2 * key_dim)
        grad_gates = [factors.new_empty(tokens, heads) for _ in range(2)]
        chunked.to_inputs[heads, len(chunks.spans)](
            qkv, factors, written, states, *walked, grad_qkv, grad_qk, *grad_gates, chunks.spans,
            *shape, block_for(value_dim), num_warps=8,
        )  # fmt: skip
        torch.sum(grad_qk, dim=2, out=grad_qkv.view(tokens, heads // repeats, -1)[..., : 2 * key_dim])
        grad_weight = conv_backward(grad_qkv, raw, weight, no_bias, grad_raw, chunks)[0]
        return grad_raw, *grad_gates, grad_weight, None, None


def _walk(kernel: Any, tensors: tuple[Tensor, ...], turns: tuple[Tensor, Tensor], shape: Any) -> None:
    heads, _, _, value_dim, _ = shape
    for runs in filter(len, turns):
        kernel[triton.cdiv(value_dim, COLUMNS), heads, len(runs)](
            *tensors, runs, *shape, COLUMNS, num_stages=1
        )

"""Mamba2's convolution, scan and gate as one differentiable function."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from omnigrpo.core.kernels.cuda.chunks import CHUNK, Chunks
from omnigrpo.core.kernels.cuda.conv import conv_backward, conv_forward
from omnigrpo.core.kernels.cuda.tiles import block_for
from omnigrpo.core.kernels.segments import Segments
from omnigrpo.core.layers.mamba.cuda import scan, scan_backward

HEAD_BLOCK = 16
GATE_BLOCK = 1024
OUTPUT_REGISTERS = 168  # of a thread, so that a multiprocessor holds three programs


class _Shape(NamedTuple):
    """In the order in which the kernels take it."""

    heads: int
    groups: int
    head_dim: int
    state_dim: int
    head_block: int
    state_block: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    def split(self, zxbcdt: Tensor) -> tuple[Tensor, ...]:
        return zxbcdt.split([self.inner, self.inner + 2 * self.groups * self.state_dim, self.heads], dim=1)


def fast_mamba_scan(
    zxbcdt: Tensor, *weights: Tensor, groups: int, head_dim: int, state_dim: int, segments: Segments
) -> tuple[Tensor, Tensor]:
    shape = _Shape(len(weights[-1]), groups, head_dim, state_dim, block_for(head_dim), block_for(state_dim))
    tensors = (tensor.contiguous() for tensor in (zxbcdt, *weights))
    return _MambaScan.apply(*tensors, shape, segments.plan(Chunks.of, zxbcdt.device))


class _MambaScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        zxbcdt: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        a: Tensor,
        d: Tensor,
        shape: _Shape,
        chunks: Chunks,
    ) -> tuple[Tensor, Tensor]:
        z, raw_xbc, raw_dt = shape.split(zxbcdt)
        count, stride = len(chunks.spans), zxbcdt.stride(0)
        xbc = conv_forward(raw_xbc, conv_weight, conv_bias, chunks)
        steps = z.new_empty((count, shape.heads, 2, CHUNK.value), dtype=torch.float32)
        scan.make_steps[count, triton.cdiv(shape.heads, HEAD_BLOCK)](
            raw_dt, dt_bias, a, steps, chunks.spans, stride, shape.heads, HEAD_BLOCK
        )
        states, ends = _states(xbc, xbc, steps, shape, chunks, backward=False)
        y, gated = z.new_empty(z.shape), z.new_empty(z.shape)
        scan.make_outputs[shape.heads, count](
            xbc, z, d, steps, states, y, gated, chunks.spans, stride, *shape, maxnreg=OUTPUT_REGISTERS
        )
        # The states are not kept: they are large, and quick to make again.
        ctx.save_for_backward(zxbcdt, conv_weight, conv_bias, dt_bias, a, d, xbc, steps, y)
        ctx.shape, ctx.chunks = shape, chunks
        ctx.mark_non_differentiable(ends)
        ctx.set_materialize_grads(False)
        return gated, ends

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        zxbcdt, conv_weight, conv_bias, dt_bias, a, d, xbc, steps, y = ctx.saved_tensors
        shape, chunks = ctx.shape, ctx.chunks
        count, stride = len(chunks.spans), zxbcdt.stride(0)
        grad_zxbcdt, grad_y, grad_xbc, grad_steps = map(torch.empty_like, (zxbcdt, y, xbc, steps))
        z, raw_xbc, raw_dt = shape.split(zxbcdt)
        grad_z, grad_raw_xbc, grad_raw_dt = shape.split(grad_zxbcdt)
        partials = steps.new_empty((count, 3, shape.heads))  # each chunk's share for dt_bias, a and D

        scan_backward.through_gate[len(y), triton.cdiv(shape.inner, GATE_BLOCK)](
            grad.contiguous(), y, z, grad_y, grad_z, stride, shape.inner, GATE_BLOCK
        )
        states = _states(xbc, xbc, steps, shape, chunks, backward=False)[0]
        grad_states = _states(grad_y, xbc, steps, shape, chunks, backward=True)[0]
        scan_backward.to_values[shape.heads, count](
            grad_y, xbc, d, steps, states, grad_states, grad_xbc, grad_steps, partials, chunks.spans, *shape
        )
        for for_c, given in ((True, states), (False, grad_states)):
            scan_backward.to_keys[shape.groups, count](
                grad_y, xbc, steps, given, grad_xbc, chunks.spans, for_c, *shape
            )
        scan_backward.through_steps[count, triton.cdiv(shape.heads, HEAD_BLOCK)](
            raw_dt,
            dt_bias,
            a,
            steps,
            grad_steps,
            grad_raw_dt,
            partials,
            chunks.spans,
            stride,
            shape.heads,
            HEAD_BLOCK,
        )
        grad_conv = conv_backward(grad_xbc, raw_xbc, conv_weight, conv_bias, grad_raw_xbc, chunks)
        return grad_zxbcdt, *grad_conv, *partials.sum(dim=0), None, None


def _states(
    values: Tensor, xbc: Tensor, steps: Tensor, shape: _Shape, chunks: Chunks, *, backward: bool
) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, or the gradient of the one that leaves it; then each run's last."""
    size = (shape.heads, shape.head_dim, shape.state_dim)
    states, ends = xbc.new_empty((len(chunks.spans), *size)), steps.new_empty((len(chunks.runs), *size))
    keys = xbc[:, shape.inner + backward * shape.groups * shape.state_dim :]
    for runs in (chunks.branches, chunks.roots) if backward else (chunks.roots, chunks.branches):
        if len(runs):
            scan.pass_states[shape.heads, len(runs)](
                values, keys, steps, states, ends, chunks.runs, runs, values.stride(0), backward, *shape
            )
    return states, ends

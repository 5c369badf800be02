"""Packed attention from PyTorch's variable-length flash kernel, with no mask and no repeated prompt.

A branch attends twice, causally to itself and fully to its root, and the two results are weighed by their
softmax denominators. Given the joint output and denominator, each pass's backward gives its exact share.
A sink only adds to that denominator. With a window, a branch takes a copy of its root's last keys instead.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from omnigrpo.core.kernels.segments import ROOT, Segments, index_tensor
from omnigrpo.core.layers.state import USUAL_SOFTMAX, Softmax


def fast_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool, softmax: Softmax = USUAL_SOFTMAX
) -> Tensor:
    if softmax.window:
        own, tokens = segments.plan(_window_pass, softmax.window, q.device)
        # Unlike indexing, an embedding adds up its copies' gradients in fp32 and in a fixed order.
        k, v = (embedding(tokens, it.flatten(1)).unflatten(1, it.shape[1:]) for it in (k, v))
        return _Attention.apply(q, k, v, softmax.sinks, softmax.scale, own, None)
    passes = segments.plan(_own_pass, causal, q.device), segments.plan(_root_pass, q.device)
    return _Attention.apply(q, k, v, softmax.sinks, softmax.scale, *passes)


@dataclass(frozen=True)
class _Pass:
    bounds: tuple[Tensor, Tensor, int, int]  # where query and key sequences start, and the longest of each
    causal: bool
    window: int = 0

    @staticmethod
    def of(queries: list[int], keys: list[int], causal: bool, device: torch.device) -> "_Pass":
        q_starts, k_starts = (index_tensor([0, *accumulate(n)], device, torch.int32) for n in (queries, keys))
        # Told that no query is longer than one token, the kernel takes a path meant for decoding.
        return _Pass((q_starts, k_starts, max(2, *queries), max(keys)), causal)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, ...]:
        """The output, the log of the denominator [heads, tokens], and two tensors for the backward pass."""
        flash, options = torch.ops.aten._flash_attention_forward, self._options(scale)
        return flash(q, k, v, *self.bounds, 0.0, self.causal, False, **options)[:4]

    def backward(
        self, tensors: tuple[Tensor, ...], dropout_state: list[Tensor], scale: float | None
    ) -> tuple[Tensor, ...]:
        return torch.ops.aten._flash_attention_backward(
            *tensors, *self.bounds, 0.0, self.causal, *dropout_state, **self._options(scale)
        )

    def _options(self, scale: float | None) -> dict[str, Any]:
        window = {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        return {"scale": scale, **window}


type _RootPass = tuple[_Pass, Tensor, Tensor]  # with the tokens of all branches, and those of their roots


def _own_pass(segments: Segments, causal: bool, device: torch.device) -> _Pass:
    return _Pass.of(list(segments.lengths), list(segments.lengths), causal, device)


def _window_pass(segments: Segments, window: int, device: torch.device) -> tuple[_Pass, Tensor]:
    """Return the pass, and the token of each of its keys. The kernel aligns a run's last query and key."""
    runs = torch.arange(segments.total).split(segments.lengths)
    keys = [
        own if parent == ROOT else torch.cat([runs[parent][-window:], own])
        for own, parent in zip(runs, segments.parents, strict=True)
    ]
    causal = _Pass.of(list(segments.lengths), [len(own) for own in keys], True, device)
    return replace(causal, window=window), index_tensor(torch.cat(keys), device)


def _root_pass(segments: Segments, device: torch.device) -> _RootPass | None:
    queries, keys = [], []
    for root, branches in segments.branches.items():
        if branches:
            first, last = branches[0], branches[-1]
            keys.append(torch.arange(segments.starts[root], segments.starts[first]))
            queries.append(
                torch.arange(segments.starts[first], segments.starts[last] + segments.lengths[last])
            )
    if not keys:
        return None
    to_roots = _Pass.of([len(tokens) for tokens in queries], [len(tokens) for tokens in keys], False, device)
    return to_roots, index_tensor(torch.cat(queries), device), index_tensor(torch.cat(keys), device)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scale: float | None,
        own: _Pass,
        shared: _RootPass | None,
    ) -> Tensor:
        out, lse, *dropout_state = own.forward(q, k, v, scale)
        if shared is not None:
            to_roots, branch, root = shared
            root_out, root_lse, *_ = to_roots.forward(q.index_select(0, branch), k[root], v[root], scale)
            joint = torch.logaddexp(lse[:, branch], root_lse)
            share = (root_lse - joint).exp().T[..., None].to(q.dtype)
            out.index_copy_(0, branch, out.index_select(0, branch).lerp_(root_out, share))
            lse.index_copy_(1, branch, joint)
        if sinks is not None:
            joint = torch.logaddexp(lse, sinks.float()[:, None])
            out, lse = out.mul_((lse - joint).exp().T[..., None]), joint
        ctx.save_for_backward(q, k, v, sinks, out, lse, *dropout_state)
        ctx.scale, ctx.own, ctx.shared = scale, own, shared
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, *dropout_state = ctx.saved_tensors
        grad, grad_sinks = grad.contiguous(), None
        if sinks is not None:
            grad_sinks = -((sinks.float()[:, None] - lse).exp().T * (grad.float() * out).sum(2)).sum(0)
        grad_q, grad_k, grad_v = ctx.own.backward((grad, q, k, v, out, lse), dropout_state, ctx.scale)
        if ctx.shared is not None:
            to_roots, branch, root = ctx.shared
            grad, q, out = (tensor.index_select(0, branch) for tensor in (grad, q, out))
            shares = to_roots.backward(
                (grad, q, k[root], v[root], out, lse.index_select(1, branch)), dropout_state, ctx.scale
            )
            for total, tokens, share in zip(
                (grad_q, grad_k, grad_v), (branch, root, root), shares, strict=True
            ):
                total.index_copy_(0, tokens, share.add_(total.index_select(0, tokens)))
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None

"""What Megatron calls of DeepEP and HybridEP, over gloo, as their documentation describes it."""

from types import SimpleNamespace

import torch
import torch.distributed as dist


class EventHandle:
    pass


class EventOverlap:
    def __init__(self, _handle=None):
        pass

    def current_stream_wait(self):
        pass


class _Ranks:
    def __init__(self, group, *_, **__):
        self.group = group

    def gathered(self, rows):
        """All ranks' rows, and how many each gave."""
        parts = [None] * self.group.size()
        dist.all_gather_object(parts, rows.detach(), self.group)
        return torch.cat(parts), [len(part) for part in parts]

    def own_sums(self, values, places, sizes, width):
        total = values.new_zeros((sum(sizes), width)).index_put_(places, values, accumulate=True)
        dist.all_reduce(total, group=self.group)
        return total.split(sizes)[self.group.rank()].clone()


class Buffer(_Ranks):
    """A token goes once to each rank that has any of its experts."""

    num_nvl_bytes = num_rdma_bytes = 0
    _config = SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)
    get_dispatch_config = get_combine_config = staticmethod(lambda _: Buffer._config)
    set_num_sms = staticmethod(lambda _: None)

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        return None, None, topk_idx.flatten().bincount(minlength=num_experts), None, EventOverlap()

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, num_tokens_per_expert=None, **_):
        tokens, sizes = self.gathered(x)
        if handle:
            return tokens[handle[0]], None, None, None, None, EventOverlap()
        assert (topk_idx.dtype, topk_weights.dtype) == (torch.int64, torch.float32)
        per_rank = len(num_tokens_per_expert) // self.group.size()
        choices, weights = self.gathered(topk_idx)[0], self.gathered(topk_weights)[0]
        is_own = choices // per_rank == self.group.rank()
        rows = is_own.any(dim=1).nonzero()[:, 0]
        counts = (choices[is_own] % per_rank).bincount(minlength=per_rank).tolist()
        choices = torch.where(is_own, choices % per_rank, -1)
        return tokens[rows], choices[rows], (weights * is_own)[rows], counts, (rows, sizes), EventOverlap()

    def combine(self, x, handle, topk_weights=None, **_):
        rows, sizes = handle
        if topk_weights is not None:
            topk_weights = self.own_sums(topk_weights, (rows,), sizes, topk_weights.shape[1])
        return self.own_sums(x, (rows,), sizes, x.shape[1]), topk_weights, EventOverlap()


class HybridEPBuffer(_Ranks):
    """A token arrives once for each of its experts, sorted by expert. Every rank must send as many."""

    def dispatch_with_permute(self, hidden, routing_map=None, probs=None, handle=None, **_):
        tokens, sizes = self.gathered(hidden)
        assert len(set(sizes)) == 1, f"the ranks sent {sizes} tokens"
        if handle:
            return tokens[handle[0]], None, None, None, handle
        assert (routing_map.dtype, probs.dtype) == (torch.bool, torch.float32)
        width = routing_map.shape[1]
        own = self.gathered(routing_map)[0].chunk(self.group.size(), dim=1)[self.group.rank()]
        experts, rows = own.T.nonzero().T
        experts = experts + self.group.rank() * own.shape[1]
        weights = self.gathered(probs)[0][rows, experts]
        return tokens[rows], weights, None, own.sum(dim=0), (rows, experts, sizes, width)

    def combine_with_unpermute(self, hidden, handle, probs=None, **_):
        rows, experts, sizes, width = handle
        if probs is not None:
            probs = self.own_sums(probs, (rows, experts), sizes, width)
        return self.own_sums(hidden, (rows,), sizes, hidden.shape[1]), probs

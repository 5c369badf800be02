"""The Megatron engine's limits, and how it divides its cache. Loads no torch, so `plan` counts the same."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from omnigrpo.core.layers.spec import CacheLayout, LayerSpec

MOST_SEQUENCES = 1024  # decoded together, on each DP replica
WORKING_BYTES = 6 * 2**30  # left free on a GPU, for a prefill's activations and that many rows of logits
_MOST_EXPERT_TOKENS = 2**15  # in one pass on one rank; Omni's take 2 GiB of those


def prefill_tokens(row_tokens: int, tp: int, ep: int) -> int:
    """Return a replica's tokens in one pass. A rank's experts take those of all replicas that share them."""
    return min(row_tokens, _MOST_EXPERT_TOKENS * tp // max(tp, ep))


@dataclass(frozen=True)
class Capacity:
    slots: int  # each holds one running sequence's recurrent states
    pages: int  # each holds the keys and values of some tokens


@dataclass(frozen=True)
class GroupSizes:
    samples: int
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class CacheCosts:
    """The bytes that one rank's cache takes."""

    page_tokens: int
    page: int
    slot: int
    fixed: int
    slot_traffic: float = 0  # the bytes of a slot that a decoding step reads and writes
    slot_remainder: int = 0  # those that a swap leaves behind

    @classmethod
    def of(cls, layers: Iterable[LayerSpec], layout: CacheLayout, value_bytes: int) -> Self:
        tensors = [tensor for layer in layers for tensor in layer.cache(layout)]
        page, slot, fixed = (
            sum(it.size(value_bytes) for it in tensors if it.per == per) for per in ("page", "slot", "rank")
        )
        traffic = sum(it.size(value_bytes) * it.passes for it in tensors if it.per == "slot")
        remainder = sum(it.size(value_bytes) // 2 for it in tensors if it.has_remainder)
        return cls(layout.page_tokens, page, slot, fixed, traffic, remainder)

    def size(self, capacity: Capacity) -> int:
        return self.fixed + capacity.slots * self.slot + capacity.pages * self.page

    def swapped_size(self, capacity: Capacity) -> int:
        return capacity.slots * (self.slot - self.slot_remainder) + capacity.pages * self.page

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def for_groups(self, group: GroupSizes, count: int = 1) -> Capacity:
        """Return the capacity for this many groups at their longest, or for as many as may run together."""
        count = min(count, max(MOST_SEQUENCES // group.samples, 1))
        pages = self.pages_for(group.prompt_tokens) + group.samples * self.pages_for(group.new_tokens)
        return Capacity(count * group.samples, count * pages)

    def divide(self, room: float, group: GroupSizes, count: int) -> Capacity:
        """Divide bytes that hold at least one group. A sequence is expected to hold half of its limit."""
        least, most = self.for_groups(group), self.for_groups(group, count)
        if room >= self.size(most):
            return most
        room -= self.fixed
        slots, pages = most.slots, most.pages
        if self.slot:
            usual = self.slot + self.page * least.pages / group.samples / 2
            fitting = min(room / usual, (room - least.pages * self.page) / self.slot, slots)
            slots = max(int(fitting), least.slots)
        if self.page:
            pages = min(int((room - slots * self.slot) / self.page), pages)
        return Capacity(slots, pages)

"""Runs prefills and decoding steps for the scheduler, and adds what they sample to its sequences.

Several steps run on the device before the host looks. Their inputs and outputs are in tensors that never
move, which is what lets a CUDA graph serve every later call.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from omnigrpo.core.kernels.segments import IDLE, Cursors, index_tensor, to_device
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.graphs import EagerSteps, graph_width
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache
from omnigrpo.core.rollouts.engines.megatron.sampler import DRAWS, Sampler
from omnigrpo.core.rollouts.engines.megatron.sequences import SequenceGroup, SequenceState
from omnigrpo.core.rollouts.engines.megatron.sizes import MOST_SEQUENCES

_PADDING_ROW = (IDLE, 0, 0, 0, 0, 0, 0)  # in the order that `_step` unpacks


class ModelRunner:
    """Samples in one way. A rank records the routes that it chose, and zeros for other layers and tokens."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KvCache,
        sampler: Sampler,
        stop_tokens: Sequence[int],
        context: int,
        steps: EagerSteps,
    ) -> None:
        self._decoder, self._cache, self._sampler, self.steps = decoder, cache, sampler, steps
        self._stop_tokens, self._stops = frozenset(stop_tokens), index_tensor(stop_tokens, cache.device)
        rows, language = graph_width(max(MOST_SEQUENCES, sampler.sampling.samples)), decoder.family.language

        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=cache.device)

        self._rows, self._done = zeros(len(_PADDING_ROW), rows), zeros(1)
        self._page_tables = zeros(rows, cache.costs.pages_for(context) + 1)
        self._draws = zeros(steps.at_once, rows, DRAWS, dtype=torch.float32)
        self._tokens, self._logprobs = (
            zeros(steps.at_once, rows),
            zeros(steps.at_once, rows, dtype=torch.float32),
        )
        self.sampled_tokens = 0
        self._routes: Tensor | None = None
        if sampler.sampling.routed_experts and language.has_experts:
            moe = next(layer for layer in language.kinds if isinstance(layer, MoeSpec))
            dtype = torch.uint8 if moe.experts <= 256 else torch.int32  # NCCL has nothing between
            self._routes = zeros(steps.at_once, rows, len(language.moe_layers), moe.top_k, dtype=dtype)

    def prefill(self, groups: Sequence[SequenceGroup], width: int, version: int) -> None:
        """Run each prompt once. Its last hidden state gives every completion a first token."""
        device, sequences = self._cache.device, [it for group in groups for it in group.running]
        ends = list(accumulate(len(group.request.prompt.token_ids) for group in groups))
        routes = self._blank_routes(ends[-1])
        hidden = self._decoder.prefill(groups, width, self._cache, routes)
        lasts = [end - 1 for end, group in zip(ends, groups, strict=True) for _ in group.running]
        draws = to_device(torch.from_numpy(np.stack([it.draws[0] for it in sequences])), device)
        tokens, logprobs = self._choose(hidden[index_tensor(lasts, device)], draws)
        firsts = None
        if routes is not None:
            # A prompt's last token predicts each completion's first.
            firsts = (whole := self._on_host(routes))[lasts, None]
            for group, own in zip(groups, np.split(whole, ends[:-1]), strict=True):
                group.prompt_routes = own[:-1]
        self._extend(sequences, tokens[:, None], logprobs[:, None], firsts, version)

    def decode(self, groups: Sequence[SequenceGroup], width: int, count: int, version: int) -> None:
        """Take `count` steps, in a batch of `width` rows. Every sequence has the pages for them."""
        sequences, width = [it for group in groups for it in group.running], self.steps.padded(width)
        self._send(groups, width, count)
        self.steps.run(self._step, width, count)
        tokens, logprobs, routes = (
            None if it is None else it[:count, : len(sequences)].transpose(0, 1).contiguous()
            for it in (self._tokens, self._logprobs, self._routes)
        )
        if sequences:
            assert tokens is not None and logprobs is not None
            self._extend(
                sequences, tokens, logprobs, None if routes is None else self._on_host(routes), version
            )

    def _send(self, groups: Sequence[SequenceGroup], width: int, count: int) -> None:
        rows: list[tuple[int, ...]] = []
        columns = max(
            (len(own.prompt_pages) + len(it.pages) for own in groups for it in own.running), default=0
        )
        tables, draws = np.zeros((width, columns), np.int64), np.zeros((count, width, DRAWS), np.float32)
        for group in groups:
            prompt, shared = group.request.prompt, len(group.prompt_pages)
            tables[len(rows) : len(rows) + len(group.running), :shared] = group.prompt_pages
            for place, it in enumerate(group.running):
                cached = len(it.token_ids) - 1
                tables[len(rows), shared : shared + len(it.pages)] = it.pages
                draws[: it.left, len(rows)] = it.draws[cached + 1 : cached + 1 + count]
                position = prompt.next_position + cached
                rows.append(
                    (it.slot, len(prompt.token_ids), cached, place, position, it.token_ids[-1], it.left)
                )
        device = self._cache.device
        self._rows[:, :width] = index_tensor(rows + [_PADDING_ROW] * (width - len(rows)), device).T
        self._page_tables[:width, columns:] = 0
        self._page_tables[:width, :columns] = to_device(torch.from_numpy(tables), device)
        self._draws[:count, :width] = to_device(torch.from_numpy(draws), device)
        self._done.zero_()

    def _step(self, width: int) -> None:
        slots, prompt_lengths, own_lengths, places, positions, last_tokens, left = self._rows[:, :width]
        live, routes = left > 0, self._blank_routes(width)
        cursors = Cursors(
            slots.where(live, IDLE), prompt_lengths, own_lengths, places, self._page_tables[:width]
        )
        hidden = self._decoder.decode(last_tokens, positions, cursors, self._cache, routes)
        tokens, logprobs = self._choose(hidden, self._draws[:, :width].index_select(0, self._done)[0])
        for outputs, own in ((self._tokens, tokens), (self._logprobs, logprobs), (self._routes, routes)):
            if outputs is not None and own is not None:
                outputs[:, :width].index_copy_(0, self._done, own[None])
        last_tokens.copy_(tokens)
        left.sub_(1).mul_(live & (tokens[:, None] != self._stops).all(dim=1))
        for counter in (own_lengths, positions, self._done):
            counter.add_(1)

    def _choose(self, hidden: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        if self._decoder.has_head:
            tokens, logprobs = self._sampler(self._decoder.logits(hidden), draws)
        else:
            tokens, logprobs = draws.new_empty(len(draws), dtype=torch.long), draws.new_empty(len(draws))
        self._decoder.groups.broadcast_from_last(tokens, logprobs)
        return tokens, logprobs

    def _extend(
        self,
        sequences: Sequence[SequenceState],
        tokens: Tensor,
        logprobs: Tensor,
        routes: np.ndarray | None,
        version: int,
    ) -> None:
        """Add each row of [sequences, steps] to its sequence, up to a stop token or its limit."""
        for row, (it, ids, values) in enumerate(
            zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True)
        ):
            ids = ids[: it.left]
            if stops := self._stop_tokens.intersection(ids):
                ids, it.has_stopped = ids[: min(map(ids.index, stops)) + 1], True
            self.sampled_tokens += len(ids)
            it.token_ids.fromlist(ids)
            it.logprobs.fromlist(values[: len(ids)])
            it.versions.fromlist([version] * len(ids))
            if routes is not None:
                it.routes.append(routes[row, : len(ids)])

    def _blank_routes(self, tokens: int) -> Tensor | None:
        return None if self._routes is None else self._routes.new_zeros(tokens, *self._routes.shape[2:])

    def _on_host(self, routes: Tensor) -> np.ndarray:
        return self._decoder.groups.replica_max(routes).cpu().numpy().copy()

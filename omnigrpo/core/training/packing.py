"""Packs a step's groups into the rows of each optimizer update, with each prompt held once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Group, Media, Prompt, RewardedGroup
from omnigrpo.core.kernels.segments import ROOT, Segments
from omnigrpo.core.layers.flops import group_flops
from omnigrpo.core.layers.rope import joined_positions
from omnigrpo.core.model.rows import Row, Targets
from omnigrpo.core.parallel import share_out
from omnigrpo.core.precision.formats import row_multiple
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.objectives import Objective, Sample

_PAD_ID = 0


@dataclass(frozen=True)
class GroupChunk:
    """A prompt with some of its completions, which must stay in one row."""

    prompt: Prompt
    samples: tuple[Sample, ...]

    @classmethod
    def whole(cls, group: Group) -> Self:
        return cls(group.prompt, tuple(map(Sample, group.completions)))

    @property
    def length(self) -> int:
        # The prompt's last token starts every branch, and a completion's last token predicts nothing.
        return len(self.prompt.token_ids) - 1 + sum(len(s.completion.token_ids) for s in self.samples)


@dataclass(frozen=True)
class Packer:
    row_tokens: int  # one completion with its prompt may be longer; nothing is ever cut
    multiple: int  # of a row's length, so that its ranks get equal parts, aligned for the precision
    replicas: int
    share_prompts: bool
    image_token_id: int | None
    router_replay: bool = False  # of the completions that carry their routed experts

    @classmethod
    def of(cls, settings: TrainSettings, family: Family, replicas: int = 1) -> Self:
        multiple = row_multiple(settings)
        row_tokens = max(settings.row_tokens // multiple, 1) * multiple
        replay = bool(settings.router_replay)
        return cls(row_tokens, multiple, replicas, settings.share_prompts, family.image_token_id, replay)

    def pack(self, groups: Sequence[GroupChunk]) -> list[list[Row]]:
        """Return each DP replica's rows."""
        return [[self.row(row) for row in rows] for rows in self.arrange(groups)]

    def arrange(self, groups: Sequence[GroupChunk]) -> list[list[list[GroupChunk]]]:
        """Fill each DP replica's rows evenly. All get as many, as expert collectives span them."""
        chunks = [chunk for group in groups for chunk in self._split(group)]
        rows = sorted(self._fill_rows(chunks), key=lambda row: -sum(chunk.length for chunk in row))
        return [rows[replica :: self.replicas] for replica in range(self.replicas)]

    def padded_length(self, chunks: Sequence[GroupChunk]) -> int:
        return max(-(-sum(chunk.length for chunk in chunks) // self.multiple), 1) * self.multiple

    def row(self, chunks: Sequence[GroupChunk]) -> Row:
        builder = _RowBuilder(self.image_token_id)
        for chunk in chunks:
            builder.add(chunk)
        row = builder.finish(self.multiple)
        return replace(row, routed_experts=builder.routed_experts()) if self.router_replay else row

    def _split(self, group: GroupChunk) -> Iterator[GroupChunk]:
        # A prompt has no branch point if its last token is its only one, or belongs to an image.
        ids = group.prompt.token_ids
        shared = self.share_prompts and len(ids) > 1 and ids[-1] != self.image_token_id
        chunk = replace(group, samples=())
        for sample in group.samples:
            grown = replace(chunk, samples=(*chunk.samples, sample))
            if chunk.samples and (not shared or grown.length > self.row_tokens):
                yield chunk
                grown = replace(chunk, samples=(sample,))
            chunk = grown
        if chunk.samples:
            yield chunk

    def _fill_rows(self, chunks: Sequence[GroupChunk]) -> list[list[GroupChunk]]:
        if not chunks:
            return []
        lengths = [min(chunk.length, self.row_tokens) for chunk in chunks]
        count = -(-sum(lengths) // (self.row_tokens * self.replicas)) * self.replicas
        while True:
            rows: list[list[int]] = [[] for _ in range(count)]
            for index, chosen in enumerate(share_out(lengths, count)):
                rows[chosen].append(index)
            if all(sum(lengths[index] for index in row) <= self.row_tokens for row in rows):
                return [[chunks[index] for index in row] for row in rows]
            count += self.replicas * max(1, count // (64 * self.replicas))


@dataclass(frozen=True)
class Update[R]:
    """One DP replica's share of an optimizer update."""

    rows: list[R]
    normaliser: int  # what the loss is divided by: the objective's count over all replicas, packed or not
    row_tokens: int  # in the rows of all replicas
    needed_tokens: int  # of all replicas, with each prompt once and no padding
    needed_flops: int  # likewise


type PlannedUpdate = Update[list[GroupChunk]]


@dataclass(frozen=True)
class BatchBuilder:
    settings: TrainSettings
    replicas: int
    family: Family
    objective: Objective

    @property
    def packer(self) -> Packer:
        return Packer.of(self.settings, self.family, self.replicas)

    def build(self, groups: Sequence[RewardedGroup]) -> list[list[Update[Row]]]:
        """Return each DP replica's updates, in order."""
        return [self.pack(updates) for updates in self.plan(groups)]

    def pack(self, planned: Sequence[PlannedUpdate]) -> list[Update[Row]]:
        """Make the tensors of one DP replica's updates."""
        row = self.packer.row
        return [
            Update([*map(row, it.rows)], it.normaliser, it.row_tokens, it.needed_tokens, it.needed_flops)
            for it in planned
        ]

    def plan(self, groups: Sequence[RewardedGroup]) -> list[list[PlannedUpdate]]:
        """Decide what each DP replica's rows will hold. This reads lengths and rewards, and no token."""
        objective, count = self.objective, self.settings.updates_per_step

        def as_chunk(it: RewardedGroup) -> GroupChunk:
            media = tuple(replace(image, image=None) for image in it.group.prompt.media)  # ranks read pixels
            return GroupChunk(replace(it.group.prompt, media=media), tuple(objective.samples(it)))

        probes = [as_chunk(it) for it in groups if it.is_probe]
        whole = [as_chunk(it) for it in groups if not it.is_probe]
        needed = [replace(it, samples=tuple(filter(objective.has_gradient, it.samples))) for it in whole]
        if not any(chunk.samples for chunk in needed):
            needed[0] = whole[0]  # nothing can be learnt, but the step must still measure its metrics
        counts = [sum(map(objective.normaliser, chunk.samples)) for chunk in whole]
        batches = [slice(len(whole) * i // count, len(whole) * (i + 1) // count) for i in range(count)]
        shares = [
            self._share_update(needed[batch] + probes * (index == 0), sum(counts[batch]))
            for index, batch in enumerate(batches)
        ]
        return [list(updates) for updates in zip(*shares, strict=True)]

    def _share_update(self, chunks: Sequence[GroupChunk], normaliser: int) -> list[PlannedUpdate]:
        packer = self.packer
        shares = packer.arrange(chunks)
        row_tokens = sum(packer.padded_length(row) for rows in shares for row in rows)
        trained = [chunk for chunk in chunks if chunk.samples]
        needed = sum(chunk.length for chunk in trained), sum(self._flops(chunk) for chunk in trained)
        return [Update(rows, normaliser, row_tokens, *needed) for rows in shares]

    def _flops(self, chunk: GroupChunk) -> int:
        family, lengths = self.family, [len(sample.completion.token_ids) for sample in chunk.samples]
        frozen, lora = self.settings.frozen, bool(self.settings.lora)
        return group_flops(family.language, family.tower, chunk.prompt, lengths, frozen, lora)


@dataclass
class _RowBuilder:
    image_token_id: int | None
    tokens: int = 0
    token_ids: list[Sequence[int]] = field(default_factory=list)  # in pieces, as are the next three
    positions: list[ArrayLike] = field(default_factory=list)
    image_indices: list[ArrayLike] = field(default_factory=list)
    target_indices: list[ArrayLike] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    routes: dict[int, np.ndarray] = field(default_factory=dict)  # by the index of their first token

    def add(self, chunk: GroupChunk) -> None:
        prompt, parent, shared = chunk.prompt, ROOT, 0
        self._add_images(prompt)
        if chunk.samples and (routes := chunk.samples[0].completion.prompt_experts) is not None:
            self.routes[self.tokens] = routes
        if len(chunk.samples) != 1:
            parent, shared = len(self.lengths), len(prompt.token_ids) - 1
            self._add_segment([prompt.token_ids[:shared]], [prompt.positions[:shared]], ROOT)
        for sample in chunk.samples:
            ids, mask = sample.completion.token_ids, sample.completion.loss_mask
            positions = prompt.next_position + np.arange(len(ids) - 1)
            self._add_segment(
                [prompt.token_ids[shared:], ids[:-1]], [prompt.positions[shared:], positions], parent
            )
            targets = np.arange(self.tokens - len(ids), self.tokens)
            self.target_indices.append(targets if mask is None else targets.compress(mask))
            self.samples.append(sample)
            if sample.completion.routed_experts is not None:
                self.routes[self.tokens - len(ids)] = np.asarray(sample.completion.routed_experts)

    def finish(self, multiple: int) -> Row:
        if padding := -self.tokens % multiple if self.tokens else multiple:
            self._add_segment([[_PAD_ID] * padding], [np.arange(padding)], ROOT)
        return Row(
            token_ids=_joined(self.token_ids),
            positions=joined_positions(self.positions),
            segments=Segments(tuple(self.lengths), tuple(self.parents)),
            media=tuple(self.media),
            image_indices=_joined(self.image_indices),
            targets=self._targets(),
        )

    def routed_experts(self) -> torch.Tensor | None:
        if not self.routes:
            return None
        whole = np.full((self.tokens, *next(iter(self.routes.values())).shape[1:]), -1, np.int16)
        for start, own in self.routes.items():
            whole[start : start + len(own)] = own
        return torch.from_numpy(whole)

    def _add_images(self, prompt: Prompt) -> None:
        indices = np.flatnonzero(np.asarray(prompt.token_ids) == self.image_token_id)
        if len(indices) != (features := sum(image.token_count for image in prompt.media)):
            raise UserError(
                f"Prompt {prompt.id} has {len(indices)} image tokens for {features} image features. "
                "Make prompts with the model's own processor."
            )
        self.image_indices.append(self.tokens + indices)
        self.media += [replace(image) for image in prompt.media]  # each use is a Media of its own

    def _add_segment(self, token_ids: list[Sequence[int]], positions: list[ArrayLike], parent: int) -> None:
        self.token_ids += token_ids
        self.positions += positions
        self.lengths.append(sum(map(len, token_ids)))
        self.parents.append(parent)
        self.tokens += self.lengths[-1]

    def _targets(self) -> Targets:
        completions = [sample.completion for sample in self.samples]
        labels = [it.unmasked(it.token_ids) for it in completions]
        logprobs = [it.unmasked(it.logprobs or (math.nan,) * len(it.token_ids)) for it in completions]
        return Targets(
            indices=_joined(self.target_indices),
            labels=_joined(labels),
            sampler_logprobs=_joined(logprobs, np.float32),
            sequence_ids=_joined([np.full(len(own), index) for index, own in enumerate(labels)]),
            loss_weights=torch.tensor([sample.weight for sample in self.samples]),
            loss_mask=torch.tensor([sample.in_loss for sample in self.samples], dtype=torch.bool),
            carried_over=torch.tensor([sample.carried_over for sample in self.samples], dtype=torch.bool),
        )


def _joined(pieces: Sequence[ArrayLike], dtype: type = np.int64) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([(), *pieces], dtype=dtype, casting="unsafe"))

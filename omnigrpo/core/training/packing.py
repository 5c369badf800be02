"""Packs a step's rewarded groups into the rows of each optimizer update, with each prompt held once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Completion, Group, Media, Prompt
from omnigrpo.core.kernels.segments import ROOT, Segments
from omnigrpo.core.layers.flops import group_flops
from omnigrpo.core.model.rows import Row, Targets
from omnigrpo.core.parallel import share_out
from omnigrpo.core.precision.formats import row_multiple
from omnigrpo.core.recipes.train import LossSettings, TrainSettings
from omnigrpo.core.training.advantages import advantages

_PAD_ID = 0


@dataclass(frozen=True)
class Sample:
    completion: Completion
    advantage: float
    counted: bool = True


@dataclass(frozen=True)
class GroupChunk:
    """A prompt with some of its completions: what must stay in one row."""

    prompt: Prompt
    samples: tuple[Sample, ...]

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

    def pack(self, groups: Sequence[GroupChunk]) -> list[list[Row]]:
        """Each replica's rows: equally many, since expert collectives span replicas, and evenly filled."""
        pieces = [piece for group in groups for piece in self._split(group)]
        rows = sorted(self._fill_rows(pieces), key=lambda row: -sum(piece.length for piece in row))
        return [[self.row(row) for row in rows[replica :: self.replicas]] for replica in range(self.replicas)]

    def row(self, pieces: Sequence[GroupChunk]) -> Row:
        builder = _RowBuilder(self.image_token_id)
        for piece in pieces:
            builder.add(piece)
        return builder.finish(self.multiple)

    def _split(self, group: GroupChunk) -> Iterator[GroupChunk]:
        # With nothing before its last token, or an image in it, a prompt has no branch point.
        ids = group.prompt.token_ids
        shared = self.share_prompts and len(ids) > 1 and ids[-1] != self.image_token_id
        piece = replace(group, samples=())
        for sample in group.samples:
            grown = replace(piece, samples=(*piece.samples, sample))
            if piece.samples and (not shared or grown.length > self.row_tokens):
                yield piece
                grown = replace(piece, samples=(sample,))
            piece = grown
        if piece.samples:
            yield piece

    def _fill_rows(self, pieces: Sequence[GroupChunk]) -> list[list[GroupChunk]]:
        if not pieces:
            return []
        lengths = [min(piece.length, self.row_tokens) for piece in pieces]
        count = -(-sum(lengths) // (self.row_tokens * self.replicas)) * self.replicas
        while True:
            rows: list[list[int]] = [[] for _ in range(count)]
            for index, owner in enumerate(share_out(lengths, count)):
                rows[owner].append(index)
            if all(sum(lengths[index] for index in row) <= self.row_tokens for row in rows):
                return [[pieces[index] for index in row] for row in rows]
            count += self.replicas * max(1, count // (64 * self.replicas))


@dataclass
class _RowBuilder:
    image_token_id: int | None
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    image_places: list[int] = field(default_factory=list)
    target_places: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)

    def add(self, piece: GroupChunk) -> None:
        prompt = piece.prompt.token_ids
        self._place_images(piece.prompt)
        if len(piece.samples) == 1:
            self._add_sample(piece.samples[0], prompt, first_position=0, parent=ROOT)
            return
        root = len(self.lengths)
        self._add_run(prompt[:-1], first_position=0, parent=ROOT)
        for sample in piece.samples:
            self._add_sample(sample, prompt[-1:], first_position=len(prompt) - 1, parent=root)

    def finish(self, multiple: int) -> Row:
        if padding := -len(self.token_ids) % multiple if self.token_ids else multiple:
            self._add_run([_PAD_ID] * padding, first_position=0, parent=ROOT)
        return Row(
            token_ids=_integers(self.token_ids),
            positions=_integers(self.positions),
            segments=Segments(tuple(self.lengths), tuple(self.parents)),
            media=tuple(self.media),
            image_places=_integers(self.image_places),
            targets=self._targets(),
        )

    def _place_images(self, prompt: Prompt) -> None:
        start = len(self.token_ids)
        places = [start + i for i, token in enumerate(prompt.token_ids) if token == self.image_token_id]
        if len(places) != (features := sum(image.token_count for image in prompt.media)):
            raise UserError(
                f"Prompt {prompt.id} has {len(places)} image tokens for {features} image features. "
                "Make prompts with the model's own processor."
            )
        self.image_places += places
        self.media += [replace(image, image=None) for image in prompt.media]  # ranks need only the pixels

    def _add_sample(self, sample: Sample, lead: Sequence[int], first_position: int, parent: int) -> None:
        completion = sample.completion.token_ids
        self._add_run([*lead, *completion[:-1]], first_position, parent)
        self.target_places += range(len(self.token_ids) - len(completion), len(self.token_ids))
        self.samples.append(sample)

    def _add_run(self, token_ids: Sequence[int], first_position: int, parent: int) -> None:
        self.token_ids += token_ids
        self.positions += range(first_position, first_position + len(token_ids))
        self.lengths.append(len(token_ids))
        self.parents.append(parent)

    def _targets(self) -> Targets:
        completions = [sample.completion for sample in self.samples]
        return Targets(
            places=_integers(self.target_places),
            labels=_integers([token for completion in completions for token in completion.token_ids]),
            sampler_logprobs=torch.tensor(
                [value for completion in completions for value in completion.logprobs]
            ),
            owners=_integers([i for i, completion in enumerate(completions) for _ in completion.token_ids]),
            advantages=torch.tensor([sample.advantage for sample in self.samples]),
            counted=torch.tensor([sample.counted for sample in self.samples], dtype=torch.bool),
        )


def _integers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.long)


@dataclass(frozen=True)
class RewardedGroup:
    group: Group
    rewards: Sequence[float]


@dataclass(frozen=True)
class Update:
    """One replica's share of an optimizer update."""

    rows: list[Row]
    normaliser: int  # the counted tokens, or completions, of all replicas, packed or not
    row_tokens: int  # in the rows of all replicas
    needed_tokens: int  # of all replicas, with each prompt once and no padding
    needed_flops: int  # likewise


@dataclass(frozen=True)
class BatchBuilder:
    settings: TrainSettings
    replicas: int
    family: Family

    @property
    def packer(self) -> Packer:
        multiple = row_multiple(self.settings)
        row_tokens = max(self.settings.row_tokens // multiple, 1) * multiple
        return Packer(
            row_tokens, multiple, self.replicas, self.settings.share_prompts, self.family.image_token_id
        )

    def plan(self, groups: Sequence[RewardedGroup]) -> list[list[Update]]:
        """Each replica's updates, in order."""
        loss, count = self.settings.loss, self.settings.updates_per_step
        pieces = [_with_advantages(group, loss) for group in groups]
        needed = [replace(piece, samples=_with_gradients(piece.samples, loss)) for piece in pieces]
        if not any(piece.samples for piece in needed):
            needed[0] = pieces[0]  # nothing to learn, but sampler and trainer are still compared
        batches = [slice(len(groups) * i // count, len(groups) * (i + 1) // count) for i in range(count)]
        shares = [self._share_update(needed[batch], _normaliser(pieces[batch], loss)) for batch in batches]
        return [list(updates) for updates in zip(*shares, strict=True)]

    def _share_update(self, pieces: Sequence[GroupChunk], normaliser: int) -> list[Update]:
        shares = self.packer.pack(pieces)
        row_tokens = sum(len(row.token_ids) for rows in shares for row in rows)
        trained = [piece for piece in pieces if piece.samples]
        needed = sum(piece.length for piece in trained), sum(self._flops(piece) for piece in trained)
        return [Update(rows, normaliser, row_tokens, *needed) for rows in shares]

    def _flops(self, piece: GroupChunk) -> int:
        lengths = [len(sample.completion.token_ids) for sample in piece.samples]
        return group_flops(
            self.family.language, self.family.tower, piece.prompt, lengths, self.settings.freeze
        )


def _with_advantages(rewarded: RewardedGroup, loss: LossSettings) -> GroupChunk:
    samples = tuple(
        Sample(
            completion, advantage, counted=not (loss.mask_truncated and completion.finish_reason == "length")
        )
        for completion, advantage in zip(
            rewarded.group.completions, advantages(rewarded.rewards, loss), strict=True
        )
    )
    return GroupChunk(rewarded.group.prompt, samples)


def _with_gradients(samples: Sequence[Sample], loss: LossSettings) -> tuple[Sample, ...]:
    return tuple(sample for sample in samples if sample.counted and (sample.advantage or loss.kl))


def _normaliser(pieces: Sequence[GroupChunk], loss: LossSettings) -> int:
    counted = [sample.completion for piece in pieces for sample in piece.samples if sample.counted]
    return (
        len(counted) if loss.level == "sequence" else sum(len(completion.token_ids) for completion in counted)
    )

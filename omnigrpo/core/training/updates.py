"""From a step's rewarded groups to the rows of each optimizer update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from omnigrpo.core.flops import group_flops
from omnigrpo.core.groups import Group
from omnigrpo.core.models.family import Family
from omnigrpo.core.precision.formats import row_multiple
from omnigrpo.core.recipes.train import LossSettings, TrainSettings
from omnigrpo.core.rows import Row
from omnigrpo.core.training.advantages import advantages
from omnigrpo.core.training.packing import Packer, Piece, Sample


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
class Planner:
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

    def _share_update(self, pieces: Sequence[Piece], normaliser: int) -> list[Update]:
        shares = self.packer.pack(pieces)
        row_tokens = sum(len(row.token_ids) for rows in shares for row in rows)
        trained = [piece for piece in pieces if piece.samples]
        needed = sum(piece.length for piece in trained), sum(self._flops(piece) for piece in trained)
        return [Update(rows, normaliser, row_tokens, *needed) for rows in shares]

    def _flops(self, piece: Piece) -> int:
        lengths = [len(sample.completion.token_ids) for sample in piece.samples]
        return group_flops(
            self.family.language, self.family.tower, piece.prompt, lengths, self.settings.freeze
        )


def _with_advantages(rewarded: RewardedGroup, loss: LossSettings) -> Piece:
    samples = tuple(
        Sample(
            completion, advantage, counted=not (loss.mask_truncated and completion.finish_reason == "length")
        )
        for completion, advantage in zip(
            rewarded.group.completions, advantages(rewarded.rewards, loss), strict=True
        )
    )
    return Piece(rewarded.group.prompt, samples)


def _with_gradients(samples: Sequence[Sample], loss: LossSettings) -> tuple[Sample, ...]:
    return tuple(sample for sample in samples if sample.counted and (sample.advantage or loss.kl))


def _normaliser(pieces: Sequence[Piece], loss: LossSettings) -> int:
    counted = [sample.completion for piece in pieces for sample in piece.samples if sample.counted]
    return (
        len(counted) if loss.level == "sequence" else sum(len(completion.token_ids) for completion in counted)
    )

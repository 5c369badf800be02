"""Says which of a model's weights get LoRA adapters, and where checkpoints keep each adapter's A and B.

An adapter adds `scale * B @ A` to its weight. B is stored in the weight's own rows, and A in its columns, so
both are sharded, saved and refitted as the weight is.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.vision import vision_part
from omnigrpo.core.hub.tensors import Box, HubTensor, Region, Shape, StoredTensors
from omnigrpo.core.precision.bf16 import round_stochastically
from omnigrpo.core.recipes.train import LoraSettings
from omnigrpo.core.seeds import derive_seed

_B = ".lora_B"


@dataclass(frozen=True)
class AdaptedLinear:
    """A linear layer as transformers has it, so each of a fused weight's queries, keys and values is one."""

    hub_name: str
    regions: tuple[Region, ...]  # of its weight
    rank: int

    @property
    def a(self) -> Region:
        return self.a_within(self.regions[0])

    @property
    def b(self) -> tuple[Region, ...]:
        return tuple(b_region(region, self.rank) for region in self.regions)

    def a_within(self, region: Region) -> Region:
        """Return the part of A that serves the experts and columns of a region of the weight."""
        first = self.regions[0]
        # An expert's gate and up share one A, as they do in PEFT.
        row = 0 if len(first.stored_shape) > 2 else first.box.offset[0]
        return _with_rank(region, f"{first.key}.lora_A.{row}", -2, self.rank)


def b_region(region: Region, rank: int) -> Region:
    return _with_rank(region, region.key + _B, -1, rank)


def _with_rank(region: Region, key: str, axis: int, rank: int) -> Region:
    def put(values: Shape, value: int) -> Shape:
        return tuple(value if at == axis % len(values) else old for at, old in enumerate(values))

    box = Box(put(region.box.offset, 0), put(region.box.shape, rank))
    return Region(key, put(region.stored_shape, rank), box)


class Adapters:
    """All the adapters that these settings give a model."""

    def __init__(self, family: Family, settings: LoraSettings) -> None:
        if problems := family.lora_problems(settings):
            raise UserError(problems[0])
        self.settings, self.linears = settings, list(_adapted_linears(family, settings))
        self._by_matrix: dict[tuple[str, Shape], dict[AdaptedLinear, None]] = defaultdict(dict)
        for linear in self.linears:
            for region in linear.regions:
                self._by_matrix[_matrix_of(region)][linear] = None

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each stored tensor, by its key."""
        return {region.key: region.stored_shape for it in self.linears for region in (it.a, *it.b)}

    def adapts(self, tensor: HubTensor) -> bool:
        return any(self.fused_in(region) for region in tensor.regions)

    def fused_in(self, region: Region) -> list[AdaptedLinear]:
        """Return the layers in the matrix where this region starts, whether or not it overlaps them."""
        return list(self._by_matrix.get(_matrix_of(region), ()))


def _matrix_of(region: Region) -> tuple[str, Shape]:
    return region.key, region.box.offset[:-2]


def _adapted_linears(family: Family, settings: LoraSettings) -> Iterator[AdaptedLinear]:
    for tensor in family.language.hub_tensors():
        if tensor.lora_target in settings.targets:
            yield AdaptedLinear(tensor.name, tensor.regions, settings.rank)
    with torch.device("meta"):
        vision = family.build_vision()
    if vision:
        regions = vision.regions()
        for name in vision.linear_weights():
            if vision_part(name) in settings.targets:
                yield AdaptedLinear(regions[name].key, (regions[name],), settings.rank)


@dataclass(frozen=True)
class InitialAdapters:
    """Reads adapters as PEFT starts them, the same in every layout: B is zero, and A is uniform."""

    seed: int

    def read(self, region: Region) -> Tensor:
        if region.key.endswith(_B):
            return torch.zeros(region.box.shape)
        shape, generator = region.stored_shape, torch.Generator()
        generator.manual_seed(derive_seed(self.seed, region.key))
        whole = torch.empty(shape).uniform_(-1, 1, generator=generator) * shape[-1] ** -0.5
        return whole[region.box.within(Box.rows(0, shape))]


@dataclass(frozen=True)
class MergedWeights:
    """Reads a model's weights with its adapters added in."""

    adapters: Adapters
    base: StoredTensors
    factors: StoredTensors

    def read(self, region: Region) -> Tensor:
        weight, settings = self.base.read(region), self.adapters.settings
        if not (linears := self.adapters.fused_in(region)):
            return weight
        terms = []
        for linear in linears:
            boxes = (own.box.overlap(region.box) for own in linear.regions if own.key == region.key)
            for box in filter(None, boxes):
                shared = Region(region.key, region.stored_shape, box)
                a, b = (
                    self.factors.read(it) for it in (linear.a_within(shared), b_region(shared, linear.rank))
                )
                terms.append((box.within(region.box), a, b))
        # Adapters in bf16 learnt on the base in bf16, and are evaluated so, whatever the source's dtype.
        if any(a.dtype == torch.bfloat16 for _, a, _ in terms):
            weight = weight.bfloat16()
        merged = weight.to(torch.float32, copy=True)
        for place, a, b in terms:
            merged[place] += settings.scale * b.float() @ a.float()
        if weight.dtype != torch.bfloat16:
            return merged.to(weight.dtype)
        return round_stochastically(merged, derive_seed(region.key, *region.box.offset))

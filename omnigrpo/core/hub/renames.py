"""Reads a folder's tensors as plain ones under their hub names, however transformers saved them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.hub.tensors import Shape

if TYPE_CHECKING:
    from torch import Tensor

# In a new name, EXPERT unstacks a tensor into one for each expert, and <a|b> splits its rows evenly.
EXPERT = "<expert>"
_SPLIT = re.compile(r"<(\w+(?:\|\w+)+)>")
_SCALES, _FP8_BLOCK = "_scale_inv", 128
_FP4_VALUES, _FP4_SCALES, _FP4_BLOCK = "_blocks", "_scales", 32

type Renames = Sequence[tuple[str, str]]

UNSTACK_EXPERTS = (
    (r"\.experts\.gate_up_proj$", f".experts.{EXPERT}.<gate|up>_proj.weight"),
    (r"\.experts\.down_proj$", f".experts.{EXPERT}.down_proj.weight"),
)


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def hub_names(new_name: str) -> list[str]:
    """Return the name of each share that a new name splits its tensor into."""
    split = _SPLIT.search(new_name)
    return [_SPLIT.sub(share, new_name) for share in split[1].split("|")] if split else [new_name]


class _Part(NamedTuple):
    name: str
    expert: int | None
    share: int
    shares: int


class RenamedWeights:
    """Tensors that get the same name are the query, key and value parts of a fused one."""

    def __init__(self, weights: HubWeights, renames: Renames) -> None:
        self._weights = weights
        self._parts: dict[str, list[_Part]] = defaultdict(list)
        self._transposed: set[str] = set()
        if unscaled := min((it for it in weights.in_fp8 if not self._has_block_scales(it)), default=None):
            raise UserError(
                f"{unscaled} is in FP8, but has no {unscaled}{_SCALES} with a scale for each "
                f"{_FP8_BLOCK} x {_FP8_BLOCK} block. Download the model again, or use its bf16 release."
            )
        scales = {name + _SCALES for name in weights.in_fp8}
        scales |= {_fp4_scales(name) for name in weights.shapes if self._is_mxfp4(name)}
        for name in sorted(
            weights.shapes.keys() - scales, key=lambda name: name.replace(".q_proj", ".a_proj")
        ):
            plain = name.removesuffix(_FP4_VALUES) if self._is_mxfp4(name) else name
            for hub_name, part in self._parts_of(name, renamed(plain, renames)):
                self._parts[hub_name].append(part)
        self.shapes = {hub_name: self._shape(parts) for hub_name, parts in self._parts.items()}

    def read(self, hub_name: str) -> Tensor:
        import torch

        parts = [self._read(part) for part in self._parts[hub_name]]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return whole.mT.contiguous() if hub_name in self._transposed else whole

    def turn_to(self, hub_name: str, shape: Shape) -> None:
        """Swap a tensor's last two axes if only that gives it this shape, as transformers does in loading."""
        if self.shapes.get(hub_name) == (*shape[:-2], shape[-1], shape[-2]) != shape:
            self.shapes[hub_name] = shape
            self._transposed.add(hub_name)

    def move(self, hub_name: str, new_name: str) -> None:
        self._parts[new_name], self.shapes[new_name] = self._parts.pop(hub_name), self.shapes.pop(hub_name)

    def _parts_of(self, name: str, hub_name: str) -> Iterator[tuple[str, _Part]]:
        shares = hub_names(hub_name)
        for expert in range(self._weights.shapes[name][0]) if EXPERT in hub_name else [None]:
            for index, share in enumerate(shares):
                yield share.replace(EXPERT, str(expert)), _Part(name, expert, index, len(shares))

    def _read(self, part: _Part) -> Tensor:
        tensor = self._weights.read(part.name, part.expert)
        if self._is_mxfp4(part.name):
            return _from_mxfp4(tensor, self._weights.read(_fp4_scales(part.name)))
        if part.name in self._weights.in_fp8:
            scales = self._weights.read(part.name + _SCALES, part.expert).float()
            scales = scales.repeat_interleave(_FP8_BLOCK, -2).repeat_interleave(_FP8_BLOCK, -1)
            tensor = (tensor.float() * scales[..., : tensor.shape[-2], : tensor.shape[-1]]).bfloat16()
        return tensor.chunk(part.shares)[part.share] if part.shares > 1 else tensor

    def _has_block_scales(self, name: str) -> bool:
        """Whether it has a scale for each 128 x 128 block."""
        shape = self._weights.shapes[name]
        blocks = (*shape[:-2], *(-(-size // _FP8_BLOCK) for size in shape[-2:]))
        return len(shape) > 1 and self._weights.shapes.get(name + _SCALES) == blocks

    def _is_mxfp4(self, name: str) -> bool:
        """Whether it is [experts, outputs, blocks of inputs, bytes], with a scale for each block."""
        shape = self._weights.shapes[name]
        is_packed = name.endswith(_FP4_VALUES) and shape[3:] == (_FP4_BLOCK // 2,)
        return is_packed and self._weights.shapes.get(_fp4_scales(name)) == shape[:3]

    def _shape(self, parts: Sequence[_Part]) -> Shape:
        if self._is_mxfp4(parts[0].name):
            experts, outputs, blocks, _ = self._weights.shapes[parts[0].name]
            return experts, blocks * _FP4_BLOCK, outputs
        shape = self._weights.shapes[parts[0].name][parts[0].expert is not None :]
        if not shape:
            return shape
        return sum(self._weights.shapes[it.name][-len(shape)] // it.shares for it in parts), *shape[1:]


def _fp4_scales(name: str) -> str:
    return name.removesuffix(_FP4_VALUES) + _FP4_SCALES


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Return [experts, inputs, outputs] in bf16. A byte is two E2M1 values, the first in its low half."""
    import torch

    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, codes = torch.cat([sizes, -sizes]), torch.arange(256)
    pairs = torch.stack([values[codes % 16], values[codes // 16]], dim=1)
    out = torch.empty(len(blocks), blocks.shape[2] * _FP4_BLOCK, blocks.shape[1], dtype=torch.bfloat16)
    for expert, own, exponents in zip(out, blocks, scales, strict=True):  # one at a time, to bound the memory
        expert.copy_(pairs[own.int()].flatten(2).ldexp(exponents.int()[..., None] - 127).flatten(1).T)
    return out

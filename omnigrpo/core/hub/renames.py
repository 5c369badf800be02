"""A folder's tensors under their hub names, whether it has those or transformers' in-memory ones."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch

from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.hub.tensors import Shape

EXPERT = "<expert>"  # in a new name: the tensor is a stack, with one hub tensor for each expert

type Renames = Sequence[tuple[str, str]]


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


class RenamedWeights:
    """Tensors that get the same name are the query, key and value parts of a fused one."""

    def __init__(self, weights: HubWeights, renames: Renames) -> None:
        self._weights = weights
        self._parts: dict[str, list[tuple[str, int | None]]] = defaultdict(list)
        for name in sorted(weights.shapes, key=lambda name: name.replace(".q_proj", ".a_proj")):
            hub_name = renamed(name, renames)
            if EXPERT in hub_name:
                for expert in range(weights.shapes[name][0]):
                    self._parts[hub_name.replace(EXPERT, str(expert))].append((name, expert))
            else:
                self._parts[hub_name].append((name, None))
        self.shapes = {hub_name: self._shape(parts) for hub_name, parts in self._parts.items()}

    def read(self, hub_name: str) -> torch.Tensor:
        parts = [self._weights.read(name, expert) for name, expert in self._parts[hub_name]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def move(self, hub_name: str, new_name: str) -> None:
        self._parts[new_name], self.shapes[new_name] = self._parts.pop(hub_name), self.shapes.pop(hub_name)

    def _shape(self, parts: Sequence[tuple[str, int | None]]) -> Shape:
        shapes = [self._weights.shapes[name][0 if expert is None else 1 :] for name, expert in parts]
        return shapes[0] if len(shapes) == 1 else (sum(shape[0] for shape in shapes), *shapes[0][1:])

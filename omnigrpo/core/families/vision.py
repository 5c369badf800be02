"""A family's tower and projector, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor, nn

from omnigrpo.core.hub.renames import Renames, renamed
from omnigrpo.core.hub.tensors import Box, HubTensor, Region, whole_tensor

type Pixels = Mapping[str, Tensor]


class VisionEncoder(nn.Module, ABC):
    """Checkpoints keep these tensors under their hub names, since every rank holds all of them."""

    tower: nn.Module
    projector: nn.Module
    # Applied in order to a parameter's name. Parameters that end up with one name are stacked by rows.
    hub_renames: Renames

    @abstractmethod
    def run_tower(self, images: Sequence[Pixels]) -> list[Tensor]:
        """The projector's input for each image."""

    @abstractmethod
    def project(self, tower_outputs: Sequence[Tensor]) -> Tensor:
        """The embeddings of all these images, in order: [image tokens, hidden], and then deepstack's."""

    def regions(self) -> dict[str, Region]:
        """Where each parameter lies in its hub tensor."""
        stacks: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, parameter in self.named_parameters():
            stacks.setdefault(renamed(name, self.hub_renames), {})[name] = tuple(parameter.shape)
        return {
            name: Region(hub_name, (len(stack) * shape[0], *shape[1:]), Box.rows(place * shape[0], shape))
            for hub_name, stack in stacks.items()
            for place, (name, shape) in enumerate(stack.items())
        }

    def linear_weights(self) -> list[str]:
        """Return the names of the parameters that can take a LoRA adapter."""
        return [f"{name}.weight" for name, module in self.named_modules() if isinstance(module, nn.Linear)]

    def hub_tensors(self) -> list[HubTensor]:
        tensors = {
            region.key: whole_tensor(region.key, region.stored_shape, vision_part(name))
            for name, region in self.regions().items()
        }
        return list(tensors.values())


def vision_part(parameter_name: str) -> Literal["tower", "projector"]:
    return "tower" if parameter_name.startswith("tower.") else "projector"

"""What the rest of the library may know about a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.folder import WEIGHTS_KEY
from omnigrpo.core.hub.tensors import HubTensor, Shape, whole_tensor
from omnigrpo.core.layers.flops import TowerShape
from omnigrpo.core.layers.language_names import LanguageNames, language_tensors
from omnigrpo.core.layers.spec import LanguageShape
from omnigrpo.core.recipes.model import ModelSettings

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from omnigrpo.core.families.vision import VisionEncoder
    from omnigrpo.core.hub.renames import Renames


@dataclass(frozen=True)
class Capabilities:
    images: bool = False
    mixed_image_sizes: bool = False  # the tower takes images of different sizes in one call
    context_parallel: bool = True  # a row that the caller packed may be cut across ranks


class ImageProcessing(Protocol):
    """How a family puts an image into a prompt."""

    image_token_id: int
    reserved_tokens: tuple[str, ...]  # never sampled, and never part of a question
    settings: dict[str, Any]  # under which transformers' image processor makes the same pixels
    template_preamble: str  # Jinja that turns a message's parts into what `message_content` gives

    def message_content(self, question: str) -> Any:
        """A user turn, in the form that the chat template wants."""

    def placeholder(self, width: int, height: int) -> str:
        """The text that stands for an image of this size, with one image token per feature."""

    def is_resized_by_vllm(self, width: int, height: int, context: int) -> bool:
        """Whether vLLM, to fit such an image into this context, would give it another size than ours."""

    def pixels(self, image: Image) -> dict[str, torch.Tensor]: ...


class Family(ABC):
    """A model family, bound to one checkpoint's config.json."""

    name: ClassVar[str]
    names: ClassVar[LanguageNames]
    # Hub tensors that a checkpoint may hold beside the required ones. They are carried along unread.
    optional_tensors: ClassVar[str] = r"(?!)"
    # The prefixes of hub tensors that vLLM fails on. An export keeps them where only transformers looks.
    breaks_vllm: ClassVar[tuple[str, ...]] = ()

    def __init__(self, source_config: Mapping[str, Any]) -> None:
        self.source_config = source_config

    @cached_property
    @abstractmethod
    def config(self) -> Any:
        """transformers' own config object."""

    @cached_property
    @abstractmethod
    def language(self) -> LanguageShape: ...

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def load_reference(self, folder: Path | None, dtype: torch.dtype, **options: Any) -> Any:
        """transformers' own model, the independent route to the same logprobs. None needs a `state_dict`."""

    @property
    def image_token_id(self) -> int | None:
        return self.config.image_token_id if self.capabilities.images else None

    @property
    def tower(self) -> TowerShape | None:
        return None

    def build_vision(self) -> VisionEncoder | None:
        return None

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing | None:
        return None

    def portable_config(self) -> dict[str, Any]:
        """The config.json under which transformers and vLLM both load the model with no remote code."""
        return {key: deepcopy(value) for key, value in self.source_config.items() if key != WEIGHTS_KEY}

    def processor_files(self) -> dict[str, dict[str, Any]]:
        """The JSON files that a model made from this config alone needs for its images, by name."""
        return {}

    def engine_options(self, settings: ModelSettings) -> dict[str, Any]:
        """Arguments that vLLM needs to compute what the trainer does."""
        return {}

    def native_renames(self) -> Renames:
        """From transformers' in-memory names, which some saves keep, to hub names."""
        return ()

    def unused_tensors(self) -> list[HubTensor]:
        """Hub tensors that the config calls for but no image or text touches."""
        return []

    def check_optional_tensor(self, name: str, tensor: torch.Tensor) -> None:  # noqa: B027
        """Refuse an optional tensor whose value would matter."""

    def bridge_tensors(self, stored_keys: set[str]) -> list[HubTensor]:
        """Where a Megatron-Bridge checkpoint with these keys keeps each hub tensor."""
        raise UserError(
            f"Megatron-Bridge checkpoints of {self.name} cannot be read. Convert its Hugging Face export."
        )

    @cached_property
    def model_tensors(self) -> list[HubTensor]:
        """Every hub tensor that the forward pass reads, and where our checkpoints keep it."""
        import torch

        with torch.device("meta"):
            vision = self.build_vision()
        return language_tensors(self.language, self.names) + (vision.hub_tensors() if vision else [])

    def locate(self, name: str, shape: Shape) -> HubTensor:
        """Where our checkpoints keep a hub tensor. One that the model never reads keeps its name."""
        return self._model_tensors_by_name.get(name) or whole_tensor(name, shape, "unused")

    @cached_property
    def _model_tensors_by_name(self) -> dict[str, HubTensor]:
        return {tensor.name: tensor for tensor in self.model_tensors}


def require_settings(config: Any, supported: Mapping[str, Any]) -> None:
    """Refuse a config that turns on something our layers do not compute."""
    for key, value in supported.items():
        if (found := getattr(config, key)) != value:
            raise UserError(
                f"The model's config.json sets {key} to {found!r}, and only {value!r} is supported. "
                "Choose a checkpoint of a supported architecture."
            )

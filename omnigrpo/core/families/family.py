"""`Family`: all that the rest of the library may know about a model. Reading a config loads no torch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER
from omnigrpo.core.groups import Media, Positions
from omnigrpo.core.hub.folder import QUANTISATION_KEY, WEIGHTS_KEY
from omnigrpo.core.hub.renames import EXPERT, Renames, renamed
from omnigrpo.core.hub.tensors import HubTensor, Shape, whole_tensor
from omnigrpo.core.layers.language import LanguageNames, LanguageSpec
from omnigrpo.core.layers.spec import LayerSpec
from omnigrpo.core.layers.tower import TowerSpec
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import LoraSettings, LoraTarget, ParallelSettings

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from omnigrpo.core.families.vision import VisionEncoder

type Config = dict[str, Any]

# Random models have a byte-level tokenizer, which begins with these.
SPECIAL_TOKENS = (
    *("<pad>", "<s>", "</s>", "<image>", "<img>", "</img>", "<video>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
)
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TINY_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TINY_VOCAB = 288  # the special tokens and 256 bytes, rounded up so that 8 or 3 ranks can share it


class ImageProcessing(Protocol):
    """How a family puts an image into a prompt."""

    image_token_id: int
    reserved_tokens: tuple[str, ...]  # never sampled, and never part of a question
    settings: dict[str, Any]  # under which transformers' image processor makes the same pixels
    template_preamble: str  # Jinja that turns a message's parts into what `message_content` gives

    def message_content(self, question: str) -> Any:
        """Return a user's turn in the form that the chat template wants."""

    def placeholder(self, width: int, height: int) -> str:
        """Return the text that stands for an image of this size, with one image token per feature."""

    def is_resized_by_vllm(self, width: int, height: int, context: int) -> bool:
        """Whether vLLM, to fit such an image into this context, would give it another size than ours."""

    def pixels(self, image: Image) -> dict[str, torch.Tensor]: ...

    def pictures(self, pixels: Mapping[str, torch.Tensor]) -> list[Image]:
        """Turn what `pixels` gave back into pictures for a person to look at, one for each tile."""


def as_parts(question: str) -> list[dict[str, str]]:
    """Return a user's turn as the parts that most chat templates take: texts, and images where they stand."""
    content: list[dict[str, str]] = []
    for text in question.split(IMAGE_PLACEHOLDER):
        content += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in content[1:] if part.get("text") != ""]


class Family(ABC):
    """A model family, bound to one checkpoint's config.json."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    names: ClassVar[LanguageNames]
    reference_class: ClassVar[str]  # transformers' own model, whose config class is ours too
    config_class: ClassVar[str]
    random_configs: ClassVar[Mapping[str, Config]]  # by the name after `random:`; the first is tiny
    released_configs: ClassVar[Mapping[str, Config]] = {}  # by hub id, to plan shipped recipes offline
    # For each kind of layer, the config key of each field. It serves to read a config and to write one.
    layer_keys: ClassVar[Mapping[type[LayerSpec], Mapping[str, str]]]
    norm_eps_key: ClassVar[str]
    key_aliases: ClassVar[Mapping[str, str]] = {}  # other names under which transformers reads a key
    # Raise it when a change alters this family's prompts, so that results made with the old are not reused.
    prompt_version: ClassVar[int] = 1
    # Hub tensors that a checkpoint may hold beside the required ones. They are carried along unread.
    optional_tensors: ClassVar[str] = r"(?!)"
    # The prefixes of hub tensors that vLLM fails on. An export keeps them where only transformers looks.
    breaks_vllm: ClassVar[tuple[str, ...]] = ()
    zero_centred_norms: ClassVar[bool] = False
    takes_pixel_limits: ClassVar[bool] = False
    box_scale: ClassVar[str | None] = None  # the coordinates that it learnt to answer in
    # Of its random models. The first three tokens pad, begin and end a text.
    special_tokens: ClassVar[tuple[str, ...]] = SPECIAL_TOKENS
    chat_template: ClassVar[str] = CHAT_TEMPLATE

    def __init__(self, source_config: Mapping[str, Any]) -> None:
        self.source_config = source_config
        text = text_config(source_config)
        self.text = {**text, **{key: text[alias] for alias, key in self.key_aliases.items() if alias in text}}

    # Reading config.json

    @abstractmethod
    def read_layers(self) -> Sequence[LayerSpec]: ...

    @cached_property
    def language(self) -> LanguageSpec:
        return LanguageSpec(
            layers=tuple(self.read_layers()),
            names=self.names,
            hidden=self.setting("hidden_size"),
            vocab=self.setting("vocab_size"),
            longest_context=self.setting("max_position_embeddings"),
            norm_eps=self.setting(self.norm_eps_key),
            tied_head=self.has_tied_head,
            mtp_forbids_cp=self.mtp_forbids_cp,
            zero_centred_norms=self.zero_centred_norms,
            deepstack_blocks=self.deepstack_blocks,
        )

    @property
    def mtp_forbids_cp(self) -> bool:
        return False

    @property
    def deepstack_blocks(self) -> int:
        return 0

    @cached_property
    def tower(self) -> TowerSpec | None:
        return None

    @property
    def has_tied_head(self) -> bool:
        return bool(self.text.get("tie_word_embeddings"))

    @property
    def unused_parameters(self) -> int:
        """About how many parameters are only stored, such as a sound tower's."""
        return 0

    def setting(self, key: str) -> Any:
        """Return a key of the language model. Only a missing one needs transformers, a slow import."""
        return getattr(self.config.get_text_config(), key) if self.text.get(key) is None else self.text[key]

    def layer[Spec: LayerSpec](self, kind: type[Spec], **fixed: Any) -> Spec:
        read = {field: self.setting(key) for field, key in self.layer_keys[kind].items()}
        return kind(hidden=self.setting("hidden_size"), **read, **fixed)

    def check_layout(self, parallel: ParallelSettings, ranks: int, to: str = "train") -> None:
        if problems := self.language.layout_problems(parallel, ranks):
            keys = {"train": "train.parallel", "sample": "generation.tp or generation.ep"}[to]
            raise UserError(f"{self.name} cannot {to} in this layout: {'; '.join(problems)}. Change {keys}.")

    @property
    def lora_targets(self) -> list[LoraTarget]:
        """The kinds of linear layer that this model has."""
        weights = (weight for layer in self.language.kinds for weight in layer.weights)
        own = list(dict.fromkeys(weight.lora_target for weight in weights if weight.lora_target))
        return [*own, "projector", "tower"] if self.tower else own

    def lora_problems(self, lora: LoraSettings) -> list[str]:
        absent = (
            f"This {self.name} has none of train.lora.targets. Choose among {', '.join(self.lora_targets)}."
        )
        return [absent] * {*lora.targets}.isdisjoint(self.lora_targets)

    # Writing config.json

    def portable_config(self) -> Config:
        """Return the config under which transformers and vLLM both load an export, with no remote code."""
        left_behind = (WEIGHTS_KEY, QUANTISATION_KEY)
        return {key: deepcopy(value) for key, value in self.source_config.items() if key not in left_behind}

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        """Return the config of a random model with this language model, and a tower of two layers."""
        config = deepcopy(next(iter(self.random_configs.values())))
        text = text_config(config)
        text |= {"hidden_size": language.hidden, "vocab_size": language.vocab}
        text |= self.layer_order(language.layers)
        for layer in language.kinds:
            text |= {key: getattr(layer, field) for field, key in self.layer_keys[type(layer)].items()}
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = language.tied_head
        return config

    @abstractmethod
    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        """Return the keys from which `read_layers` would give these layers in this order."""

    # Responses

    @staticmethod
    def read_response(response: str) -> str:
        """Return a response with any thinking in a think block, as rewards expect it."""
        return response

    @staticmethod
    def response_parts(response: str) -> list[tuple[str, str]] | None:
        """Undo `read_response`, as pairs of control tokens and text. None leaves it to the chat template."""
        return None

    @property
    def has_channels(self) -> bool:
        """Whether control tokens, and not think tags, set a response's thinking apart."""
        return self.response_parts("") is not None

    # Images

    @property
    def image_token_id(self) -> int | None:
        return self.config.image_token_id if self.tower else None

    def positions(self, token_ids: Sequence[int], media: Sequence[Media]) -> Positions:
        """Return the position of each of a prompt's tokens."""
        return tuple(range(len(token_ids)))

    def build_vision(self) -> VisionEncoder | None:
        return None

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing | None:
        return None

    def settings_problems(self, settings: ModelSettings) -> list[str]:
        if (settings.min_pixels or settings.max_pixels) and not self.takes_pixel_limits:
            return [f"{self.name} takes no limits on pixels. Unset model.min_pixels and model.max_pixels."]
        return []

    def box_coordinates(self, folder: Path, settings: ModelSettings) -> dict[str, Any]:
        """Return the `rewards.iou` keys for the coordinates that this model learnt to answer in, if any."""
        return {"responses": self.box_scale} if self.box_scale else {}

    def processor_files(self) -> dict[str, Config]:
        """Return the JSON files that a model made from this config alone needs for its images, by name."""
        return {}

    def check_processor_files(self, folder: Path) -> None:  # noqa: B027
        """Refuse a folder whose image processor does not fit the model."""

    # transformers and vLLM

    @cached_property
    def config(self) -> Any:
        """transformers' own config object."""
        parser = resolve_name(f"transformers:{self.config_class}")
        # transformers writes infinity as {"__float__": "Infinity"}, and undoes that only in reading a file.
        return parser.from_dict(parser._decode_special_floats(self.portable_config()))

    def load_reference(self, folder: Path | None, dtype: torch.dtype, **options: Any) -> Any:
        """Load transformers' model, the independent route to our logprobs. None needs a `state_dict`."""
        model_class = resolve_name(f"transformers:{self.reference_class}")
        # With no folder and no config, it would ask the hub for a model called None.
        options = options if folder else {"config": deepcopy(self.config)} | options
        return model_class.from_pretrained(folder, dtype=dtype, **options)

    @property
    def vllm_caches_prefixes(self) -> bool:
        """Whether vLLM may have its prefix cache, which is off for layers that keep a state."""
        return not any(layer.vllm_cache_bytes(1, 1)[1] for layer in self.language.kinds)

    def engine_options(self, folder: Path, settings: ModelSettings) -> dict[str, Any]:
        """Return the arguments that vLLM needs to compute what the trainer does."""
        # The default is the model's dtype for some architecture labels, and a bf16 state drifts.
        with_states = {"mamba_ssm_cache_dtype": "float32", "enable_prefix_caching": False}
        return {} if self.vllm_caches_prefixes else with_states

    def suits_vllm(self, tensor_names: Collection[str]) -> bool:
        """Whether vLLM loads a folder with this config and these tensors as we would convert it."""
        if self.has_tied_head and self.names.head in tensor_names:
            return False  # only its values say whether it is still tied
        # Only a tensor for each expert is sure to be read rightly.
        is_stacked = any(EXPERT in renamed(name, self.native_renames()) for name in tensor_names)
        return not (is_stacked or self.source_config.keys() & {"auto_map", QUANTISATION_KEY})

    # Tensors

    def native_renames(self) -> Renames:
        """Return the renames from transformers' in-memory names, which some saves keep, to hub names."""
        return ()

    def unused_tensors(self) -> list[HubTensor]:
        """Return the hub tensors that the config calls for but no image or text touches."""
        return []

    def check_optional_tensor(self, name: str, tensor: torch.Tensor) -> None:  # noqa: B027
        """Refuse an optional tensor whose value would matter."""

    def bridge_tensors(self, stored_keys: set[str]) -> list[HubTensor]:
        """Return where a Megatron-Bridge checkpoint with these keys keeps each hub tensor."""
        raise UserError(
            f"Megatron-Bridge checkpoints of {self.name} cannot be read. Convert its Hugging Face export."
        )

    @cached_property
    def language_tensors(self) -> list[HubTensor]:
        return self.language.hub_tensors()

    @cached_property
    def largest_tensor_size(self) -> int:
        return max(math.prod(tensor.shape) for tensor in self.language_tensors)

    @cached_property
    def model_tensors(self) -> list[HubTensor]:
        """Every hub tensor that the forward pass reads, and where our checkpoints keep it."""
        import torch

        with torch.device("meta"):
            vision = self.build_vision()
        return self.language_tensors + (vision.hub_tensors() if vision else [])

    def locate(self, name: str, shape: Shape) -> HubTensor:
        """Return where our checkpoints keep a hub tensor. One that the model never reads keeps its name."""
        return self._model_tensors_by_name.get(name) or whole_tensor(name, shape, "unused")

    @cached_property
    def _model_tensors_by_name(self) -> dict[str, HubTensor]:
        return {tensor.name: tensor for tensor in self.model_tensors}


def text_config(config: Any) -> Config:
    """Return the language model's part of a config, which for a text model is all of it."""
    return config.get("llm_config") or config.get("text_config") or config


def require_settings(config: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """Refuse a config that turns on something our layers do not compute. Each value is also the default."""
    for key, value in supported.items():
        if (found := config.get(key, value)) != value:
            raise UserError(
                f"The model's config.json sets {key} to {found!r}, and only {value!r} is supported. "
                "Choose a checkpoint of a supported architecture."
            )

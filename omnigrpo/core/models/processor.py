"""From an example to the prompt that trainer, rollout and evaluation all see, and from ids back to text."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from omnigrpo.core.data.example import Example
from omnigrpo.core.data.images import decode_image
from omnigrpo.core.errors import UserError
from omnigrpo.core.groups import Media, Prompt
from omnigrpo.core.models.registry import load_family
from omnigrpo.core.recipes.model import ModelSettings

type Size = tuple[int, int]  # width, height


class Processor:
    def __init__(self, folder: Path, settings: ModelSettings) -> None:
        self.family = load_family(folder)
        self.context = settings.context
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self._template = _chat_template(folder, self._tokenizer.chat_template)
        self._images = self.family.image_processing(folder, settings)
        self._placeholder_ids = lru_cache(maxsize=4096)(self._tokenize_placeholder)
        known = self._tokenizer.get_added_vocab()
        reserved = self._images.reserved_tokens if self._images else ()
        self.reserved_tokens = tuple(token for token in reserved if token in known)
        self.banned_token_ids = tuple(known[token] for token in self.reserved_tokens)
        self.stop_token_ids = _stop_token_ids(folder, self._tokenizer.eos_token_id)
        self.opens_thinking = self._render("?").rstrip().endswith("<think>")

    def encode(self, example: Example) -> Prompt:
        images = [decode_image(file.data) for file in example.images]
        text = self._render(example.question)
        token_ids = self._expand(self.tokenize(text), [image.size for image in images])
        media = []
        for file, image in zip(example.images, images, strict=True):
            assert self._images
            features = self._placeholder_ids(image.size).count(self._images.image_token_id)
            media.append(Media(file.key, image, self._images.pixels(image), features))
        return Prompt(example.id, tuple(token_ids), tuple(media), text)

    def prompt_length(self, question: str, image_sizes: Sequence[Size]) -> int:
        """The length that `encode` would give, without touching a pixel."""
        return len(self._expand(self.tokenize(self._render(question)), image_sizes))

    def is_resized_by_vllm(self, size: Size) -> bool:
        """Whether vLLM would give an image other tokens than `encode` does, as the context is short."""
        return self._images is not None and self._images.is_resized_by_vllm(*size, self.context)

    def tokenize(self, text: str) -> list[int]:
        # The chat template writes any special tokens itself.
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        # Special tokens stay: `</think>` is one in some vocabularies, and rewards look for it.
        kept = [token for token in token_ids if token not in self.stop_token_ids]
        return self._tokenizer.backend_tokenizer.decode(kept, skip_special_tokens=False)

    def _render(self, question: str) -> str:
        content = self._images.message_content(question) if self._images else question
        return self._tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self._template,
            add_generation_prompt=True,
            tokenize=False,
        )

    def _expand(self, token_ids: list[int], sizes: Sequence[Size]) -> list[int]:
        if not self._images:
            if sizes:
                raise UserError(f"{self.family.name} takes no images. Use text-only rows or a vision model.")
            return token_ids
        image_token = self._images.image_token_id
        if (slots := token_ids.count(image_token)) != len(sizes):
            raise UserError(f"A prompt has {slots} image placeholders for {len(sizes)} images. Match them.")
        placeholders = (self._placeholder_ids(tuple(size)) for size in sizes)
        return [i for token in token_ids for i in (next(placeholders) if token == image_token else [token])]

    def _tokenize_placeholder(self, size: Size) -> list[int]:
        assert self._images
        return self.tokenize(self._images.placeholder(*size))


def _chat_template(folder: Path, tokenizer_template: str | None) -> str:
    """The processor's template, where it has one of its own, or else the tokenizer's."""
    if (own := folder / "chat_template.json").exists() and not (folder / "chat_template.jinja").exists():
        return json.loads(own.read_bytes())["chat_template"]
    if not tokenizer_template:
        raise UserError(f"{folder} has no chat template. Use an instruct model, or add chat_template.jinja.")
    return tokenizer_template


def _stop_token_ids(folder: Path, tokenizer_eos: int | None) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    configured = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    ids = [tokenizer_eos, *(configured if isinstance(configured, list) else [configured])]
    return tuple(sorted({token for token in ids if token is not None}))

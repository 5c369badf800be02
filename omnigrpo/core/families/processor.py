"""Turns an example into the prompt that trainer, rollouts and evaluation all see, and ids into text."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import cycle, filterfalse, pairwise
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example, Turn
from omnigrpo.core.families.processor_files import chat_template, configured_stops
from omnigrpo.core.families.registry import load_family
from omnigrpo.core.groups import Media, Prompt, opens_thinking
from omnigrpo.core.images import decode_image
from omnigrpo.core.recipes.model import ModelSettings

type Size = tuple[int, int]  # width, height

_REPLY = "A reply that no template has in it."
_THINK_TAGS = ("<think>", "</think>")


class ChatTemplateError(UserError):
    pass


class Processor:
    def __init__(self, folder: Path, settings: ModelSettings) -> None:
        self.family = load_family(folder)
        self.context = settings.context
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        # tokenizer.json keeps these from the last call before it was saved.
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.backend_tokenizer.no_padding()
        if problems := self.family.settings_problems(settings):
            raise UserError(problems[0])
        self._template = chat_template(folder, settings)
        self.images = self.family.image_processing(folder, settings)
        self._placeholder_ids = lru_cache(maxsize=4096)(self._tokenize_placeholder)
        known = self._tokenizer.get_added_vocab()
        reserved = self.images.reserved_tokens if self.images else ()
        self.reserved_tokens = tuple(token for token in reserved if token in known)
        self.banned_token_ids = tuple(known[token] for token in self.reserved_tokens)
        stops = configured_stops(folder) | {self._tokenizer.eos_token_id, self._end_of_turn()}
        self.stop_token_ids = tuple(sorted(token for token in stops if token is not None))
        self.stop_tokens = {token: index for token, index in known.items() if index in stops}
        self.opens_thinking = self.opens_thinking_after(None)

    def opens_thinking_after(self, system: str | None) -> bool:
        return opens_thinking(self._render("?", [Turn("system", system)] if system else ()))

    def encode(self, example: Example) -> Prompt:
        images = [decode_image(file.data) for file in example.images]
        text = self._render(example.question, example.history)
        token_ids = self._expand(self.tokenize(text), [image.size for image in images])
        media = []
        for file, image in zip(example.images, images, strict=True):
            assert self.images
            features = self._placeholder_ids(image.size).count(self.images.image_token_id)
            media.append(Media(file.key, image, self.images.pixels(image), features))
        return Prompt(
            example.id, tuple(token_ids), tuple(media), text, self.family.positions(token_ids, media)
        )

    def encode_response(self, prompt: Prompt, text: str) -> tuple[int, ...]:
        """Return the ids with which the model would say `text` after the prompt, and then end its turn.

        A control token in the text is spelt out, so that it shows no image and ends no turn.
        """
        stop, lead = self._reply_stop, self._reply_lead
        if "</think>" in text:  # the template's own, empty think block would be a second one
            lead = lead.partition("<think>")[0]
        stop_text = self.decode([stop], with_stops=True)
        text, token_ids = text.removesuffix(stop_text).rstrip(), list[int]()
        controls = "|".join(map(re.escape, self._control_tokens))
        for header, part in self.family.response_parts(text) or [("", lead + text)]:
            token_ids += self.tokenize(header)
            cuts = [0, *(found.start() + 1 for found in re.finditer(f"(?={controls})", part)), len(part)]
            for start, end in pairwise(cuts):
                befores = [stop_text] if start or header else [prompt.text, stop_text]
                token_ids += self._tokenize_after(befores, part[start:end])
        return (*token_ids, stop)

    def has_stray_controls(self, text: str, token_ids: Sequence[int]) -> bool:
        """Whether an encoded response has a control token besides its parts' headers and its last."""
        headers = self.tokenize("".join(header for header, _ in self.family.response_parts(text) or ()))
        is_control = self.control_token_ids.__contains__
        return [*filter(is_control, token_ids[:-1])] != [*filter(is_control, headers)]

    @cached_property
    def control_token_ids(self) -> frozenset[int]:
        """The tokens that place an image, or that begin or end a turn."""
        added = self._tokenizer.added_tokens_decoder
        in_chats = {*self.tokenize(self._exchange()), self._tokenizer.bos_token_id} & added.keys()
        framing = {it for it in in_chats if added[it].content.strip() not in ("", *_THINK_TAGS)}
        return frozenset({*framing, *self.banned_token_ids, *self.stop_token_ids})

    def prompt_length(self, question: str, image_sizes: Sequence[Size], history: Sequence[Turn] = ()) -> int:
        """Return the length that `encode` would give, without touching a pixel."""
        return len(self._expand(self.tokenize(self._render(question, history)), image_sizes))

    def is_resized_by_vllm(self, size: Size) -> bool:
        """Whether vLLM would give an image other tokens than `encode` does, as the context is short."""
        return self.images is not None and self.images.is_resized_by_vllm(*size, self.context)

    def tokenize(self, text: str) -> list[int]:
        # The chat template writes any special tokens itself.
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Sequence[int], with_stops: bool = False) -> str:
        return self.decode_all([token_ids], with_stops)[0]

    def decode_all(self, sequences: Sequence[Sequence[int]], with_stops: bool = False) -> list[str]:
        """Decode side by side, while other threads run. With its stops, a text is just as it was written."""
        is_stop = frozenset(() if with_stops else self.stop_token_ids).__contains__
        kept = [list(filterfalse(is_stop, token_ids)) for token_ids in sequences]
        # Special tokens stay: `</think>` is one in some vocabularies, and rewards look for it.
        texts = self._tokenizer.backend_tokenizer.decode_batch(kept, skip_special_tokens=False)
        return texts if with_stops else [*map(self.family.read_response, texts)]

    def render_chat(self, contents: Sequence[Any]) -> str:
        """Apply the chat template to turns of the user and the assistant, who alternate."""
        roles = cycle(["user", "assistant"])
        return self._apply_template(list(zip(roles, contents, strict=False)))

    def _apply_template(self, turns: Sequence[tuple[str, Any]]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                add_generation_prompt=turns[-1][0] == "user",
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:
            raise ChatTemplateError(
                f"The model's chat template fails: {error}. Mend it, or use the base model's."
            ) from None

    def _render(self, question: str, history: Sequence[Turn] = ()) -> str:
        if history and history[0].role == "system" and not self._shows_system:
            raise ChatTemplateError(
                "The model's chat template leaves system messages out. Use prompt.template."
            )
        turns = [(role, self._content(text)) for role, text in (*history, ("user", question))]
        return self._apply_template(turns)

    @cached_property
    def _shows_system(self) -> bool:
        return _REPLY in self._apply_template(
            [("system", self._content(_REPLY)), ("user", self._content("?"))]
        )

    def _content(self, text: str) -> Any:
        return self.images.message_content(text) if self.images else text

    def _end_of_turn(self) -> int | None:
        """Return the added token that the template puts straight after a reply, if there is one."""
        after = self.tokenize(self._exchange().partition(_REPLY)[2].lstrip())
        return after[0] if after and after[0] in self._tokenizer.added_tokens_decoder else None

    def _exchange(self) -> str:
        return self.render_chat([self._content("?"), self._content(_REPLY)])

    @cached_property
    def _reply_lead(self) -> str:
        """What the template writes between a prompt and its reply, such as a space."""
        prompt, before_reply = self._render("?"), self._exchange().partition(_REPLY)[0]
        continues = before_reply.startswith(prompt) and not opens_thinking(prompt)
        return before_reply.removeprefix(prompt) if continues else ""

    @cached_property
    def _reply_stop(self) -> int:
        for token in (self._end_of_turn(), self._tokenizer.eos_token_id, *self.stop_token_ids):
            if token is not None:
                return token
        raise UserError("The model has no token that ends a reply. Set eos_token in tokenizer_config.json.")

    @cached_property
    def _control_tokens(self) -> list[str]:
        return [self.decode([token], with_stops=True) for token in sorted(self.control_token_ids)]

    def _tokenize_after(self, befores: Sequence[str], text: str) -> list[int]:
        """Tokenize a continuation of the first of `befores` whose own tokens it leaves as they are.

        Alone, a text may get a leading space. After a prompt, it may merge with the prompt's last token.
        """
        for before in befores:
            own, joined = self.tokenize(before), self.tokenize(before + text)
            if joined[: len(own)] == own:
                return joined[len(own) :]
        return self.tokenize(text)

    def _expand(self, token_ids: list[int], sizes: Sequence[Size]) -> list[int]:
        if not self.images:
            if sizes:
                raise UserError(f"{self.family.name} takes no images. Use text-only rows or a vision model.")
            return token_ids
        image_token = self.images.image_token_id
        if (slots := token_ids.count(image_token)) != len(sizes):
            raise UserError(f"A prompt has {slots} image placeholders for {len(sizes)} images. Match them.")
        placeholders = (self._placeholder_ids(tuple(size)) for size in sizes)
        return [i for token in token_ids for i in (next(placeholders) if token == image_token else [token])]

    def _tokenize_placeholder(self, size: Size) -> list[int]:
        assert self.images
        return self.tokenize(self.images.placeholder(*size))

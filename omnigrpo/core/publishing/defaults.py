"""Rewrites a model's config files, so that transformers and vLLM by default prompt it as omnigrpo does."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER
from omnigrpo.core.families import processor_files as files
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.model import ModelSettings

# These settings change even a greedy answer, and evaluation never uses them.
_DECODING_RULES = ("repetition_penalty", "no_repeat_ngram_size", "num_beams")


def write_defaults(folder: Path, settings: ModelSettings) -> None:
    for name, text in changed_files(folder, settings).items():
        (folder / name).write_text(text, encoding="utf-8")


def changed_files(folder: Path, settings: ModelSettings) -> dict[str, str]:
    """Return the new text of each file that must change. None of it alters omnigrpo's own prompts."""
    processor = Processor(folder, settings)
    changed = _whole_prompts(folder) | _stops(folder, processor)
    if processor.images:
        changed |= _image_settings(folder, processor)
    template = _preamble(processor) + files.chat_template(folder, settings)
    if template != files.chat_template(folder):
        changed[files.TEMPLATE] = template
        if (folder / files.OLDER_TEMPLATE).exists():  # processors read it first
            changed[files.OLDER_TEMPLATE] = files.as_json({"chat_template": template})
    return changed


def _whole_prompts(folder: Path) -> dict[str, str]:
    """Remove saved truncation and padding settings, with which transformers would cut a prompt short."""
    changed = {}
    if files.cuts_or_pads(folder):
        tokenizer = files.optional_json(folder / files.TOKENIZER)
        changed[files.TOKENIZER] = files.as_json(tokenizer | dict.fromkeys(files.BATCHING))
    config = files.optional_json(folder / files.TOKENIZER_CONFIG)
    if (kept := _without(config, ("max_length", *files.BATCHING))) != config:
        changed[files.TOKENIZER_CONFIG] = files.as_json(kept)
    return changed


def _stops(folder: Path, processor: Processor) -> dict[str, str]:
    config = files.generation_config(folder)
    wanted = _without(config, _DECODING_RULES)
    if files.configured_stops(folder) != set(processor.stop_token_ids):
        wanted["eos_token_id"] = list(processor.stop_token_ids)
    if wanted == config:
        return {}
    wanted.pop("_from_model_config", None)  # it lets config.json's values replace these
    return {files.GENERATION_CONFIG: files.as_json(wanted)}


def _image_settings(folder: Path, processor: Processor) -> dict[str, str]:
    assert processor.images
    stored, settings = files.image_config(folder), processor.images.settings
    if stored and stored | settings == stored:
        return {}
    found = {
        name: files.optional_json(folder / name) for name in (files.PROCESSOR_CONFIG, files.IMAGE_CONFIG)
    }
    changed = {}
    for name, config in (found if stored else processor.family.processor_files()).items():
        if part := config if name == files.IMAGE_CONFIG else config.get("image_processor"):
            part.update(settings)
            changed[name] = files.as_json(config)
    return changed


def _preamble(processor: Processor) -> str:
    """Return what makes the chat template join a client's image and text as they were joined in training."""
    if not processor.images:
        return ""
    ours = processor.render_chat([processor.images.message_content(f"{IMAGE_PLACEHOLDER}How many?")])
    try:
        theirs = processor.render_chat([[{"type": "image"}, {"type": "text", "text": "How many?"}]])
    except UserError:  # the template takes only strings
        theirs = None
    return "" if theirs == ours else processor.images.template_preamble


def _without(config: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}

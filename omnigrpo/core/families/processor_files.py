"""Reads and checks a model's tokenizer, template and processor files as transformers would, with no torch."""

import json
from pathlib import Path
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family, text_config
from omnigrpo.core.hub.folder import metadata_files, read_json
from omnigrpo.core.recipes.model import ModelSettings

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
OLDER_TEMPLATE = "chat_template.json"
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_CONFIG = "preprocessor_config.json"
GENERATION_CONFIG = "generation_config.json"
_SWITCHES = {"thinking": "enable_thinking", "reasoning_effort": "reasoning_effort"}  # by key of `model`
BATCHING = ("truncation", "padding")  # a tokenizer is saved with those of its last call
REMEDY = "Copy it from the model that this one was made from, or save the processor into this folder."


def check_processor_files(folder: Path, family: Family) -> None:
    """Refuse a folder from which transformers would load no processor, or one that does not fit the model."""
    for file in metadata_files(folder):
        if file.suffix == ".json":
            read_json(file)
    if not (folder / TOKENIZER).is_file():
        raise UserError(f"{folder} lacks {TOKENIZER}. {REMEDY}")
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} has an adapter_config.json, and its adapter would be left out. "
            "Merge the adapter into the weights, or take it out of the folder."
        )
    family.check_processor_files(folder)


def image_config(folder: Path) -> dict[str, Any] | None:
    """Return the image processor's settings. Those inside the processor's file come first."""
    nested = optional_json(folder / PROCESSOR_CONFIG).get("image_processor")
    return nested or optional_json(folder / IMAGE_CONFIG) or None


def chat_template(folder: Path, settings: ModelSettings | None = None) -> str:
    """Return the processor's template, where it has one of its own, or else the tokenizer's.

    The settings for thinking become the defaults of the template's own switches.
    """
    if (file := folder / TEMPLATE).exists():
        try:
            template = file.read_text(encoding="utf-8")
        except UnicodeError as error:
            raise UserError(f"Cannot read {file}: {error}. Save it as UTF-8.") from None
    else:
        holder = OLDER_TEMPLATE if (folder / OLDER_TEMPLATE).exists() else TOKENIZER_CONFIG
        template = optional_json(folder / holder).get("chat_template", "")
    if isinstance(template, list):  # several, by name
        template = next((it["template"] for it in template if it["name"] == "default"), "")
    if not template:
        raise UserError(f"{folder} has no chat template. Use an instruct model, or add {TEMPLATE}.")
    defaults = ""
    for key, switch in _SWITCHES.items():
        if (value := getattr(settings, key, None)) is None:
            continue
        if switch not in template:
            raise UserError(f"The model's chat template has no {switch} switch. Unset model.{key}.")
        defaults += f"{{%- set {switch} = {switch} | default({json.dumps(value)}) %}}"
    return template if template.startswith(defaults) else defaults + template


def generation_config(folder: Path) -> dict[str, Any]:
    """Return the defaults of transformers' `generate`. Without their file, it takes config.json's ids."""
    if (folder / GENERATION_CONFIG).exists():
        return read_json(folder / GENERATION_CONFIG)
    config, keys = read_json(folder / "config.json"), ("bos_token_id", "eos_token_id", "pad_token_id")
    return {key: it[key] for it in (text_config(config), config) for key in keys if it.get(key) is not None}


def configured_stops(folder: Path) -> set[int]:
    ids = generation_config(folder).get("eos_token_id")
    return {token for token in (ids if isinstance(ids, list) else [ids]) if token is not None}


def cuts_or_pads(folder: Path) -> bool:
    return any(map(optional_json(folder / TOKENIZER).get, BATCHING))


def optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def as_json(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2, ensure_ascii=False) + "\n"

"""Finds a config.json's family. A family that is listed here is in every test over families."""

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Config, Family

FAMILIES: list[type[Family]] = [
    resolve_name(f"omnigrpo.core.families.{name}")
    for name in (
        "omni.family:Omni",
        "nemotron_h.family:NemotronH",
        "smolvlm.family:SmolVLM",
        "smolvlm.family:SmolVLM2",
        "qwen3.family:Qwen3",
        "qwen3_moe.family:Qwen3Moe",
        "qwen2_5_vl.family:Qwen25Vl",
        "qwen3_vl.family:Qwen3Vl",
        "qwen3_vl.family:Qwen3VlMoe",
        "qwen3_5.family:Qwen35",
        "qwen3_5.family:Qwen35Moe",
        "gpt_oss.family:GptOss",
        "deepseek_v3.family:DeepSeekV3",
    )
]
RANDOM_PREFIX = "random:"
_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
_RANDOM_CONFIGS = {name: config for family in FAMILIES for name, config in family.random_configs.items()}


def read_config(folder: Path) -> Config:
    """Return the folder's config.json, if it is of a supported family."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Give a complete Hugging Face model folder.") from None
    _family_class(config, path)
    return config


def family_of(config: Mapping[str, Any]) -> Family:
    """Return the family bound to this config, once its sizes and settings have been checked."""
    try:
        family = _family_class(config, "The model's config.json")(config)
        _ = family.language, family.tower
    except UserError:
        raise
    except Exception as error:  # transformers has errors of its own for a wrong value
        raise UserError(
            f"The model's config.json does not give its sizes ({type(error).__name__}: {error}). "
            "Use the config that came with the weights."
        ) from None
    return family


def load_family(folder: Path) -> Family:
    return family_of(read_config(folder))


def prompt_version(folder: Path) -> int:
    """Return the version of the form that we give this model's prompts. Keys leave the first unnamed."""
    return _family_class(read_config(folder), folder).prompt_version


def random_config(name: str) -> Config:
    """Return the config of a `random:` model: a real architecture, for rehearsals, tests and benchmarks."""
    if name not in _RANDOM_CONFIGS:
        known = ", ".join(RANDOM_PREFIX + known for known in _RANDOM_CONFIGS)
        raise UserError(f"There is no {RANDOM_PREFIX}{name}. Choose one of {known}.")
    return deepcopy(_RANDOM_CONFIGS[name])


def _family_class(config: Any, where: object) -> type[Family]:
    model_type = config.get("model_type") if isinstance(config, Mapping) else None
    if not isinstance(model_type, str) or model_type not in _BY_MODEL_TYPE:
        known = ", ".join(f"{family.name} ({family.model_types[0]})" for family in FAMILIES)
        raise UserError(f"{where} has model_type {model_type!r}, which is not supported. Use one of {known}.")
    return _BY_MODEL_TYPE[model_type]

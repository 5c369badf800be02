"""From a config.json to its family. Looking a family up loads no torch; building one does."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.hub.folder import WEIGHTS_KEY

_OMNI = "omnigrpo.core.families.omni.family:Omni"
_FAMILY_BY_MODEL_TYPE = {
    "idefics3": "omnigrpo.core.families.smolvlm.family:SmolVLM",
    "nemotron_h": "omnigrpo.core.families.nemotron_h.family:NemotronH",
    "nemotron_h_omni": _OMNI,
    "NemotronH_Nano_Omni_Reasoning_V3": _OMNI,
    "NemotronH_Nano_VL_V2": _OMNI,
}
# Raise one when a change alters that family's prompts, so that results made with the old are not reused.
_PROMPT_VERSIONS = {_OMNI: 2}


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, if it is of a supported family."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Give a complete Hugging Face model folder.") from None
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if model_type not in _FAMILY_BY_MODEL_TYPE:
        raise UserError(
            f"{path} has model_type {model_type!r}, which is not supported. "
            "Use a SmolVLM (idefics3), Nemotron Omni or Nemotron-H checkpoint."
        )
    return config


def prompt_version(folder: Path) -> int:
    """Return the version of the form that we give this model's prompts. Keys leave the first unnamed."""
    return _PROMPT_VERSIONS.get(_FAMILY_BY_MODEL_TYPE[read_config(folder)["model_type"]], 1)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config, which for a text model is all of it."""
    return config.get("llm_config") or config.get("text_config") or config


def suits_vllm(config: dict[str, Any], tensor_names: Collection[str]) -> bool:
    """vLLM needs Omni's config in our portable form, and silently skips its tensors under native names."""
    is_omni = _FAMILY_BY_MODEL_TYPE[config["model_type"]] == _OMNI
    is_tied = (text_config(config) if is_omni else config).get("tie_word_embeddings")
    if is_tied and any(name.endswith("lm_head.weight") for name in tensor_names):
        return False  # only its values say whether it is still tied
    if not is_omni:
        return "auto_map" not in config
    unreadable = ("multi_modal_projector.",) + (() if WEIGHTS_KEY in config else ("sound_",))
    return "attribute_map" in config and not any(name.startswith(unreadable) for name in tensor_names)


def family_of(config: Mapping[str, Any]) -> Family:
    return resolve_name(_FAMILY_BY_MODEL_TYPE[config["model_type"]])(config)


def load_family(folder: Path) -> Family:
    return family_of(read_config(folder))

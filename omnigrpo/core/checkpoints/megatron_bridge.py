"""Recognising a Megatron checkpoint that something else wrote, before any weights load."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from omnigrpo.core.checkpoints.torch_dist_index import INDEX_FILE, read_index
from omnigrpo.core.errors import UserError

_TRACKER = "latest_checkpointed_iteration.txt"
_CONTRACT_FIELD, _CANONICAL_CONTRACT = "nemotron_omni_contract", "expanded_sequence_v1"
_LEGACY_PREFIX = "llava_model."
_RELEASED_OMNI = "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16"


def find_iteration(folder: Path) -> Path | None:
    """The `torch_dist` folder that `folder` is or points to; None if it is no Megatron checkpoint."""
    if (folder / INDEX_FILE).exists() or (folder / "run_config.yaml").exists():
        return folder
    if not (folder / _TRACKER).exists():
        return max(folder.glob("iter_[0-9]*"), default=None)
    latest = (folder / _TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
    iteration = folder / (f"iter_{int(latest):07}" if latest.isdecimal() else "release")
    if not iteration.is_dir():
        raise UserError(f"{folder / _TRACKER} names {latest!r}, which is not there. Give an iter_* folder.")
    return iteration


def refuse_legacy(iteration: Path, hf_model: str | None) -> None:
    if sign := _legacy_contract(iteration) or _legacy_keys(iteration):
        source = shlex.quote(hf_model or _RELEASED_OMNI)
        raise UserError(
            f"{iteration} has the legacy LLaVA layout ({sign}). Its model expands image placeholders and "
            "places positions differently, so renaming its tensors would not make it right. Reconvert "
            f"from the Hugging Face weights: omnigrpo convert {source} --out DIR"
        )


def _legacy_keys(iteration: Path) -> str | None:
    if any(key.startswith(_LEGACY_PREFIX) for key in read_index(iteration)):
        return f"its keys start with {_LEGACY_PREFIX}"
    return None


def _legacy_contract(iteration: Path) -> str | None:
    model = _saved_model_config(iteration / "run_config.yaml")
    contract = model.get(_CONTRACT_FIELD)
    if contract == _CANONICAL_CONTRACT:
        return None
    if contract is not None:
        return f"{_CONTRACT_FIELD} is {contract or 'null'}, not {_CANONICAL_CONTRACT}"
    # Providers write the field unless they predate it. The newer config classes never do.
    target = str(model.get("_target_", ""))
    if "Omni" in target and target.endswith("Provider"):
        return f"run_config.yaml has no {_CONTRACT_FIELD}"
    return None


def _saved_model_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        # BaseLoader builds only strings, lists and dicts, whatever tags the file holds.
        saved = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"Cannot read {path}: {error}. Copy the checkpoint again.") from None
    model = saved.get("model", saved) if isinstance(saved, dict) else None
    return model if isinstance(model, dict) else {}

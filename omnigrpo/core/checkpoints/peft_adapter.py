"""Writes a LoRA checkpoint's adapters as PEFT saves them, under the names of transformers' own modules."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from einops import rearrange
from safetensors.torch import save
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.families.adapters import AdaptedLinear, Adapters
from omnigrpo.core.families.family import Family
from omnigrpo.core.hub.renames import EXPERT, UNSTACK_EXPERTS, hub_names, renamed
from omnigrpo.core.hub.tensors import Interleave, StoredTensors, whole_region

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FUSED = "experts.gate_up_proj"


def write_peft_adapter(checkpoint: Checkpoint, out: Path) -> None:
    assert checkpoint.lora
    lora, settings = checkpoint.lora, checkpoint.lora.settings
    adapted = list(_adapted_parameters(checkpoint.family, Adapters(checkpoint.family, settings)))
    modules = [name.removesuffix(".weight") for name, _ in adapted if name.endswith(".weight")]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": lora.model,
        "revision": lora.revision,
        "r": settings.rank,
        "lora_alpha": settings.scale * settings.rank,
        # A pattern, as PEFT shortens a long list to suffixes, which it may then take for experts' names.
        "target_modules": "|".join(map(re.escape, modules)) or [],
        "target_parameters": [name for name, _ in adapted if not name.endswith(".weight")] or None,
    }
    if any(name.endswith(_FUSED) for name, _ in adapted):
        # Beside a dense MLP's adapters, PEFT would take these for two that it must join, and double the rank.
        config |= {"rank_pattern": {_FUSED: settings.rank}, "alpha_pattern": {_FUSED: config["lora_alpha"]}}
    out.mkdir(parents=True, exist_ok=True)
    (out / CONFIG).write_text(json.dumps(config, indent=2))
    tensors = dict(_peft_tensors(adapted, TorchDistReader(checkpoint.folder), checkpoint.family))
    (out / WEIGHTS).write_bytes(save(tensors, metadata={"format": "pt"}))


def _adapted_parameters(family: Family, adapters: Adapters) -> Iterator[tuple[str, AdaptedLinear]]:
    """Yield the name of each adapted parameter of transformers' model, with the first layer in it."""
    by_hub_name: dict[str, deque[AdaptedLinear]] = defaultdict(deque)  # a tower's q, k and v share one
    for linear in adapters.linears:
        by_hub_name[linear.hub_name].append(linear)
    with torch.device("meta"):
        model = resolve_name(f"transformers:{family.reference_class}")(family.config)
    for name, _ in model.named_parameters():
        first = hub_names(renamed(name, (*family.native_renames(), *UNSTACK_EXPERTS)))[0].replace(EXPERT, "0")
        if by_hub_name[first]:
            yield name, by_hub_name[first].popleft()


def _peft_tensors(
    adapted: Sequence[tuple[str, AdaptedLinear]], stored: StoredTensors, family: Family
) -> Iterator[tuple[str, Tensor]]:
    modules = [name.rpartition(".")[0] for name, _ in adapted]
    interleaved = {it.name for it in family.language_tensors if Interleave(axis=1) in it.transforms}
    for index, (module, (name, linear)) in enumerate(zip(modules, adapted, strict=True)):
        if name.endswith(".weight"):
            a, b = stored.read(linear.a), torch.cat([stored.read(region) for region in linear.b])
        else:  # all of a layer's experts
            a, b = (stored.read(whole_region(it.key, it.stored_shape)) for it in (linear.a, linear.b[0]))
            b = Interleave(axis=1).to_hub(b) if name in interleaved else b
            a, b = a.flatten(0, 1), rearrange(b, "experts outputs rank -> outputs (rank experts)")
        # PEFT wraps a module once for each of its parameters, so the earlier ones lie deeper.
        prefix = f"base_model.model.{module}" + ".base_layer" * modules[index + 1 :].count(module)
        yield f"{prefix}.lora_A.weight", a.contiguous()
        yield f"{prefix}.lora_B.weight", b.contiguous()

"""Hugging Face folders of seeded random weights, with a byte-level tokenizer."""

import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.hub.folder import write_weights
from omnigrpo.core.hub.tensors import HubTensor, Transpose
from omnigrpo.core.parallel import bounded_map
from omnigrpo.core.seeds import derive_seed

_ZERO_CENTRED = re.compile(r"(?<!attn\.)norm\.weight$")  # all but the delta net's own


class RandomCheckpoint(Checkpoint):
    """A random model that is stored nowhere: a LoRA trainer makes the weights on its own device."""

    def __init__(self, metadata_folder: Path) -> None:
        self.folder = self.metadata_folder = metadata_folder
        self.source_tensors = {}


def cached_random_model(name: str, version: str, with_weights: bool) -> Path:
    parent = cached_assets_path("omnigrpo", name, version)
    folder = parent / ("model" if with_weights else "metadata")
    with FileLock(parent / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                write_random_model(random_config(name), Path(scratch) / "new", with_weights).rename(folder)
    return folder


def write_random_model(config: Mapping[str, Any], out: Path, with_weights: bool = True) -> Path:
    family = family_of(config)
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(family.portable_config(), indent=2))
    _byte_tokenizer(family).save_pretrained(out)
    for file_name, settings in family.processor_files().items():
        (out / file_name).write_text(json.dumps(settings, indent=2))
    if with_weights:
        with ThreadPoolExecutor() as pool:  # each tensor has its own generator, so the order is free
            make = partial(_random_tensor, family, 0, "cpu")
            write_weights(
                bounded_map(pool.submit, 64)(make, family.model_tensors + family.unused_tensors()), out
            )
    return out


def random_tensors(family: Family, seed: int = 0, device: str = "cpu") -> Iterator[tuple[str, torch.Tensor]]:
    """bf16 hub tensors at a scale that keeps activations near 1. None is constant, so a mix-up shows."""
    for tensor in family.model_tensors + family.unused_tensors():
        yield _random_tensor(family, seed, device, tensor)


def _random_tensor(family: Family, seed: int, device: str, tensor: HubTensor) -> tuple[str, torch.Tensor]:
    generator = torch.Generator(device).manual_seed(derive_seed(seed, tensor.name))
    noise = torch.randn(tensor.shape, generator=generator, device=device)
    mean, spread = _distribution(tensor, family)
    # The released checkpoints keep the router's bias in fp32.
    dtype = torch.float32 if tensor.name.endswith("correction_bias") else torch.bfloat16
    return tensor.name, noise.mul_(spread).add_(mean).to(dtype)


def _distribution(tensor: HubTensor, family: Family) -> tuple[float, float]:
    if tensor.name == family.names.embedding:
        # As a head, a table of ones would make the last token all but certain to come again.
        return 0.0, tensor.shape[1] ** -0.5 if family.has_tied_head else 1.0
    if tensor.name.endswith("dt_bias"):
        return -4.0, 0.5
    if tensor.name.endswith(("_proj_bias", "router.bias")):
        return 0.0, 0.2
    if len(tensor.shape) > 1:
        fan_in = math.prod(tensor.shape[1:]) if tensor.name.endswith("weight") else tensor.shape[-1]
        fan_in = tensor.shape[-2] if Transpose() in tensor.transforms else fan_in
        return 0.0, fan_in**-0.5
    if family.zero_centred_norms and tensor.part == "language_model" and _ZERO_CENTRED.search(tensor.name):
        return 0.0, 0.1
    return (0.0, 0.02) if tensor.name.endswith("bias") else (1.0, 0.1)


def _byte_tokenizer(family: Family) -> PreTrainedTokenizerFast:
    special = family.special_tokens
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=special[0],
        bos_token=special[1],
        eos_token=special[2],
        chat_template=family.chat_template,
    )

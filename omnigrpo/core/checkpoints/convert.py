"""Converts any supported source to our checkpoint, and exports that again, one hub tensor at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint, SourceTensor, finish_checkpoint
from omnigrpo.core.checkpoints.peft_adapter import write_peft_adapter
from omnigrpo.core.checkpoints.source import Layout, ModelSource
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index, write_regions
from omnigrpo.core.families.adapters import Adapters, MergedWeights
from omnigrpo.core.families.family import Family, text_config
from omnigrpo.core.families.registry import family_of, load_family
from omnigrpo.core.hub.folder import ADAPTER_FOLDER, HubWeights, copy_metadata, write_weights
from omnigrpo.core.hub.renames import RenamedWeights
from omnigrpo.core.hub.tensors import (
    HubTensor,
    NamedTensors,
    Region,
    StoredTensors,
    Transpose,
    require_tensors,
)


def hub_weights(weights: HubWeights, family: Family) -> RenamedWeights:
    """Return the tensors under their hub names, with a tied one only as the embedding."""
    named, names = RenamedWeights(weights, family.native_renames()), family.names
    if family.language.tied_head and names.head in named.shapes and not _has_own_head(named, family):
        named.move(names.head, names.embedding)
    for tensor in family.language_tensors:
        if Transpose() in tensor.transforms:
            named.turn_to(tensor.name, tensor.shape)
    return named


def untied_if_different(weights: HubWeights, family: Family) -> Family:
    """Untie a head that was saved with values of its own, as transformers and vLLM do."""
    named = RenamedWeights(weights, family.native_renames())
    if not (family.language.tied_head and _has_own_head(named, family)):
        return family
    config = family.portable_config()
    config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False
    return family_of(config)


def _has_own_head(named: RenamedWeights, family: Family) -> bool:
    both = (family.names.head, family.names.embedding)
    return all(name in named.shapes for name in both) and not torch.equal(*map(named.read, both))


def differing_tensors(first: HubWeights | RenamedWeights, second: HubWeights | RenamedWeights) -> list[str]:
    """Return the tensors that only one side has, or else those that differ in any bit."""

    def is_same(a: Tensor, b: Tensor) -> bool:
        bits = (tensor.reshape(-1).view(torch.uint8) for tensor in (a, b))
        return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*bits)

    unpaired = sorted(first.shapes.keys() ^ second.shapes.keys())
    return unpaired or [name for name in first.shapes if not is_same(first.read(name), second.read(name))]


def export(checkpoint: Path, out: Path) -> int:
    """Write a Hugging Face folder into `out`, and return the number of tensors in it.

    LoRA's adapters are merged into the weights, and also written for PEFT in a folder beside them.
    """
    opened = Checkpoint(checkpoint)
    copy_metadata(opened.metadata_folder, out)
    aside = [tensor for tensor in opened.tensors if tensor.name.startswith(opened.family.breaks_vllm)]
    rest = [tensor for tensor in opened.tensors if not tensor.name.startswith(opened.family.breaks_vllm)]
    write_weights(exported_tensors(opened, rest), out, exported_tensors(opened, aside))
    if opened.lora:
        write_peft_adapter(opened, out / ADAPTER_FOLDER)
    return len(opened.tensors)


def exported_tensors(
    checkpoint: Checkpoint, tensors: Sequence[HubTensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor under the source's name and in the source's dtype."""
    reader: StoredTensors = TorchDistReader(checkpoint.base.folder)
    if checkpoint.lora:
        adapters = Adapters(checkpoint.family, checkpoint.lora.settings)
        reader = MergedWeights(adapters, reader, TorchDistReader(checkpoint.folder))
    for tensor in tensors:
        dtype = getattr(torch, checkpoint.source_tensors[tensor.name].dtype)
        yield tensor.name, tensor.assemble(reader).to(dtype)


# A training run's own state, which Megatron saves among the weights.
_TRAINING_STATE = re.compile(r"(chained_\d+\.)?optimizer\..*|rng_state.*|rerun_state.*|.*\._extra_state.*")


def convert(source: ModelSource, out: Path) -> int:
    """Write our checkpoint into `out`, and return the number of hub tensors in it."""
    family = load_family(source.metadata_folder())
    if source.is_hugging_face:
        family = untied_if_different(HubWeights(source.weights_folder()), family)
    tensors = _READERS[source.layout](source.weights_folder(), family)
    listed: dict[str, SourceTensor] = {}
    write_index([write_regions(_stored_regions(tensors, family, listed), out)], out)
    finish_checkpoint(out, source.metadata_folder(), listed, family)
    return len(listed)


def _stored_regions(
    tensors: NamedTensors, family: Family, listed: dict[str, SourceTensor]
) -> Iterator[tuple[Region, Tensor]]:
    for name, tensor in tensors:
        family.check_optional_tensor(name, tensor)
        listed[name] = SourceTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        yield from family.locate(name, listed[name].shape).split(tensor)


def read_hub(folder: Path, family: Family) -> NamedTensors:
    weights = hub_weights(HubWeights(folder), family)
    expected = {tensor.name: tensor.shape for tensor in family.model_tensors + family.unused_tensors()}
    optional = re.compile(family.optional_tensors)
    expected |= {name: shape for name, shape in weights.shapes.items() if optional.fullmatch(name)}
    require_tensors(expected, weights.shapes, folder)
    return ((name, weights.read(name)) for name in expected)


def _read_bridge(folder: Path, family: Family) -> NamedTensors:
    reader = TorchDistReader(folder)
    found = {key: stored.shape for key, stored in reader.index.items() if not _TRAINING_STATE.fullmatch(key)}
    tensors = family.bridge_tensors(set(found))
    require_tensors({r.key: r.stored_shape for tensor in tensors for r in tensor.regions}, found, folder)
    return ((tensor.name, tensor.assemble(reader)) for tensor in tensors)


def _read_ours(folder: Path, family: Family) -> NamedTensors:
    checkpoint = Checkpoint(folder)
    return exported_tensors(checkpoint, checkpoint.tensors)


_READERS: dict[Layout, Callable[[Path, Family], NamedTensors]] = {
    "hub": read_hub,
    "bridge": _read_bridge,
    "omnigrpo": _read_ours,
}

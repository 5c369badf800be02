"""Converts any supported source to our checkpoint, and exports that again, one hub tensor at a time."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint, finish_checkpoint
from omnigrpo.core.checkpoints.peft_adapter import write_peft_adapter
from omnigrpo.core.checkpoints.pieces import Piece, split_names, write_piece
from omnigrpo.core.checkpoints.source import Layout, ModelSource
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index
from omnigrpo.core.families.adapters import Adapters, MergedWeights
from omnigrpo.core.families.family import Config, Family, text_config
from omnigrpo.core.families.registry import family_of, load_family
from omnigrpo.core.hub.folder import ADAPTER_FOLDER, HubWeights, copy_metadata, write_weights
from omnigrpo.core.hub.renames import RenamedWeights
from omnigrpo.core.hub.tensors import (
    HubTensor,
    NamedTensors,
    Shape,
    StoredTensors,
    Transpose,
    require_tensors,
)
from omnigrpo.core.parallel import ParallelMap
from omnigrpo.core.precision.bf16 import round_stochastically
from omnigrpo.core.seeds import derive_seed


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
    return _open_checkpoint(checkpoint).named(tensor.name for tensor in tensors)


@dataclass(frozen=True)
class HubReader:
    """Gives any one tensor of a source, dequantised and under its hub name."""

    shapes: Mapping[str, Shape]
    read: Callable[[str], Tensor]

    def named(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in names)


# A training run's own state, which Megatron saves among the weights.
_TRAINING_STATE = re.compile(r"(chained_\d+\.)?optimizer\..*|rng_state.*|rerun_state.*|.*\._extra_state.*")


def convert(
    source: ModelSource,
    out: Path,
    parallel_map: ParallelMap = map,
    on_progress: Callable[[int, int], None] | None = None,
    receipts: Path | None = None,
) -> int:
    """Write our checkpoint into `out`, and return the number of hub tensors in it.

    A model of several pieces is converted through `parallel_map`. A call after an interruption keeps the
    finished pieces. Their receipts are removed at the end, unless `receipts` names a folder for them.
    """
    family, weights = load_family(source.metadata_folder()), source.weights_folder()
    if source.is_hugging_face:
        family = untied_if_different(HubWeights(weights), family)
    reader, kept_in = open_source(source.layout, weights, family), receipts or out / "receipts"
    pieces = [
        Piece(number, names, source.identity, out, kept_in)
        for number, names in enumerate(split_names(reader.shapes))
    ]
    if len(pieces) == 1:
        written = [write_piece(lambda names: (family, reader.named(names)), pieces[0])]
    else:
        written, read = [], partial(_read_anew, source.layout, weights, dict(family.source_config))
        for receipt in parallel_map(partial(write_piece, read), pieces):
            written.append(receipt)
            if on_progress:
                on_progress(len(written), len(pieces))
    write_index((receipt.index for receipt in written), out)
    listed = {name: tensor for receipt in written for name, tensor in receipt.tensors.items()}
    finish_checkpoint(out, source.metadata_folder(), listed, family)
    if not receipts:
        shutil.rmtree(kept_in)
    return len(listed)


def _read_anew(
    layout: Layout, folder: Path, config: Config, names: Sequence[str]
) -> tuple[Family, NamedTensors]:
    """Open the source in a piece's own process, so that only names travel there."""
    family = family_of(config)
    return family, open_source(layout, folder, family).named(names)


def open_source(layout: Layout, folder: Path, family: Family) -> HubReader:
    """Open a folder of weights, and refuse one whose tensors do not match the family's."""
    return _OPENERS[layout](folder, family)


def read_hub(folder: Path, family: Family) -> NamedTensors:
    reader = _open_hub(folder, family)
    return reader.named(reader.shapes)


def _open_hub(folder: Path, family: Family) -> HubReader:
    weights = hub_weights(HubWeights(folder), family)
    expected = {tensor.name: tensor.shape for tensor in family.model_tensors + family.unused_tensors()}
    optional = re.compile(family.optional_tensors)
    expected |= {name: shape for name, shape in weights.shapes.items() if optional.fullmatch(name)}
    require_tensors(expected, weights.shapes, folder)
    return HubReader(expected, weights.read)


def _open_bridge(folder: Path, family: Family) -> HubReader:
    reader = TorchDistReader(folder)
    found = {key: stored.shape for key, stored in reader.index.items() if not _TRAINING_STATE.fullmatch(key)}
    tensors = {tensor.name: tensor for tensor in family.bridge_tensors(set(found))}
    require_tensors({r.key: r.stored_shape for it in tensors.values() for r in it.regions}, found, folder)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return HubReader(shapes, lambda name: tensors[name].assemble(reader))


def _open_checkpoint(checkpoint: Checkpoint) -> HubReader:
    reader: StoredTensors = TorchDistReader(checkpoint.base.folder)
    if checkpoint.lora:
        adapters = Adapters(checkpoint.family, checkpoint.lora.settings)
        reader = MergedWeights(adapters, reader, TorchDistReader(checkpoint.folder))

    def read(name: str) -> Tensor:
        listed = checkpoint.source_tensors[name]
        tensor = checkpoint.family.locate(name, listed.shape).assemble(reader)
        # A vector has too few values for the noise to average out.
        if checkpoint.is_rounded_on_export and listed.dtype == "bfloat16" and tensor.ndim > 1:
            matrix = tensor.flatten(1).to(torch.float32, copy=True)
            return round_stochastically(matrix, derive_seed(name)).reshape(tensor.shape)
        return tensor.to(getattr(torch, listed.dtype))

    return HubReader({name: tensor.shape for name, tensor in checkpoint.source_tensors.items()}, read)


_OPENERS: dict[Layout, Callable[[Path, Family], HubReader]] = {
    "hub": _open_hub,
    "bridge": _open_bridge,
    "omnigrpo": lambda folder, _: _open_checkpoint(Checkpoint(folder)),
}

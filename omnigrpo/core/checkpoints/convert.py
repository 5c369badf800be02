"""From any supported source to our checkpoint, one hub tensor at a time."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint, SourceTensor, finish_checkpoint
from omnigrpo.core.checkpoints.export import exported_tensors
from omnigrpo.core.checkpoints.hf_folder import HubWeights
from omnigrpo.core.checkpoints.tensor_map import Region, cut, require_tensors
from omnigrpo.core.checkpoints.tied_head import hub_weights, untied_if_different
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index, write_regions
from omnigrpo.core.generation.engine import NamedTensors
from omnigrpo.core.models.family import Family
from omnigrpo.core.models.registry import load_family
from omnigrpo.core.models.source import Layout, ModelSource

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
        yield from cut(tensor, family.locate(name, listed[name].shape).regions)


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

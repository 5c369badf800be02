"""From our checkpoint to a Hugging Face folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.hf_folder import copy_metadata, write_weights
from omnigrpo.core.checkpoints.tensor_map import HubTensor
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader


def export(checkpoint: Path, out: Path) -> int:
    """Write a Hugging Face folder into `out`, and return the number of tensors in it."""
    opened = Checkpoint(checkpoint)
    copy_metadata(opened.metadata_folder, out)
    aside = [tensor for tensor in opened.tensors if tensor.name.startswith(opened.family.breaks_vllm)]
    rest = [tensor for tensor in opened.tensors if not tensor.name.startswith(opened.family.breaks_vllm)]
    write_weights(exported_tensors(opened, rest), out, exported_tensors(opened, aside))
    return len(opened.tensors)


def exported_tensors(
    checkpoint: Checkpoint, tensors: Sequence[HubTensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor under the source's name and in the source's dtype."""
    reader = TorchDistReader(checkpoint.folder)
    for tensor in tensors:
        dtype = getattr(torch, checkpoint.source_tensors[tensor.name].dtype)
        yield tensor.name, tensor.assemble(reader).to(dtype)

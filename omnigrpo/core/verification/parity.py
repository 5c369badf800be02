"""A converted checkpoint must give the logprobs that transformers gives on the source's weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.devices import compute_device
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import read_config
from omnigrpo.core.groups import Completion
from omnigrpo.core.hub.folder import QUANTISATION_KEY
from omnigrpo.core.images import png_file
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks, join_world
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.objectives import Sample
from omnigrpo.core.training.packing import GroupChunk, Packer

# The mean gap allowed. bf16 is for models too large for fp32, and catches only gross faults.
_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_ANSWERS = ("The picture shows a smooth blend of red, green and blue.", "There are no objects to count.")


def check_parity(source: ModelSource, checkpoint: Path) -> float:
    """The largest gap between the two routes' logprobs, on an image and a shared prompt."""
    converted = Checkpoint(checkpoint)
    dtype = _widest_dtype_that_fits(converted)
    piece = _probe(Processor(converted.metadata_folder, source.settings))
    with torch.no_grad():
        gaps = (
            _our_logprobs(converted, piece, dtype) - _their_logprobs(source, converted, piece, dtype)
        ).abs()
    if not gaps.mean() <= _LIMITS[dtype]:
        raise UserError(
            f"The converted {source.name} does not compute what transformers does: logprobs differ by "
            f"{gaps.mean():.2g} on average in {dtype}, over the limit of {_LIMITS[dtype]}. Its config may "
            "use an unsupported feature. To train it anyway, set model.check_parity to false."
        )
    return float(gaps.max())


def _widest_dtype_that_fits(checkpoint: Checkpoint) -> torch.dtype:
    """The two models are in memory one after the other."""
    values = sum(region.box.size for tensor in checkpoint.tensors for region in tensor.regions)
    free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else psutil.virtual_memory().available
    for dtype in _LIMITS:
        if 1.1 * values * dtype.itemsize < free:
            return dtype
    raise UserError(
        f"The parity check needs {2.2 * values / 2**30:.0f} GiB, and {free / 2**30:.0f} GiB are free. "
        "Convert on a larger machine, or set model.check_parity to false."
    )


def _probe(processor: Processor) -> GroupChunk:
    example = Example("parity", "What does the picture show?", "")
    if processor.family.tower:
        corners = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]], dtype=np.uint8)
        file = png_file(Image.fromarray(corners).resize((480, 320), Image.Resampling.BILINEAR))
        example = Example("parity", IMAGE_PLACEHOLDER + example.question, "", (file,))
    answers = [tuple(processor.tokenize(answer)) for answer in _ANSWERS]
    samples = tuple(Sample(Completion(ids, (0.0,) * len(ids), "stop")) for ids in answers)
    return GroupChunk(processor.encode(example), samples)


def _our_logprobs(checkpoint: Checkpoint, piece: GroupChunk, dtype: torch.dtype) -> torch.Tensor:
    settings = TrainSettings(precision="fp32" if dtype == torch.float32 else "bf16")
    join_world()
    arrange_ranks(settings.parallel)
    policy = Policy(checkpoint.family, settings, Distribution())
    policy.weight_shards.load(TorchDistReader(checkpoint.folder))
    logprobs = policy(Packer.of(settings, checkpoint.family).row([piece])).cpu()
    for parameter in policy.parameters():
        parameter.data = parameter.new_empty(0)  # at once, whatever still refers to the model
    return logprobs


def _their_logprobs(
    source: ModelSource, checkpoint: Checkpoint, piece: GroupChunk, dtype: torch.dtype
) -> torch.Tensor:
    with _hub_folder(source, checkpoint) as folder:
        model = checkpoint.family.load_reference(folder, dtype).to(compute_device())
        return torch.cat([reference_logprobs(model, piece.prompt, s.completion) for s in piece.samples]).cpu()


@contextmanager
def _hub_folder(source: ModelSource, checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield what transformers loads: the source, or the export of a Megatron or quantised one."""
    if source.is_hugging_face and QUANTISATION_KEY not in read_config(source.weights_folder()):
        yield source.weights_folder()
        return
    with tempfile.TemporaryDirectory(dir=checkpoint.folder.parent) as scratch:
        export(checkpoint.folder, Path(scratch))
        yield Path(scratch)

"""A converted checkpoint must give the logprobs that transformers gives on the source's weights."""

import math
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import HubReader, open_source
from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.blockwise import load_blockwise
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import load_family, read_config
from omnigrpo.core.groups import Completion
from omnigrpo.core.hardware import GIB
from omnigrpo.core.hub.folder import QUANTISATION_KEY, HubWeights
from omnigrpo.core.images import png_file
from omnigrpo.core.model.layerwise import load_layerwise
from omnigrpo.core.model.process_groups import arrange_ranks, join_world
from omnigrpo.core.planning.conversion import parity_memory
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.objectives import Sample
from omnigrpo.core.training.packing import GroupChunk, Packer

# The mean gap allowed. bf16 is for blocks too large for fp32, and catches only gross faults.
_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_ANSWERS = ("The picture shows a smooth blend of red, green and blue.", "There are no objects to count.")


def check_parity(source: ModelSource, checkpoint: Path, limit_gib: float = math.inf) -> float:
    """Return the largest gap between the two routes' logprobs, on an image and a shared prompt.

    The two models run one after the other, and each holds one block's weights at a time.
    `limit_gib` is the host memory that the job was granted, which may be less than is free.
    """
    converted = Checkpoint(checkpoint)
    dtype = _widest_dtype_that_fits(converted.family, limit_gib)
    chunk = _probe(Processor(converted.metadata_folder, source.settings))
    with torch.no_grad():
        gaps = (
            _our_logprobs(converted, chunk, dtype) - _their_logprobs(source, converted, chunk, dtype)
        ).abs()
    if not gaps.mean() <= _LIMITS[dtype]:
        raise UserError(
            f"The converted {source.name} does not compute what transformers does: logprobs differ by "
            f"{gaps.mean():.2g} on average in {dtype}, over the limit of {_LIMITS[dtype]}. Its config may "
            "use an unsupported feature. To train it anyway, set model.check_parity to false."
        )
    return float(gaps.max())


def _widest_dtype_that_fits(family: Family, limit_gib: float) -> torch.dtype:
    on_host = min(psutil.virtual_memory().available, limit_gib * GIB)
    free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else on_host
    for dtype in _LIMITS:
        if (needed := parity_memory(family, dtype.itemsize)) < free / GIB:
            return dtype
    raise UserError(
        f"The parity check needs {needed:.0f} GiB, and {free / GIB:.0f} GiB are free. "
        "Give the job more memory, or set model.check_parity to false."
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


def _our_logprobs(checkpoint: Checkpoint, chunk: GroupChunk, dtype: torch.dtype) -> torch.Tensor:
    settings = TrainSettings(precision="fp32" if dtype == torch.float32 else "bf16")
    join_world()
    arrange_ranks(settings.parallel)
    policy = load_layerwise(checkpoint.family, settings, TorchDistReader(checkpoint.folder))
    logprobs = policy(Packer.of(settings, checkpoint.family).row([chunk])).cpu()
    for parameter in policy.parameters():
        parameter.data = parameter.new_empty(0)  # at once, whatever still refers to the model
    return logprobs


def _their_logprobs(
    source: ModelSource, checkpoint: Checkpoint, chunk: GroupChunk, dtype: torch.dtype
) -> torch.Tensor:
    family, weights = _their_weights(source, checkpoint)
    model = load_blockwise(family, weights.shapes, weights.read, dtype)
    return torch.cat([reference_logprobs(model, chunk.prompt, s.completion) for s in chunk.samples]).cpu()


def _their_weights(source: ModelSource, checkpoint: Checkpoint) -> tuple[Family, HubWeights | HubReader]:
    """Return what transformers loads: the source as it is, or our reading of a Megatron or quantised one."""
    folder = source.weights_folder()
    if source.is_hugging_face and QUANTISATION_KEY not in read_config(folder):
        return load_family(folder), HubWeights(folder)
    return checkpoint.family, open_source(source.layout, folder, checkpoint.family)

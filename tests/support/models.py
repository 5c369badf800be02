"""Tiny real models, and recorded rollouts for them."""

import functools
import json
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import convert, differing_tensors, export
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.example import Example
from omnigrpo.core.families.family import SPECIAL_TOKENS
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.registry import FAMILIES
from omnigrpo.core.groups import Completion, Group, RewardedGroup
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.images import png_file
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.objectives import GrpoObjective

OMNI, SMOLVLM, HYBRID = "random:tiny-omni", "random:tiny-smolvlm", "random:tiny-nemotron-h"
EVERY_FAMILY = [f"random:{next(iter(family.random_configs))}" for family in FAMILIES]
_scratch = tempfile.TemporaryDirectory(prefix="omnigrpo-tests-")


def scratch_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


def model_settings(name, context=512):
    return ModelSettings(source=name, context=context)


def hub_folder(name):
    return resolve_model(model_settings(name)).weights_folder()


@functools.cache
def processor(name, context=512):
    return Processor(hub_folder(name), model_settings(name, context))


@functools.cache
def converted(name):
    folder = scratch_folder()
    convert(resolve_model(model_settings(name)), folder)
    return Checkpoint(folder)


@functools.cache
def ragged_omni():
    """Tiny Omni, for which one byte in twelve ends an answer."""
    folder = Path(shutil.copytree(hub_folder(OMNI), scratch_folder() / "ragged"))
    stops = [*processor(OMNI).stop_token_ids, *range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 256, 12)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return str(folder)


def source(folder):
    return resolve_model(ModelSettings(source=str(folder)))


def edited(folder, scratch, edit):
    """A copy of the model, whose dict of tensors `edit` has changed in place."""
    copy = Path(shutil.copytree(folder, scratch / "edited"))
    tensors = load_file(copy / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, copy / "model.safetensors")
    return copy


def with_each_tensor(folder, scratch, change):
    """A copy of the model, with `change(name, tensor)` for each tensor."""
    return edited(folder, scratch, lambda own: own.update({it: change(it, own[it]) for it in own}))


def round_trip(folder, scratch):
    assert convert(source(folder), scratch / "ours") == export(scratch / "ours", scratch / "hf")
    return scratch / "hf"


def same_bits(first, second):
    return not differing_tensors(HubWeights(first), HubWeights(second))


def image_file(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return png_file(image, f"{width}x{height}-{seed}")


def examples(name):
    """Images of mixed sizes, two to a prompt, and none."""
    if not processor(name).family.tower:
        return [Example(f"row{n}", "Is it so? " * n, "1") for n in range(1, 5)]
    return [
        Example("wide", "<image>How many?", "1", (image_file(120, 50),)),
        Example("text", "No picture here.", "2"),
        Example("pair", "Is <image> like <image>?", "3", (image_file(64, 64, 1), image_file(70, 130, 2))),
        Example("large", "<image>Colour?", "4", (image_file(200, 200, 3),)),
    ]


@functools.cache
def recorded_groups(name):
    """Ragged completions, whose sampler logprobs are transformers' in fp32."""
    from omnigrpo.core.families.reference import reference_logprobs

    model, draw = reference_model(name), random.Random(0)
    groups = []
    for example, lengths in zip(examples(name), [(1, 5, 9), (4, 2, 2), (7, 3, 12), (6, 6, 1)], strict=True):
        prompt = processor(name).encode(example)
        completions = []
        for length in lengths:
            ids = tuple(draw.randrange(len(SPECIAL_TOKENS), 256) for _ in range(length))
            with torch.no_grad():
                logprobs = reference_logprobs(model, prompt, Completion(ids, (), "stop"))
            completions.append(Completion(ids, tuple(logprobs.tolist()), "length" if length > 8 else "stop"))
        groups.append(RewardedGroup(Group(prompt, tuple(completions)), [draw.random() for _ in lengths]))
    return groups


def reference_model(name, dtype=torch.float32):
    return processor(name).family.load_reference(hub_folder(name), dtype)


def train_settings(**keys):
    # Recorded rollouts grow stale as the model learns, so the mismatch limit is out of the way.
    defaults = {
        "precision": "fp32",
        "prompts_per_step": 4,
        "optimizer": {"lr": 1e-3},
        "mismatch": {"limit": 1e6},
    }
    return TrainSettings.model_validate(defaults | keys)


def new_trainer(checkpoint, distribution=None, objective=None, **keys):
    from omnigrpo.core.model.policy import Distribution
    from omnigrpo.core.training.checkpoint_trainer import CheckpointTrainer

    settings = train_settings(**keys)
    objective = objective or GrpoObjective(settings)
    return CheckpointTrainer(checkpoint, settings, objective, distribution or Distribution())

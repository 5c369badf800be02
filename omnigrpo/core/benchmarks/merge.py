"""Measures how much of a LoRA training survives a merge into bf16, with each way of rounding.

Every forward pass is in fp32, so only the weights differ.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.data.synthetic import QUESTION, draw_scene
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.adapters import InitialAdapters
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.images import png_file
from omnigrpo.core.precision.bf16 import round_stochastically
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_trainer
from omnigrpo.core.training.packing import GroupChunk


def run(
    checkpoint: Path | None = None, prompts: PositiveInt = 16, new_tokens: PositiveInt = 8
) -> dict[str, Any]:
    """`checkpoint` is a save or the result of a training with `train.lora`."""
    if not (checkpoint and (lora := (start := Checkpoint(checkpoint)).lora)):
        raise UserError("Name a checkpoint that was trained with train.lora: --set checkpoint=DIR.")
    recipe = changed(Recipe(), {"train.lora": lora.settings, "train.precision": "fp32"})
    trainer, processor = start_trainer(recipe, start), Processor(start.metadata_folder, recipe.model)
    requests = [Request(processor.encode(_example(n, processor)), derive_seed(n)) for n in range(prompts)]
    groups = engine_on(trainer, processor, recipe.generation).generate(requests, Sampling(8, new_tokens))
    (rows,) = trainer.batch_builder.packer.pack([GroupChunk.whole(group) for group in groups])

    def logprobs() -> Tensor:
        return torch.cat([own for own in trainer.logprobs(rows) if own is not None])

    trained, merged = logprobs(), {name: weight.clone() for name, weight in trainer.weights()}
    trainer.trained_shards.load(InitialAdapters(seed=0))
    learnt = trained - (base := logprobs())
    roundings: dict[str, Callable[[str, Tensor], Tensor]] = {
        "nearest": lambda _, weight: weight.bfloat16(),
        "stochastic": lambda name, weight: round_stochastically(weight.clone(), derive_seed(name)),
    }
    found: dict[str, Any] = {"tokens": len(trained), "mean_change": learnt.abs().mean().item()}
    for rounding, rounded in roundings.items():
        trainer.shards.load_hub_tensors((name, rounded(name, weight)) for name, weight in merged.items())
        change = logprobs() - base
        found[rounding] = {
            "share_kept": (change @ learnt / (learnt @ learnt)).item(),  # the least-squares slope
            "tmpe": (change - learnt).abs().exp().mean().item(),
        }
    return found


def _example(number: int, processor: Processor) -> Example:
    if not processor.family.tower:
        return Example(str(number), f"What follows {number}?", "")
    image = png_file(draw_scene(1 + number % 6, 512, random.Random(number)), str(number))
    return Example(str(number), IMAGE_PLACEHOLDER + QUESTION, "", (image,))

"""The prompts, reward and settings that both sides of the step benchmark use."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.images import png_file
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import OptimizerState

QUESTION = "How many objects are there in the image?"


def scattered_reward(response: str, example: Example | None = None) -> float:
    """Give every response a different reward, so that no advantage is zero and no work is skipped."""
    return zlib.crc32(response.encode()) / 2**32


def clevr_sized_images(count: int) -> list[Image.Image]:
    colours = np.random.default_rng(0).integers(0, 256, (count, 8, 12, 3), np.uint8)
    return [Image.fromarray(grid).resize((480, 320), Image.Resampling.NEAREST) for grid in colours]


def examples_of(images: list[Image.Image]) -> list[Example]:
    files = (png_file(image, str(number)) for number, image in enumerate(images))
    return [Example(file.key, IMAGE_PLACEHOLDER + QUESTION, "0", (file,)) for file in files]


@dataclass(frozen=True)
class StepWorkload:
    folder: Path
    prompts: int
    group_size: int
    new_tokens: int
    steps: int
    threads: int
    precision: Literal["bf16", "fp32"]
    engine: Literal["auto", "vllm", "megatron"]
    groups_per_row: int
    optimizer_state: OptimizerState

    def images(self) -> list[Image.Image]:
        """Return a new image for every prompt of every step."""
        return clevr_sized_images(self.prompts * self.steps)

    def examples(self) -> list[Example]:
        return examples_of(self.images())

    def recipe(self) -> Recipe:
        """Return our recipe. It has one extra step, so that no timed step saves a checkpoint."""
        prompt_tokens = len(self.processor().encode(self.examples()[0]).token_ids)
        return Recipe.model_validate(
            {
                "model": {
                    "source": str(self.folder),
                    "context": max(512, 2 * (prompt_tokens + self.new_tokens)),
                },
                "rewards": {"answer_format": "bare", "weights": {f"{__name__}:scattered_reward": 1}},
                "generation": {
                    "engine": self.engine,
                    "max_new_tokens": self.new_tokens,
                    "cpu_cache_gib": 0.125,
                },
                "train": {
                    "steps": self.steps + 1,
                    "prompts_per_step": self.prompts,
                    "group_size": self.group_size,
                    "precision": self.precision,
                    "optimizer": {"state": self.optimizer_state},
                    "checkpoints": {"every": self.steps + 1},
                    "row_tokens": self.groups_per_row * (prompt_tokens + self.group_size * self.new_tokens),
                },
            }
        )

    def processor(self) -> Processor:
        return Processor(self.folder, ModelSettings(source=str(self.folder)))

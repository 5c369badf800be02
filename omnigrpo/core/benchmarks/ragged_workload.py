"""The ragged workload: CLEVR-sized prompts, and completions that end at random."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from omnigrpo.core.benchmarks import step_workload
from omnigrpo.core.benchmarks.measuring import device_name
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.hardware import find_gpu
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe

# With carry-over, the first step fills the batch, and the second finds its groups finished already.
FILLING_STEPS = 2
_STOP_SHARE = 1024  # one token in so many ends a completion, which gives a mean of about 870 within 2,048
_FILLER = " Count with care."  # brings a prompt to about 360 tokens


def ragged_rows(count: int) -> list[Example]:
    rows = step_workload.examples_of(step_workload.clevr_sized_images(count))
    return [replace(row, question=row.question + _FILLER) for row in rows]


def stop_at_random(processor: Processor) -> None:
    vocab = processor.family.language.vocab
    processor.stop_token_ids = tuple(range(vocab // 2, vocab // 2 + max(vocab // _STOP_SHARE, 1)))


def ragged_recipe(model: str, prompts: int, new_tokens: int, overrides: Sequence[str] = ()) -> Recipe:
    """Return `omni-clevr-lora-1g` for this machine, with a reward that leaves no advantage at zero."""
    gpu = find_gpu(device_name())
    own = [
        f"model={{source: '{model}'}}",
        f"rewards={{answer_format: bare, weights: {{'{step_workload.__name__}:scattered_reward': 1}}}}",
        f"generation.max_new_tokens={new_tokens}",
        f"train.prompts_per_step={prompts}",
        f"cluster.gpu={gpu.name}" if gpu else "cluster={}",
    ]
    own += [] if torch.cuda.is_available() else ["train.precision=fp32"]
    return load_recipe("omni-clevr-lora-1g", [*own, *overrides])

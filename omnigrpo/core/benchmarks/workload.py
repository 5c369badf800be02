"""Makes seeded groups for the GPU benchmarks: a prompt, with an image if it may, and random completions."""

from dataclasses import replace

import numpy as np
from PIL import Image

from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Completion, Group, Prompt
from omnigrpo.core.images import png_file

IMAGE_SHAPE = (320, 480, 3)  # 280 tokens for Omni
TEXT_TOKENS = 80
TEXT_ONLY_TOKENS = 360  # as long as Omni's prompt with its image
SHORTEST_RAGGED = 32


def make_groups(
    processor: Processor, count: int, size: int, tokens: int, ragged: bool = False
) -> list[Group]:
    """Make groups whose sampler logprobs are placeholders. Ragged lengths are uniform up to `tokens`."""
    random = np.random.default_rng(0)
    vocab = processor.family.language.vocab
    allowed = np.setdiff1d(np.arange(vocab), processor.banned_token_ids)
    shortest = min(SHORTEST_RAGGED, tokens) if ragged else tokens
    groups = []
    for index in range(count):
        completions = tuple(
            Completion(
                tuple(random.choice(allowed, length).tolist()), (-float(np.log(vocab)),) * length, "stop"
            )
            for length in random.integers(shortest, tokens, size, endpoint=True).tolist()
        )
        groups.append(Group(_prompt(processor, str(index), random, allowed), completions))
    return groups


def _prompt(processor: Processor, name: str, random: np.random.Generator, allowed: np.ndarray) -> Prompt:
    file = png_file(Image.fromarray(random.integers(0, 256, IMAGE_SHAPE, dtype=np.uint8)), name)
    shown = (
        Example(name, IMAGE_PLACEHOLDER, "", (file,)) if processor.family.tower else Example(name, "?", "")
    )
    prompt = processor.encode(shown)
    length = prompt.media[0].token_count + TEXT_TOKENS if prompt.media else TEXT_ONLY_TOKENS
    missing = length - len(prompt.token_ids)
    token_ids = (*prompt.token_ids, *random.choice(allowed, missing).tolist())
    return replace(prompt, token_ids=token_ids, positions=processor.family.positions(token_ids, prompt.media))

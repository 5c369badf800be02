"""The probes that only a verification runs: which device and software it has, and the exact round trip."""

from importlib.metadata import version
from pathlib import Path

import torch

from omnigrpo.core.checkpoints.convert import hub_weights
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import load_family
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.verification.card import Metrics
from omnigrpo.core.verification.setup import CPU


def describe_machine(recipe: Recipe) -> dict[str, str]:
    software = ", ".join(f"{name} {version(name)}" for name in ("torch", "megatron-core", "transformers"))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else CPU
    return {"device": device, "software": f"{software}, {recipe.generation.chosen_engine} generation"}


def check_round_trip(source: Path, exported: Path) -> Metrics:
    """Check that two Hugging Face folders hold the same tensors, bit for bit."""
    family = load_family(source)
    before, after = (hub_weights(HubWeights(folder), family) for folder in (source, exported))
    differing = sorted(before.shapes.keys() ^ after.shapes.keys()) or [
        name for name in before.shapes if not _same_bits(before.read(name), after.read(name))
    ]
    if differing:
        raise UserError(f"{len(differing)} tensors did not come back the same, such as {differing[0]}.")
    return {"equal_tensors": len(before.shapes)}


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in (first, second)))

"""Everything that prepared data depends on, and nothing else, for the stage's key."""

import hashlib
from pathlib import Path
from typing import Any

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.source import Remote, data_identity
from omnigrpo.core.families.processor_files import cuts_or_pads
from omnigrpo.core.families.registry import prompt_version
from omnigrpo.core.hub.folder import metadata_files
from omnigrpo.core.recipes.keyed import keyed_values
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.formats import instruction

_IN_THE_IDENTITY = {"source", "mix", "held_out", "synthetic"}


def prepare_inputs(recipe: Recipe, remote: Remote | None = None) -> dict[str, Any]:
    """Other weights, reward weights or training settings give the same result here."""
    return {
        "data": data_identity(recipe.data, remote),
        "settings": keyed_values(
            recipe.data, "data", recipe.data.model_dump(mode="json", exclude=_IN_THE_IDENTITY)
        ),
        "instruction": instruction(recipe.rewards),
        "max_images": recipe.generation.max_images,
        "processor": processor_identity(resolve_model(recipe.model).metadata_folder(), recipe),
    }


def processor_identity(folder: Path, recipe: Recipe) -> str:
    digest = hashlib.sha256(f"{recipe.model.context} {recipe.model.split_images}".encode())
    for file in metadata_files(folder):
        digest.update(file.name.encode() + file.read_bytes())
    if (version := prompt_version(folder)) > 1:
        digest.update(f"prompt version {version}".encode())
    if cuts_or_pads(folder):  # the first release cut or padded this model's prompts
        digest.update(b"whole prompts")
    return digest.hexdigest()

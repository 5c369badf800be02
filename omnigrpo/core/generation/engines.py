"""The engine that a recipe asks for."""

from pathlib import Path

from omnigrpo.core.generation.vllm.engine import VllmEngine
from omnigrpo.core.recipes.recipe import Recipe

_ENGINES = {"vllm": VllmEngine}


def start_engine(folder: Path, recipe: Recipe, load_weights: bool = True) -> VllmEngine:
    kind = _ENGINES[recipe.generation.engine]
    return kind(folder, recipe.model, recipe.generation, recipe.train.precision, load_weights)

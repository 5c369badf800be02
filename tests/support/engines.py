"""Real engines on the tiny models, each started once."""

import functools
import sys

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engines.start import start_engine
from tests.support.models import OMNI, converted, hub_folder, model_settings

# A vLLM that is closed or collected takes down process groups that the others share.
_kept_alive = []


def new_engine(name, precision="fp32", load_weights=True, model=None, **generation):
    folder = hub_folder(name) if load_weights else converted(name).metadata_folder
    generation = {"engine": "vllm", "cpu_cache_gib": 0.1} | generation
    settings = model_settings(name).model_copy(update=model)
    recipe = Recipe(model=settings, generation=generation, train={"precision": precision})
    if rope := sys.modules.get("vllm.model_executor.layers.rotary_embedding"):
        rope._ROPE_DICT.clear()  # engines would share a table, which a bf16 one rounds in place
    _kept_alive.append(start_engine(folder, recipe, load_weights))
    if groups := sys.modules.get("vllm.distributed.parallel_state"):
        groups._EP = groups._EP or groups._TP  # a dense model makes none, and later engines reuse its groups
    return _kept_alive[-1]


def unchanged_engine(kind="vllm"):
    """Holds tiny Omni's own weights. Never refit it."""
    return _engine(OMNI, "fp32", True, "processed", kind)


def refit_engine(name, precision="fp32", logprobs="processed", kind="vllm"):
    """Started as a training run starts it, with no weights. Refit it whole before use."""
    return _engine(name, precision, False, logprobs, kind)


def refitted(kind, name, trainer):
    engine = refit_engine(name, kind=kind)
    engine.refit(trainer.weights(trained_only=False), 0)
    return engine


@functools.cache
def _engine(name, precision, load_weights, logprobs, kind):
    return new_engine(name, precision, load_weights, logprobs=logprobs, engine=kind)

"""Real vLLM engines on the tiny models, each started once."""

import functools

from omnigrpo.core.generation.vllm.engine import VllmEngine
from omnigrpo.core.recipes.generation import GenerationSettings
from tests.support.models import OMNI, converted, hub_folder, model_settings

# An engine that is closed or collected takes down process groups that the others share.
_kept_alive = []


def new_engine(name, precision="fp32", load_weights=True, **generation):
    folder = hub_folder(name) if load_weights else converted(name).metadata_folder
    settings = GenerationSettings(cpu_cache_gib=0.1, **generation)
    _kept_alive.append(VllmEngine(folder, model_settings(name), settings, precision, load_weights))
    return _kept_alive[-1]


@functools.cache
def unchanged_engine(name=OMNI):
    """Holds the model's own weights. Never refit it."""
    return new_engine(name)


def refit_engine(name, precision="fp32", logprobs="processed"):
    """Started as a training run starts it, with no weights. Refit it whole before use."""
    return _refit_engine(name, precision, logprobs)


@functools.cache
def _refit_engine(name, precision, logprobs):
    return new_engine(name, precision, load_weights=False, logprobs=logprobs)

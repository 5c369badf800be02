"""Training and sampling on several ranks, held to one process."""

import functools
import pickle
from dataclasses import replace
from itertools import batched

import numpy as np
import pytest

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.families.reference import model_inputs
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.layers.coverage import quantised_layers
from omnigrpo.core.recipes.train import ParallelSettings
from tests.support.models import (
    EVERY_FAMILY,
    OMNI,
    converted,
    processor,
    recorded_groups,
    reference_model,
    scratch_folder,
)
from tests.support.rank_programs import GREEDY, sample_and_train, train_steps
from tests.support.ranks import LAYOUTS, on_ranks
from tests.support.rollouts import requests

# On-policy, the plain loss is a constant. These terms make it depend on every earlier update.
OBJECTIVE = {"loss": {"kl": 0.1, "importance_cap": 2.0}, "freeze": [], "optimizer": {"lr": 1e-4, "eps": 1e-6}}


def run(model, ranks, steps=(1, 2, 3), groups=None, **keys):
    pickled = pickle.dumps(groups or recorded_groups(model))
    return on_ranks(ranks, train_steps, converted(model).folder, pickled, steps, **OBJECTIVE | keys)


@functools.cache
def alone(model, steps=3):
    return run(model, 1, range(1, steps + 1))[0]


def assert_same_training(results, expected, skip=0):
    for result in results:
        for ours, theirs in zip(result["metrics"], expected["metrics"][skip:], strict=True):
            for name in ("loss", "grad_norm", "kl"):
                assert ours[name] == pytest.approx(theirs[name], abs=1e-4), name
    for name, weight in expected["weights"].items():
        np.testing.assert_allclose(results[0]["weights"][name], weight, atol=2e-5, err_msg=name)
    towers = [result["own_tower"] for result in results if result["own_tower"] is not None]
    assert all(np.array_equal(tower, towers[0]) for tower in towers)


def sample(model, ranks, **keys):
    keys = {"optimizer": {"lr": 1e-3, "eps": 1e-4}, "freeze": []} | keys
    return on_ranks(ranks, sample_and_train, converted(model).folder, pickle.dumps(requests(model)), **keys)


@functools.cache
def sampled_alone(model):
    return sample(model, 1)[0]


@functools.cache
def transformers_greedy(name):
    model, tokens = reference_model(name), []
    options = {
        "max_new_tokens": GREEDY.max_new_tokens,
        "do_sample": False,
        "suppress_tokens": list(processor(name).banned_token_ids) or None,
        "eos_token_id": list(processor(name).stop_token_ids),
    }
    for prompt in (request.prompt for request in requests(name)):
        ids = model.generate(**model_inputs(prompt, model), **options)
        tokens.append(tuple(ids[0, len(prompt.token_ids) :].tolist()))
    return tokens


def assert_samples_as_one_process(model, results):
    for result in results:
        assert result["greedy"] == transformers_greedy(model)
        assert result["tmpe 1"] < 1.001 and result["tmpe 2"] < 1.001
        assert [result[f"tokens {n}"] for n in (1, 2)] == [
            sampled_alone(model)[f"tokens {n}"] for n in (1, 2)
        ]


def suits(name, ranks, parallel):
    family = family_of(random_config(name.removeprefix("random:")))
    return not family.language.layout_problems(ParallelSettings(**parallel), ranks)


def suited_layouts():
    """Each family with each layout that it allows. One without experts takes a layout without its ep.

    `make test` runs Omni in all of them, and the others with CP and in every third layout.
    """
    found = []
    for turn, name in enumerate(EVERY_FAMILY):
        own = {}
        for place, (label, (ranks, parallel)) in enumerate((LAYOUTS | {"tp3": (3, {"tp": 3})}).items()):
            is_quick = name == OMNI or label == "tp2-cp2-ep4" or (turn + place) % 3 == 0
            options = {"id": f"{name}-{label}", "marks": [pytest.mark.system] * (not is_quick)}
            dense = {key: degree for key, degree in parallel.items() if key != "ep"}
            for keys in [it for it in (parallel, dense) if suits(name, ranks, it)][:1]:
                own.setdefault(str((ranks, keys)), pytest.param(name, ranks, keys, **options))
        found += own.values()
    return found


def widest_layout(name):
    """The first of these that the family allows."""
    layouts = (4, {"tp": 2, "ep": 4}), (4, {"tp": 2, "pp": 2}), (3, {"tp": 3}), (2, {"pp": 2})
    return next(layout for layout in layouts if suits(name, *layout))


def doubled(language):
    """Its layers, with each block twice."""
    return tuple(
        layer for block in batched(language.layers, len(language.names.block)) for layer in 2 * block
    )


@functools.cache
def deepened(name):
    """The model, or one twice as deep if it has no inner block for a low precision to act on."""
    family = processor(name).family
    if quantised_layers(family.language):
        return name
    config = family.shrunken_config(replace(family.language, layers=doubled(family.language)), True, 1)
    return str(write_random_model(config, scratch_folder()))

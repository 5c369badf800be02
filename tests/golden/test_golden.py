"""Losses, gradient norms and samples that a refactoring must not change.

To record a new family, or a change that is meant: `python -m tests.golden.test_golden NAME`.
"""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.engines import refit_engine
from tests.support.models import EVERY_FAMILY, converted, examples, new_trainer, recorded_groups
from tests.support.rollouts import rollouts
from tests.support.training import ListSink, tiny_recipe, train_in_process

FOLDER = Path(__file__).parent
MODELS = [name.removeprefix("random:") for name in EVERY_FAMILY]
METRICS = ("loss", "grad_norm", "kl", "tmpe", "needed_tflop", "row_tokens")


def updates(model):
    """Three steps on the same rollouts, so that clipping, importance weights and the KL term all act."""
    trainer = new_trainer(
        converted(model), updates_per_step=2, loss={"kl": 0.1}, freeze=(), optimizer={"lr": 1e-4}
    )
    steps = [trainer.train(recorded_groups(model), step) for step in (1, 2, 3)]
    return {name: [step[name] for step in steps] for name in METRICS}


def samples(model):
    trainer, found = new_trainer(converted(model)), {}
    for kind in ("megatron", "vllm"):
        engine = refit_engine(model, kind=kind)
        engine.refit(trainer.weights(trained_only=False), 0)
        completions = [it for group in rollouts(engine, model) for it in group.group.completions]
        found[f"{kind}_tokens"] = [" ".join(map(str, it.token_ids)) for it in completions]
        found[f"{kind}_logprobs"] = [sum(it.logprobs) for it in completions]
    return found


def loop(model):
    recipe, sink = tiny_recipe(model, generation={"engine": "megatron"}, steps=3), ListSink()
    with tempfile.TemporaryDirectory() as folder:
        history = train_in_process(recipe, examples(model), Path(folder), sink=sink).history
    shown = [sample for step in sink.samples.values() for sample in step]
    return {name: [step[name] for step in history] for name in (*METRICS, "reward", "epoch")} | {
        "responses": [f"{sample.id}: {response}" for sample in shown for response in sample.responses]
    }


PARTS = (updates, samples, loop)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", MODELS)
def test_the_numbers_are_the_recorded_ones(name, part):
    recorded = json.loads((FOLDER / f"{name}.json").read_bytes())[part.__name__]
    assert part(f"random:{name}") == {key: [approx(it) for it in own] for key, own in recorded.items()}


def approx(value):
    """The tolerance is for another CPU's order of summation."""
    return value if isinstance(value, str) else pytest.approx(value, rel=1e-3, abs=1e-6)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        found = {part.__name__: part(f"random:{name}") for part in PARTS}
        (FOLDER / f"{name}.json").write_text(json.dumps(found, indent=1) + "\n")

"""Every family in both engines, against the trainer and transformers."""

import pytest

from tests.support.engines import refit_engine
from tests.support.layouts import assert_samples_as_one_process, sample, widest_layout
from tests.support.models import EVERY_FAMILY
from tests.support.rollouts import matching_trainer, rollouts, tmpe

pytestmark = pytest.mark.parametrize("name", EVERY_FAMILY)


@pytest.mark.parametrize("kind", ["vllm", "megatron"])
def test_an_engine_agrees_with_the_trainer_after_each_refit(name, kind):
    trainer, engine = matching_trainer(name, freeze=[], optimizer={"lr": 1e-2}), refit_engine(name, kind=kind)
    engine.refit(trainer.weights(trained_only=False), 0)
    first = trainer.train(rollouts(engine, name), 1)["tmpe"]
    assert tmpe(trainer, rollouts(engine, name)) > 1.003, "the update must be large enough to show"
    engine.refit(trainer.weights(), 1)
    second = tmpe(trainer, rollouts(engine, name))
    print(f"TMPE {first:.6f}, then {second:.6f}")
    assert first < 1.001 and second < 1.001


def test_vllm_agrees_with_the_trainer_in_bf16(name):
    trainer, engine = matching_trainer(name, precision="bf16"), refit_engine(name, "bf16")
    engine.refit(trainer.weights(trained_only=False), 0)
    assert tmpe(trainer, rollouts(engine, name)) < 1.1


def test_many_ranks_give_transformers_greedy_tokens_and_follow_each_update(name):
    ranks, parallel = widest_layout(name)
    assert_samples_as_one_process(name, sample(name, ranks, parallel=parallel))

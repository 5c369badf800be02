"""Every family on one GPU, where bf16 takes the fast kernels."""

import pytest
import torch

from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engine import Sampling
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.layouts import deepened
from tests.support.lora import every_target
from tests.support.models import EVERY_FAMILY, converted, new_trainer, processor, recorded_groups
from tests.support.rank_programs import EARLY_STOPS
from tests.support.rollouts import matching_trainer, rollouts, tmpe

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", EVERY_FAMILY)]


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1.001), ("bf16", 1.1)])
def test_a_shrinking_batch_follows_the_trainer_through_updates(name, precision, limit, monkeypatch):
    monkeypatch.setattr(processor(name), "stop_token_ids", EARLY_STOPS[:8])
    trainer = matching_trainer(name, precision=precision, optimizer={"lr": 1e-2})
    engine = engine_on(trainer, processor(name), GenerationSettings(logprobs="processed"))
    for step in (1, 2):
        groups = rollouts(engine, name, Sampling(3, 150))
        assert trainer.train(groups, step)["tmpe"] < limit < tmpe(trainer, groups)


def test_native_fp8_gives_the_emulations_gradient_norm(name):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs Hopper")
    model = deepened(name)
    native, emulated = (
        new_trainer(converted(model), precision="fp8", emulate_precision=emulate).train(
            recorded_groups(model), 1
        )
        for emulate in (False, True)
    )
    assert native["grad_norm"] == pytest.approx(emulated["grad_norm"], rel=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_adapters_and_replayed_routes_follow_the_trainer_through_updates(name, precision, monkeypatch):
    name = deepened(name)
    monkeypatch.setattr(processor(name), "stop_token_ids", EARLY_STOPS[:8])
    keys = {"lora": every_target(name), "router_replay": True, "recompute": True, "optimizer": {"lr": 1e-2}}
    trainer = matching_trainer(name, precision=precision, **keys)
    engine, limit = (
        engine_on(trainer, processor(name), GenerationSettings()),
        {"bf16": 1.03, "fp8": 1.1}[precision],
    )
    for step in (1, 2):
        groups = rollouts(engine, name, Sampling(3, 150, routed_experts=True))
        assert trainer.train(groups, step)["tmpe"] < limit < tmpe(trainer, groups)

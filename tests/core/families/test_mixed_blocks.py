"""Qwen3-MoE's options that its tiny model leaves off: dense blocks, and weights that are not normalised."""

import pytest
import torch

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.models import processor, recorded_groups
from tests.support.rollouts import matching_trainer, rollouts, tmpe


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"mlp_only_layers": [1]}, "*E*-*E"),
        ({"decoder_sparse_step": 2}, "*-*E*-"),
        ({"norm_topk_prob": False}, "*E*E*E"),
    ],
)
def test_training_and_decoding_follow_transformers(keys, pattern, tmp_path):
    name = str(write_random_model(random_config("tiny-qwen3-moe") | keys, tmp_path))
    assert processor(name).family.language.pattern == pattern
    trainer = matching_trainer(name)
    (row,) = trainer.batch_builder.build(recorded_groups(name))[0][0].rows
    torch.testing.assert_close(trainer.logprobs([row])[0], row.targets.sampler_logprobs, atol=1e-4, rtol=0)
    engine = engine_on(trainer, processor(name), GenerationSettings(logprobs="processed"))
    assert tmpe(trainer, rollouts(engine, name)) < 1.001

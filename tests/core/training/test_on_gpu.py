"""The trainer on a CUDA GPU: SmolVLM-256M's shape with random weights, and the tiny Omni."""

import math

import pytest
import torch

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import random_config
from tests.support.models import OMNI, converted, new_trainer, recorded_groups, reference_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture(scope="module", params=["smolvlm-256m-shape", OMNI])
def name(request, tmp_path_factory):
    if request.param == OMNI:
        return OMNI
    config = random_config("tiny-smolvlm") | {"scale_factor": 4}
    config["text_config"] |= {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config["text_config"] |= {"head_dim": 64, "vocab_size": 49280}
    config["vision_config"] |= {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    config["vision_config"] |= {"num_attention_heads": 12, "image_size": 512}
    return str(write_random_model(config, tmp_path_factory.mktemp("model")))


def errors(trainer, name):
    """Of each token, against transformers in fp32 on the CPU."""
    rows = trainer.batch_builder.build(recorded_groups(name))[0][0].rows
    pairs = zip(trainer.logprobs(rows), rows, strict=True)
    return torch.cat([(ours.cpu() - row.targets.sampler_logprobs).abs() for ours, row in pairs])


def test_fp32_logprobs_match_transformers(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    worst = errors(new_trainer(converted(name)), name).max().item()
    print(f"largest fp32 logprob gap: {worst:.1e}")
    assert worst < 1e-4


def test_bf16_is_as_close_as_transformers_own_and_its_steps_learn(name, tmp_path):
    groups, peer = recorded_groups(name), reference_model(name, torch.bfloat16).cuda()
    with torch.no_grad():
        theirs = [
            (reference_logprobs(peer, g.group.prompt, c).cpu() - torch.tensor(c.logprobs)).abs()
            for g in groups
            for c in g.group.completions
        ]
    # With importance weights, the loss falls as the better completions grow likelier.
    lr = 2e-4 if name == OMNI else 2e-5  # any less, and so small a model moves less than bf16's noise
    keys = {"precision": "bf16", "optimizer": {"lr": lr}, "loss": {"importance_cap": 5}}
    trainer = new_trainer(converted(name), **keys)
    ours, theirs = errors(trainer, name).median().item(), torch.cat(theirs).median().item()
    losses = [trainer.train(groups, step)["loss"] for step in (1, 2, 3)]
    print(f"median bf16 logprob error: ours {ours:.4f}, transformers {theirs:.4f}; losses {losses}")
    assert ours < 1.5 * theirs
    assert all(map(math.isfinite, losses)) and losses[2] < losses[0]
    trainer.save(tmp_path)
    trainer.finish_save()
    unbroken = [trainer.train(groups, step)["loss"] for step in (4, 5)]
    resumed = new_trainer(converted(name), **keys)
    resumed.resume(tmp_path)
    assert [resumed.train(groups, step)["loss"] for step in (4, 5)] == pytest.approx(unbroken, abs=0.02)

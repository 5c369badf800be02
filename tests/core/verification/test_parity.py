"""The parity check, which holds a block at a time, against whole models."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.packing import Packer
from omnigrpo.core.verification import parity
from tests.core.checkpoints.test_transforms import in_fp8
from tests.support.models import EVERY_FAMILY, converted, hub_folder, reference_model, source

IN_CI = ("random:tiny-deepseek-v3", "fp32"), ("random:tiny-qwen3-vl-moe", "bf16")
CASES = [
    pytest.param(name, precision, marks=[] if (name, precision) in IN_CI else pytest.mark.system)
    for name in EVERY_FAMILY
    for precision in ("fp32", "bf16")
]


@pytest.mark.parametrize(("name", "precision"), CASES)
@torch.no_grad()
def test_the_gap_is_that_of_the_whole_models(name, precision, monkeypatch):
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    monkeypatch.setattr(parity, "_widest_dtype_that_fits", lambda *_: dtype)
    model, checkpoint = source(hub_folder(name)), converted(name)
    gap = parity.check_parity(model, checkpoint.folder)

    piece = parity._probe(Processor(checkpoint.metadata_folder, model.settings))
    policy = Policy(checkpoint.family, settings := TrainSettings(precision=precision), Distribution())
    policy.weight_shards.load(TorchDistReader(checkpoint.folder))
    ours = policy(Packer.of(settings, checkpoint.family).row([piece]))
    whole = reference_model(name, dtype).to(policy.device)
    theirs = torch.cat([reference_logprobs(whole, piece.prompt, it.completion) for it in piece.samples])
    assert gap == float((ours - theirs).abs().max()) > 0


def test_one_spoilt_expert_in_the_last_block_of_a_quantised_release_is_caught(tmp_path):
    release = in_fp8(tmp_path)[0]
    spoilt = shutil.copytree(release, tmp_path / "spoilt")
    tensors = load_file(spoilt / "model.safetensors")
    tensors[max(name for name in tensors if name.endswith("experts.1.down_proj.weight_scale_inv"))] *= 2
    save_file(tensors, spoilt / "model.safetensors")
    convert(source(spoilt), tmp_path / "ours")
    with pytest.raises(UserError, match="does not compute what transformers does"):
        parity.check_parity(source(release), tmp_path / "ours")

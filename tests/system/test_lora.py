"""LoRA through `omnigrpo run`: what it learns, what it publishes, and a training from its champion."""

from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftConfig, PeftModel

from omnigrpo.core.families.reference import reference_logprobs
from tests.support.colours import colours_recipe, squares
from tests.support.command import as_flags, omnigrpo
from tests.support.models import OMNI, hub_folder, processor, recorded_groups

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]


@torch.no_grad()
def logprobs(folder, adapter=None):
    model = processor(OMNI).family.load_reference(folder, torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    groups = [rewarded.group for rewarded in recorded_groups(OMNI)]
    return torch.cat([reference_logprobs(model, it.prompt, own) for it in groups for own in it.completions])


def assert_the_adapter_makes_the_published_model(summary, base):
    merged, adapted = logprobs(summary["published_uri"]), logprobs(base, summary["adapter_uri"])
    rounding, learnt = ((merged - other).abs().median().item() for other in (adapted, logprobs(base)))
    print(f"median logprob gaps: {rounding:.4f} to PEFT, and {learnt:.4f} to the base")
    assert rounding < 0.02 and rounding < learnt / 5


def test_a_lora_model_is_promoted_with_its_adapter_and_the_next_training_starts_from_it(tmp_path):
    recipe = colours_recipe(tmp_path, squares(tmp_path / "rows", 240, 0))
    # With its random tower frozen, this model learns too slowly.
    recipe["sft"] = {"steps": 1, "lr": 1e-4}  # so that GRPO goes on with a warm-up's adapters
    recipe["train"] |= {
        "lora": {"targets": ["attention", "mamba", "experts", "shared_experts", "projector", "tower"]},
        "steps": 60,
    }
    (file := tmp_path / "colours.yaml").write_text(yaml.safe_dump(recipe))
    first = omnigrpo(tmp_path / "home", "run", str(file), "--json").json
    print(first)
    assert first["decision"]["promoted"] and first["trained"]["accuracy"] > 0.9
    assert PeftConfig.from_pretrained(first["adapter_uri"]).base_model_name_or_path == OMNI
    assert_the_adapter_makes_the_published_model(first, hub_folder(OMNI))
    assert "## LoRA adapter" in Path(first["published_uri"], "README.md").read_text()

    # As a night starts, but with an engine of its own, and a reward that is not yet always earned.
    night = [
        "model.source=models:/colours@champion",
        "generation={engine: megatron, colocated: false, max_new_tokens: 4, temperature: 2}",
        "rewards.weights.omnigrpo.core.rewards.examples:letter_share=1",
        "train.router_replay=true",
        "train.steps=4",
    ]
    second = omnigrpo(tmp_path / "home", "run", str(file), *as_flags(night), "--json").json
    assert second["baseline"]["accuracy"] > 0.9 and second["training"]["median_tmpe"] < 1.001
    assert PeftConfig.from_pretrained(second["adapter_uri"]).base_model_name_or_path == first["registered_as"]
    assert_the_adapter_makes_the_published_model(second, first["published_uri"])


def test_the_quickstart_gains_twenty_points(tmp_path):
    settings = as_flags(["train.lora.rank=16", "train.optimizer.lr=1.5e-4"])
    summary = omnigrpo(tmp_path, "run", "quickstart", *settings, "--json").json
    assert summary["trained"]["accuracy"] - summary["baseline"]["accuracy"] >= 0.2

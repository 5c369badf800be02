"""The sizes that a plan reads from config.json, against what transformers and Megatron make of it."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import text_config
from omnigrpo.core.families.registry import family_of, random_config, read_config
from omnigrpo.core.hardware import GIB
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.planning.parameters import held_bytes, rank_blocks, whole_model
from omnigrpo.core.planning.placement import devices_by_node, lay_out
from omnigrpo.core.planning.released import DATA_SETS, MODELS
from omnigrpo.core.planning.storage import save_size
from omnigrpo.core.recipes.loading import load_recipe, shipped_recipes
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import ParallelSettings
from tests.support.models import EVERY_FAMILY, OMNI, converted, new_trainer
from tests.support.planning import held_by_this_rank
from tests.support.ranks import on_ranks
from tests.support.released import OMNI_30B

REAL_CONFIG = Path(__file__).parents[4] / "shared/data/omni-30b-config.json"
TINY = family_of(random_config("tiny-omni"))


@pytest.mark.parametrize("name", ["omni-slice", "SmolVLM-256M"])
def test_real_widths_have_the_planned_parameters(name):
    is_random = name == "omni-slice"
    family = family_of(
        random_config(name) if is_random else read_config(resolve_model(ModelSettings()).metadata_folder())
    )
    counted, real = Counter(), Counter()
    for block in rank_blocks(family, ParallelSettings()):
        counted[block.part] += block.count
    for tensor in family.model_tensors:
        real[tensor.part] += math.prod(tensor.shape)
    assert counted["language_model"] == real["language_model"]
    assert counted == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_key_that_is_left_out_has_transformers_default(name):
    config = random_config(name.removeprefix("random:"))
    kind, text = type(family_of(config)), text_config(config)
    key = "v_head_dim" if "v_head_dim" in text else "head_dim"
    text.pop(key, None)
    with torch.device("meta"):
        model = getattr(transformers, kind.reference_class)(kind(config).config)
    (width,) = {
        getattr(it, key)
        for module, it in model.named_modules()
        if hasattr(it, "o_proj") and "vision" not in module
    }
    if "mrope_section" in (rope := text.get("rope_parameters", {})):  # they must cover that width
        rope["mrope_section"] = [int(width * rope.get("partial_rotary_factor", 1)) // 2 - 2, 1, 1]
    layers = [it for it in family_of(config).language.kinds if it.symbol == AttentionSpec.symbol]
    assert {getattr(it, key) for it in layers} == {width}


def test_the_released_omni_has_its_published_number_of_parameters():
    assert whole_model(OMNI_30B) + OMNI_30B.unused_parameters == pytest.approx(33_015_546_816, rel=1e-4)


@pytest.mark.skipif(not REAL_CONFIG.exists(), reason="needs Omni's config.json")
def test_the_released_omni_is_what_its_config_says():
    read = family_of(json.loads(REAL_CONFIG.read_bytes()))
    assert (read.language, read.tower) == (OMNI_30B.language, OMNI_30B.tower)
    assert read.unused_parameters == pytest.approx(OMNI_30B.unused_parameters, rel=0.05)


def test_the_known_hub_ids_are_those_of_the_shipped_recipes():
    recipes = [load_recipe(name) for name in shipped_recipes()]
    recipes = [it for it in recipes if it.cluster.gpus_per_node > 1]
    assert {recipe.model.source for recipe in recipes} == set(MODELS)
    assert {source for r in recipes for source in (r.data.source, *r.data.held_out.values())} == set(
        DATA_SETS
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"hidden_size": "wide"},
        {"num_attention_heads": 0},
        {"n_groups": 0.5},
        {"hybrid_override_pattern": "ME", "moe_shared_expert_intermediate_size": 0},
        {"hybrid_override_pattern": "ME", "moe_shared_expert_intermediate_size": -8},
        {"hybrid_override_pattern": "MX"},
    ],
)
def test_a_config_with_a_wrong_size_is_refused(wrong):
    with pytest.raises(UserError, match="does not give its sizes"):
        family_of(random_config("tiny-nemotron-h") | wrong)


@pytest.mark.parametrize(
    ("parallel", "state"), [({"tp": 2, "pp": 2, "ep": 2}, "compact"), ({"tp": 2, "cp": 2, "ep": 8}, "fp32")]
)
def test_real_ranks_hold_what_is_planned_and_sit_where_they_are_drawn(parallel, state):
    keys = {"parallel": parallel, "precision": "bf16", "optimizer": {"state": state}}
    recipe = load_recipe(None, [f"train={json.dumps(keys)}", "cluster.cpu_ranks=8"])
    real = on_ranks(8, held_by_this_rank, converted(OMNI), **keys)
    drawn = devices_by_node(recipe, lay_out(recipe))["node0"]
    assert [place for _, place in real] == [{key: device[key] for key in real[0][1]} for device in drawn]
    for stage in range(recipe.train.parallel.pp):
        planned = vars(held_bytes(TINY, recipe.train, 8, stage))
        for held in (held for held, place in real if place["pp"] == stage):
            assert held == pytest.approx({part: planned[part] for part in held}, rel=0.03)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_real_save_has_the_planned_size(precision, tmp_path):
    trainer = new_trainer(converted(OMNI), precision=precision)
    trainer.save(tmp_path)
    trainer.finish_save()
    written = sum(file.stat().st_size for file in tmp_path.rglob("*.distcp"))
    planned = save_size(load_recipe(None, [f"train.precision={precision}"]), TINY) * GIB
    assert written == pytest.approx(planned, rel=0.1)  # each tensor also has a header

import shutil
from typing import get_args

import pytest
import yaml

from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import GPUS
from omnigrpo.core.recipes.cluster import GpuName
from omnigrpo.core.recipes.loading import SHIPPED, load_recipe, load_with_preset, shipped_recipes
from omnigrpo.core.recipes.recipe import Recipe

OMNI = "omni-mmpr-4n8g"


def test_a_recipe_can_name_the_gpus_of_the_table_and_no_others():
    assert get_args(GpuName.__value__) == tuple(GPUS)


@pytest.mark.parametrize("name", shipped_recipes())
def test_on_its_own_gpu_a_shipped_recipe_is_its_file(name):
    assert load_recipe(name) == Recipe(**yaml.safe_load((SHIPPED / f"{name}.yaml").read_text()))


def test_a_rack_gets_as_many_gpus_with_tp_in_a_node_and_ep_in_a_domain():
    recipe, preset = load_with_preset(OMNI, ["cluster.gpu=GB200"])
    assert preset == {
        "cluster.nodes": 8,
        "cluster.gpus_per_node": 4,
        "cluster.segment_size": 4,
        "train.parallel.tp": 4,
        "train.recompute": False,
    }
    assert Recipe(**recipe.model_dump()) == recipe and recipe.trainer_ranks == 32


@pytest.mark.parametrize("gpu", GPUS)
def test_no_preset_changes_what_is_learnt(gpu):
    moved = load_recipe(OMNI, [f"cluster.gpu={gpu}"])
    assert moved.convergence_settings() == load_recipe(OMNI).convergence_settings()


def test_what_the_user_set_stays_even_where_it_repeats_the_file():
    overrides = ["train.parallel={tp: 8, ep: 8}", "cluster.segment_size=null", "cluster.nodes=4"]
    changes = {"cluster": {"gpu": "GB300"}, "train": {"recompute": True, "row_tokens": ""}}
    assert load_with_preset(OMNI, overrides, changes)[1] == {"cluster.gpus_per_node": 4}


def test_the_segment_follows_the_users_layout():
    assert load_recipe(OMNI, ["cluster.gpu=GB200", "train.parallel.ep=32"]).cluster.segment_size == 8
    assert load_recipe(OMNI, ["cluster.gpu=GB200", "train.parallel.ep=4"]).cluster.segment_size is None


def test_every_key_in_a_users_file_is_theirs(tmp_path):
    copy = shutil.copy(SHIPPED / f"{OMNI}.yaml", tmp_path)
    assert load_with_preset(copy, ["cluster.gpu=GB200"])[1] == {}


@pytest.mark.parametrize(
    ("overrides", "dispatcher"),
    [
        ("cluster.gpu=A100", "alltoall"),
        ("cluster.segment_size=2", "deepep"),  # InfiniBand joins two nodes of H100s, wherever they stand
        ("cluster.gpu=GB200", "hybridep"),
    ],
)
def test_the_dispatcher_is_one_that_our_image_runs_there(overrides, dispatcher):
    assert load_recipe("qwen3-235b-a22b-math", [overrides]).train.dispatcher == dispatcher


def test_an_unknown_gpu_is_refused_with_the_way_to_plan_for_it():
    with pytest.raises(UserError, match=r"'GB300', not 'GH200'.*set cluster\.gpu_memory_gib"):
        load_recipe(OMNI, ["cluster.gpu=GH200"])

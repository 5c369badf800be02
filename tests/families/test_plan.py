"""Every family in `plan`, and in the small model that `doctor` makes of it."""

import json

import pytest

from omnigrpo.core.families.registry import family_of
from omnigrpo.core.planning.released import MODELS
from omnigrpo.core.planning.tiny_recipe import on_this_machines_cpus, shrunken_config
from omnigrpo.core.recipes.loading import load_recipe, shipped_recipes
from tests.support.command import imported_by
from tests.support.layouts import widest_layout
from tests.support.models import EVERY_FAMILY, processor


def test_every_family_is_planned_with_no_slow_import(tmp_path):
    (table := tmp_path / "rows.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')
    common = [f"data.source={table}", "data.text_only_rows=true", "train.parallel={}"]
    plans = f"[checks.plan('smoke', [*{common}, 'model.source=' + it]) for it in {EVERY_FAMILY}]"
    imported = imported_by(f"omnigrpo.flows.cli.checks as checks; assert all(it[0]['ok'] for it in {plans})")
    assert not imported & {"torch", "transformers", "prefect", "mlflow", "ray"}


@pytest.mark.parametrize("cluster", ["cpu_ranks", "gpus_per_node"])
@pytest.mark.parametrize("precision", ["bf16", "mxfp8"])
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_the_shrunken_model_has_every_kind_of_layer_and_suits_the_layout(name, precision, cluster):
    (ranks, parallel), real = widest_layout(name), processor(name).family
    layout = [f"cluster.{cluster}={ranks}", f"train.parallel={json.dumps(parallel)}"]
    recipe = load_recipe(None, [*layout, f"train.precision={precision}"])
    small = family_of(shrunken_config(recipe, real))
    assert type(small) is type(real) and set(small.language.pattern) == set(real.language.pattern)
    assert small.language.layout_problems(recipe.train.parallel, ranks) == []


@pytest.mark.parametrize("name", [it for it in shipped_recipes() if load_recipe(it).model.source in MODELS])
def test_a_rehearsal_on_cpus_keeps_each_kind_of_parallelism_on_eight_ranks_at_most(name):
    small = on_this_machines_cpus(real := load_recipe(name))
    assert small.trainer_ranks <= 8
    assert [it > 1 for _, it in small.train.parallel] == [it > 1 for _, it in real.train.parallel]
    model = family_of(shrunken_config(small, MODELS[real.model.source]))
    assert model.language.layout_problems(small.train.parallel, small.trainer_ranks) == []

import pytest

from omnigrpo.core.planning.engines import evaluation_problems
from omnigrpo.core.planning.problems import fit_problems
from omnigrpo.core.planning.suggestions import suggest, suggest_lora
from omnigrpo.core.recipes.loading import load_recipe
from tests.support.released import OMNI_30B, ON_VLLM

H100_GIB = 79


def clevr(overrides):
    return load_recipe("omni-clevr-1n8g", [*ON_VLLM, *overrides])


@pytest.mark.parametrize(
    ("overrides", "cause", "needs_nodes"),
    [
        ("train.optimizer.state=fp32", "The train phase", False),
        ("train.recompute=false train.row_tokens=131072 train.updates_per_step=1", "The train phase", False),
        ("train.parallel.ep=1 train.offload_optimizer=true", "The load phase", False),
        ("train.parallel.tp=3 train.parallel.ep=5", "must divide the experts", False),
        ("generation.gpu_memory_fraction=0.95", "The generate phase", False),
        ("generation.tp=1", "vLLM needs", False),
        ("cluster.nodes=2 generation.tp=16", "must divide the Mamba groups", False),
        ("cluster.gpus_per_node=4", "must divide", True),
        ("generation.colocated=false", "leaves none", True),
    ],
)
def test_a_suggestion_fits_and_changes_nothing_that_is_learnt(overrides, cause, needs_nodes):
    recipe = clevr(overrides.split())
    assert cause in " ".join(fit_problems(recipe, OMNI_30B, H100_GIB))
    suggestion = suggest(recipe, OMNI_30B, H100_GIB, lambda _: True)
    mended = clevr(overrides.split() + suggestion)
    assert fit_problems(mended, OMNI_30B, H100_GIB) == []
    assert mended.convergence_settings() == recipe.convergence_settings()
    assert (mended.cluster.nodes > recipe.cluster.nodes) == needs_nodes
    assert len(suggestion) <= 2 + needs_nodes


def test_a_suggestion_also_suits_evaluation_on_one_node():
    overrides = ["cluster.nodes=8", "cluster.gpus_per_node=2", "generation.gpu_memory_fraction=0.4"]
    recipe = clevr(overrides)
    assert fit_problems(recipe, OMNI_30B, H100_GIB) == []
    assert "Evaluation has one node" in evaluation_problems(recipe, OMNI_30B, H100_GIB)[0]
    mended = clevr(overrides + suggest(recipe, OMNI_30B, H100_GIB, lambda _: True))
    assert fit_problems(mended, OMNI_30B, H100_GIB) + evaluation_problems(mended, OMNI_30B, H100_GIB) == []


@pytest.mark.parametrize(("gpus", "gib"), [(1, 139), (2, H100_GIB), (4, H100_GIB)])
def test_tensor_parallelism_is_never_spread_over_machines(gpus, gib):
    overrides = [f"cluster.gpus_per_node={gpus}"]
    suggestion = suggest(clevr(overrides), OMNI_30B, gib, lambda _: True)
    mended = clevr(overrides + suggestion)
    assert fit_problems(mended, OMNI_30B, gib) == []
    assert max(mended.train.parallel.tp, mended.generation.tp) <= gpus


def test_nothing_is_suggested_where_nothing_would_do():
    recipe = clevr(["cluster.gpus_per_node=1"])
    assert suggest(recipe, OMNI_30B, H100_GIB, lambda larger: larger.cluster.nodes == 1) == []


def test_lora_is_suggested_only_where_full_training_cannot_fit():
    one_gpu = ["cluster.gpus_per_node=1"]
    mended = clevr(one_gpu + suggest_lora(clevr(one_gpu), OMNI_30B, H100_GIB))
    assert mended.train.lora and (mended.cluster.nodes, mended.generation.engine) == (1, "megatron")
    assert fit_problems(mended, OMNI_30B, H100_GIB) + evaluation_problems(mended, OMNI_30B, H100_GIB) == []
    assert suggest_lora(clevr(["train.optimizer.state=fp32"]), OMNI_30B, H100_GIB) == []
    assert suggest_lora(clevr(one_gpu), OMNI_30B, 40) == []

"""The GRPO loop with compiled vLLM: at Omni's real widths in its recipes' layouts, and for every family."""

import pytest

from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.training.checkpointing import Saves
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.pipelines.workers.launch import start_workers
from omnigrpo.pipelines.workers.worker_group import results
from tests.support.gpus import TMPE_LIMIT, needs_cuda_vllm, on_gpus, ray_for, wide_omni, with_heads_for_vllm
from tests.support.layouts import suits
from tests.support.models import EVERY_FAMILY, converted, examples, processor

pytestmark = [pytest.mark.gpu, needs_cuda_vllm, pytest.mark.timeout(1800)]

SETTINGS = [
    "model.context=1024",
    "rewards.weights={'tests.support.rewards:only_with_an_image': 1}",
    "generation.engine=vllm",
    "generation.max_new_tokens=12",
    "train.steps=3",
    "train.recompute=true",
    "train.mismatch.limit=1e30",  # so that nothing but our own check can fail
    "train.optimizer={lr: 3.0e-6, state: compact}",  # at these widths, 1e-4 collapses the policy in one step
]
CLEVR = ["train.parallel={tp: 8, ep: 8}", "generation.tp=8"]
MMPR = ["train.parallel={tp: 2, ep: 4}", "generation.tp=2"]
OVERLAP = [
    "generation.colocated=false",
    "generation.overlap=true",
    "train.loss.importance_cap=2",
]
LAYOUTS = {
    "clevr-colocated": (8, CLEVR),
    "mmpr-colocated": (4, MMPR),
    "clevr-overlapped": (16, [*CLEVR, *OVERLAP]),
    "mmpr-overlapped": (8, [*MMPR, *OVERLAP, "generation.replicas=2"]),
}


class AgreementCheck:
    def log_metrics(self, step, metrics):
        seconds = ", ".join(f"{key} {value:.1f}" for key, value in metrics.items() if "seconds/" in key)
        print(f"step {step}: TMPE {metrics['tmpe']:.4f}, {seconds}", flush=True)
        assert metrics["tmpe"] < TMPE_LIMIT, "sampler and trainer disagree"

    def log_samples(self, step, samples):
        pass


def engine_state(engine):
    """For each rank: whether it is compiled and has graphs, and a sum of each matrix that it runs."""

    def look(actor):
        llm = actor._engine._llm
        compilation = llm.llm_engine.vllm_config.compilation_config
        (model,) = llm.apply_model(lambda model: model)
        matrices = {name: p for name, p in model.named_parameters() if p.ndim > 1 and "video" not in name}
        sums = {name: matrix.double().sum().item() for name, matrix in matrices.items()}
        return (compilation.mode.name, compilation.cudagraph_mode.name), sums

    return results(engine.start_on_all("__ray_call__", look))


def states_through_refits(recipe, model, tmp_path, monkeypatch):
    """Train with refits, and then without until that shows. Return the engine's state after each refit."""
    states = []

    def train(recipe, start):
        source = RolloutSource(recipe, examples(model), {}, processor(model, context=1024), grader)
        return run_grpo(engine, trainer, source, Saves(tmp_path, recipe.train), AgreementCheck(), start)

    def watched_refit(tensors, version):
        refit(tensors, version)
        states.append(engine_state(engine))

    with (
        Grader(recipe.rewards, opens_thinking=False) as grader,
        ray_for(recipe),
        start_workers(recipe, converted(model), None) as (engine, trainer),
    ):
        refit = engine.refit
        monkeypatch.setattr(engine, "refit", watched_refit)
        progress = train(recipe, Saves(tmp_path, recipe.train).newest())

        monkeypatch.setattr(engine, "refit", lambda tensors, version: None)
        with pytest.raises(AssertionError, match="sampler and trainer disagree"):
            train(changed(recipe, {"train.steps": 40, "train.checkpoints.every": 40}), progress)
    return states


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sampler_and_trainer_agree_through_refits_and_not_without_them(layout, tmp_path, monkeypatch):
    gpus, overrides = LAYOUTS[layout]
    recipe = load_recipe("smoke", [*on_gpus(gpus), *SETTINGS, *overrides])
    states = states_through_refits(recipe, wide_omni(), tmp_path, monkeypatch)
    assert {mode for mode, _ in states[0]} == {("VLLM_COMPILE", "FULL_AND_PIECEWISE")}
    for (_, first), (_, last) in zip(states[0], states[-1], strict=True):
        assert all(any(part in name for name in first) for part in ("vision", "mlp1", "gate", "experts"))
        assert [name for name in first if first[name] == last[name]] == []


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_each_family_follows_its_refits(name, tmp_path, monkeypatch):
    parallel = next(it for it in ({"tp": 2, "ep": 2}, {"tp": 2}, {"pp": 2}) if suits(name, 2, it))
    own = [
        f"train.parallel={parallel}",
        f"generation.tp={parallel.get('tp', 1)}",
        "train.optimizer.lr=1.0e-3",
        "train.group_size=16",  # in a smaller batch, the routers' near-ties alone can exceed the limit
    ]
    own.append("rewards.weights={'tests.support.rewards:scattered': 1}")
    recipe = load_recipe("smoke", [*on_gpus(2), *SETTINGS, *own])
    states = states_through_refits(recipe, with_heads_for_vllm(name), tmp_path, monkeypatch)
    for rank, ((_, first), (_, last)) in enumerate(zip(states[0], states[-1], strict=True)):
        # Only the first rank adds the experts' last bias, and the others keep zeros.
        used = [matrix for matrix in first if not (rank and matrix.endswith("w2_bias"))]
        assert used and [matrix for matrix in used if first[matrix] == last[matrix]] == []

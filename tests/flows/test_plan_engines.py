"""`omnigrpo plan` for each engine."""

import pytest

from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.recipes import generation
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.tasks.preflight import review
from omnigrpo.tasks.preflight.findings import Findings
from tests.support.plans import CLEVR, MMPR, as_shipped, plan, without_probes  # noqa: F401

MEGATRON = "generation.engine=megatron"
APART = f"{MEGATRON} generation.colocated=false cluster.nodes=6 train.parallel.ep=8"
NVLS = "generation.dispatcher=nvls"


@pytest.mark.parametrize("name", [CLEVR, MMPR, "omni-mmpr-32k-4n8g", "omni-clevr-lora-1g"])
@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_the_omni_recipes_fit_as_shipped_and_replay_their_routes(name, gpu):
    found = as_shipped(name, f"cluster.gpu={gpu}")
    assert (found["problems"], found["engine"]) == ([], "megatron") and load_recipe(name).replays_routes


def test_replay_is_refused_where_vllm_cannot_return_routes(monkeypatch):
    (problem,) = plan(CLEVR, "train.router_replay=true")["problems"]
    assert "prefix cache, which must be off for Nemotron Omni" in problem
    monkeypatch.setattr(
        review, "_run_probes", lambda *_: Findings(model=family_of(random_config("tiny-qwen3-moe")))
    )
    text = "train.router_replay=true data.source=rows.jsonl train.parallel={}"
    (problem,) = plan("smoke", text)["problems"]
    assert "only on GPUs" in problem
    assert plan("smoke", f"{text} cluster.gpus_per_node=1 cluster.cpu_ranks=1")["problems"] == []
    (problem,) = plan("smoke", f"{text} cluster.gpus_per_node=2 cluster.cpu_ranks=1 generation.tp=2")[
        "problems"
    ]
    assert "only with a tp of 1" in problem


def test_one_gpu_is_told_that_lora_would_fit():
    found = as_shipped(CLEVR, "cluster.gpus_per_node=1")
    assert not found["ok"] and found["lora_suggestion"][0] == "train.lora.rank=16"
    rates = [load_recipe(CLEVR, it).train.optimizer.lr for it in ([], found["lora_suggestion"])]
    assert rates[1] == pytest.approx(10 * rates[0])
    assert as_shipped(CLEVR, " ".join(["cluster.gpus_per_node=1", *found["lora_suggestion"]]))["ok"]


def test_colocated_it_has_no_second_copy_no_refit_and_no_second_process():
    own, vllm = plan(CLEVR, MEGATRON), plan(CLEVR)
    assert own["ok"] and (own["engine"], vllm["engine"]) == ("megatron", "vllm")
    train, generate = own["phases"]["train"], own["phases"]["generate"]
    assert "refit" not in own["phases"] and "replica" not in own["nodes"]["node0"][0]
    assert all(generate[part] == train[part] for part in ("weights", "gradients", "optimizer"))
    crowded = plan(CLEVR, f"{MEGATRON} train.prompts_per_step=64")["phases"]["generate"]
    assert not {"gradients", "optimizer"} & set(crowded)
    assert 2 * train["cuda"] == vllm["phases"]["train"]["cuda"]
    assert own["host_memory_gib"] < vllm["host_memory_gib"] - 2 * 60  # neither side's weights wait there


@pytest.mark.parametrize("asked", ["generation.temperature=2.5", "evaluate.temperature=0.001"])
def test_a_temperature_that_only_vllm_cannot_take_is_refused_for_it(asked):
    (problem,) = plan(CLEVR, asked)["problems"]
    assert asked.replace("=", " is ") in problem
    assert plan(CLEVR, f"{MEGATRON} {asked}")["ok"]


def test_the_cache_holds_the_steps_groups_within_its_share():
    # At tp 8: one KV head in 6 layers, and in 23 layers 8 Mamba heads, their window and 16 recent inputs.
    # The prompt's 356 tokens take six pages.
    group = 6 * (384 + 16 * 4096) * 2 * 128 * 2 + 23 * 16 * (8 * 64 * 128 * 4 + (3 * 768 + 16 * 776) * 2)
    for fraction, size in ((0.5, 8 * group), (0.01, 0.01 * 79 * 2**30)):
        found = plan(CLEVR, f"{MEGATRON} generation.gpu_memory_fraction={fraction}")
        assert found["phases"]["generate"]["cache"] == pytest.approx(size / 2**30, abs=0.01)
    (problem,) = plan(CLEVR, f"{MEGATRON} generation.gpu_memory_fraction=0.003")["problems"]
    assert "One group needs 0.28" in problem


def test_apart_it_has_its_own_model_whose_experts_only_ep_divides():
    whole = plan(MMPR, f"{APART} generation.tp=2 generation.replicas=4")
    spread = plan(MMPR, f"{APART} generation.tp=2 generation.ep=8")
    experts = 2 * 23 * 128 * 2 * 1856 * 2688 / 2**30
    saved = whole["phases"]["generate"]["weights"] - spread["phases"]["generate"]["weights"]
    assert whole["ok"] and spread["ok"] and saved == pytest.approx(experts * 7 / 8, abs=0.02)
    assert "refit" in spread["phases"] and spread["nodes"]["node5"][7] == {"replica": 0}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (f"{APART} generation.tp=16", "cannot sample in this layout: tp (16) must divide the Mamba groups"),
        (f"{APART} generation.tp=1 generation.ep=24", "ep (24) must divide the experts"),
        (f"{MEGATRON} generation.tp=1 generation.ep=3", "Evaluation loads a model of its own"),
        (f"{MEGATRON} train.precision=fp32 cluster.nodes=8 generation.tp=1", "Raise generation.ep"),
    ],
)
def test_what_it_cannot_hold_is_refused_with_a_way_out(overrides, cause):
    found = plan(MMPR, overrides)
    assert cause in " ".join(found["problems"])
    assert plan(MMPR, " ".join([overrides, *found["suggestion"]]))["ok"]


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        (CLEVR, MEGATRON, None),
        (CLEVR, f"{MEGATRON} cluster.gpu=A100", "nvls does not run on A100"),
        (CLEVR, f"{MEGATRON} cluster.gpus_per_node=0 cluster.cpu_ranks=8", "nvls does not run on CPUs"),
        (
            MMPR,
            MEGATRON,
            "each 16 ranks that sample together in one NVLink domain, and on H100 they leave it",
        ),
        (MMPR, f"{MEGATRON} cluster.segment_size=2", "on H100 they leave it"),
        (MMPR, f"{MEGATRON} cluster.gpu=GB200", None),
        (MMPR, f"{MEGATRON} cluster.gpu=GB200 cluster.segment_size=2", "Set cluster.segment_size to 4"),
        (MMPR, f"{MEGATRON} cluster.gpu=GB200 cluster.segment_size=null", "nothing holds their 4 nodes"),
        (MMPR, f"{MEGATRON} cluster.gpu=GB200 cluster.nodes=32 train.parallel.ep=128", "they leave it"),
        # Generation's own span counts, whatever training's is.
        (MMPR, f"{APART} train.parallel.ep=16 generation.ep=8 generation.replicas=2", None),
        (MMPR, f"{APART} generation.ep=16", "on H100 they leave it"),
        (MMPR, f"{APART} generation.ep=8 cluster.gpu=GB200", None),
    ],
)
def test_nvls_must_stay_inside_a_domain_that_has_it(name, overrides, cause):
    problems = plan(name, f"{overrides} {NVLS}")["problems"]
    assert cause in problems[0] if cause else problems == []


def test_auto_is_what_the_jobs_will_find(monkeypatch):
    monkeypatch.setattr(generation, "_default_engine", lambda: "megatron")
    monkeypatch.delenv("RAY_ADDRESS")
    assert plan(CLEVR)["engine"] == "vllm"  # in our image
    assert plan(CLEVR, "cluster.runtime=local")["engine"] == "megatron"


def test_a_suggestion_stays_inside_the_domain():
    assert plan(MMPR, f"{MEGATRON} train.parallel.ep=12")["suggestion"] == ["train.parallel.ep=16"]
    assert plan(MMPR, f"{MEGATRON} train.parallel.ep=12 {NVLS}")["suggestion"] == ["train.parallel.ep=8"]


def test_evaluations_own_engine_is_judged_and_named():
    mixed = f"{MEGATRON} evaluate.engine=vllm"
    found = plan(CLEVR, f"{mixed} generation.temperature=2.5")
    assert found["ok"] and (found["engine"], found["evaluation_engine"]) == ("megatron", "vllm")
    (problem,) = plan(CLEVR, f"{mixed} evaluate.temperature=2.5")["problems"]
    assert "set evaluate.engine to megatron" in problem

    experts_divided = "generation.tp=1 generation.ep=8"
    assert plan(CLEVR, f"{MEGATRON} {experts_divided}")["ok"]
    found = plan(CLEVR, f"{mixed} {experts_divided}")
    assert "Evaluation uses vllm (evaluate.engine), with a tp of 1. vLLM needs" in found["problems"][0]
    assert plan(CLEVR, " ".join([mixed, experts_divided, *found["suggestion"]]))["ok"]


def test_validation_takes_the_temperatures_of_the_rollouts_engine():
    hot = "evaluate.engine=megatron evaluate.temperature=2.5"
    (problem,) = plan(CLEVR, hot)["problems"]
    assert "set generation.engine to megatron" in problem
    assert plan(CLEVR, f"{hot} train.validation.every=0 train.checkpoints.keep_best=0")["ok"]


def test_vllm_needs_a_mamba_block_for_each_sequence_that_it_may_run():
    (problem,) = plan(MMPR, "generation.gpu_memory_fraction=0.45")["problems"]
    assert "a cache of 6.14 GiB (a state for each of 1024 sequences)" in problem
    assert plan(MMPR, "generation.gpu_memory_fraction=0.45 cluster.gpu=A100")["ok"]  # it runs 256 there


def test_a_sleeping_vllms_pinned_copies_are_rounded_up():
    # Each of the 46 stacks of experts is 609 MiB at a tp of 2, and is given 1024.
    asleep = plan(MMPR)["host_memory_gib"] - plan(MMPR, MEGATRON)["host_memory_gib"]
    assert 8 * 46 < asleep - 8 * (3 + 5.2) < 8 * (46 + 6)  # less vLLM's process and the trainer's weights

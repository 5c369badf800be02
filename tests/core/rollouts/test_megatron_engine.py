"""The engine that samples from the trainer's weights, in every layout. test_contract.py has the rest."""

import random
import weakref
from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.layers.spec import CacheLayout
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engine import RefitError, Sampling
from omnigrpo.core.rollouts.engines.megatron import engine as megatron_engine
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.graphs import EagerSteps
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache
from omnigrpo.core.rollouts.engines.megatron.model_runner import ModelRunner
from omnigrpo.core.rollouts.engines.megatron.sizes import (
    WORKING_BYTES,
    CacheCosts,
    Capacity,
    GroupSizes,
    prefill_tokens,
)
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.engines import new_engine
from tests.support.layouts import assert_samples_as_one_process, sample, sampled_alone
from tests.support.models import OMNI, processor
from tests.support.rank_programs import EARLY_STOPS, RAGGED
from tests.support.rollouts import SAMPLING, assert_same_samples, matching_trainer, requests, rollouts, tmpe


def sizes_for(model, sampling):
    longest = max(len(request.prompt.token_ids) for request in requests(model))
    return GroupSizes(sampling.samples, longest, sampling.max_new_tokens)


@pytest.mark.parametrize(
    ("model", "ranks", "parallel"),
    [
        (OMNI, 1, {}),
        (OMNI, 2, {"tp": 2}),
        (OMNI, 2, {"ep": 2}),
        (OMNI, 2, {"tp": 2, "ep": 2}),
        (OMNI, 2, {}),
        (OMNI, 4, {"tp": 4, "ep": 2}),
        (OMNI, 4, {"tp": 2, "cp": 2, "ep": 4}),
        (OMNI, 4, {"pp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_greedy_tokens_are_transformers_and_sampling_follows_each_update(model, ranks, parallel):
    assert_samples_as_one_process(model, sample(model, ranks, parallel=parallel))


def test_smolvlm_with_an_even_number_of_heads_samples_in_tp2(tmp_path):
    """SmolVLM-256M has 9 heads, as the tiny one does. This one also ties its head to its embedding."""
    config = random_config("tiny-smolvlm") | {"tie_word_embeddings": True}
    config["text_config"] |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    model = str(write_random_model(config, tmp_path))
    assert_samples_as_one_process(model, sample(model, 2, parallel={"tp": 2}))


def test_the_compared_samples_are_ragged_and_change_with_the_update():
    first, second = (sampled_alone(OMNI)[f"tokens {step}"] for step in (1, 2))
    assert len({len(tokens) for group in first for tokens in group}) > 3
    assert first[0] != second[0]


@pytest.mark.parametrize("parallel", [{}, {"ep": 2}], ids=str)
def test_groups_that_wait_for_a_slot_get_the_same_tokens(parallel):
    costs = CacheCosts.of(processor(OMNI).family.language.layers, CacheLayout(), 4)
    room = 1.5 * costs.size(costs.for_groups(sizes_for(OMNI, RAGGED))) / 2**30
    assert_samples_as_one_process(
        OMNI, sample(OMNI, parallel.get("ep", 1), cache_gib=room, parallel=parallel)
    )


def test_a_prompt_is_computed_once_and_a_finished_sequence_no_further(monkeypatch):
    passes, run_pass = [], Decoder._run
    monkeypatch.setattr(
        Decoder, "_run", lambda self, x, *rest: passes.append(len(x)) or run_pass(self, x, *rest)
    )
    monkeypatch.setattr(processor(OMNI), "stop_token_ids", EARLY_STOPS)
    engine = engine_on(matching_trainer(OMNI), processor(OMNI), GenerationSettings())
    groups = engine.generate(requests(OMNI), RAGGED)
    assert passes[0] == sum(len(group.prompt.token_ids) for group in groups)
    assert sum(passes[1:]) == sum(len(c.token_ids) - 1 for group in groups for c in group.completions)


def test_the_cache_takes_the_bytes_that_were_counted():
    layers, capacity = processor(OMNI).family.language.layers, Capacity(slots=5, pages=7)
    cache = KvCache(layers, CacheLayout(fp8_experts=True), torch.empty(0, dtype=torch.bfloat16))
    cache.allocate(capacity)
    assert sum(it.nbytes for layer in cache.by_layer for it in layer.tensors) == cache.costs.size(capacity)


@pytest.mark.parametrize("seed", range(40))
def test_a_divided_cache_holds_one_whole_group_and_no_more_than_its_room(seed):
    draw = random.Random(seed)
    costs = CacheCosts(64, *(draw.choice([0, draw.randint(1, 10**7)]) for _ in range(3)))
    group = GroupSizes(draw.choice([1, 16, 2000]), draw.randint(1, 9000), draw.randint(1, 9000))
    least = costs.for_groups(group)
    room = costs.size(least) * draw.choice([1, 1.01, 3, 100])
    found = costs.divide(room, group, draw.randint(1, 500))
    assert found.slots >= least.slots and found.pages >= least.pages and costs.size(found) <= room


def with_capacity(monkeypatch, slots, pages, model=OMNI):
    """Return an engine with pages of four tokens, and the list that its swaps are counted in."""
    monkeypatch.setattr(megatron_engine, "CacheLayout", lambda *given: CacheLayout(*given, page_tokens=4))
    monkeypatch.setattr(megatron_engine, "fitting_capacity", lambda *_: Capacity(slots, pages))
    swaps, swap_out = [], KvCache.swap_out
    monkeypatch.setattr(KvCache, "swap_out", lambda *given: swaps.append(given) or swap_out(*given))
    return engine_on(matching_trainer(model), processor(model), GenerationSettings()), swaps


@pytest.mark.parametrize("at_once", [1, 5], ids=["as on a CPU", "several steps at once, as on a GPU"])
def test_groups_that_are_swapped_out_for_want_of_pages_get_the_same_tokens_and_routes(at_once, monkeypatch):
    sampling = Sampling(3, 40, routed_experts=True)
    monkeypatch.setattr(processor(OMNI), "stop_token_ids", EARLY_STOPS[:8])
    batch = [replace(requests(OMNI)[n % 2], seed=100 * n) for n in range(6)]
    roomy = engine_on(matching_trainer(OMNI), processor(OMNI), GenerationSettings()).generate(batch, sampling)
    monkeypatch.setattr(EagerSteps, "at_once", at_once)
    monkeypatch.setattr(EagerSteps, "padded", lambda _, rows: rows + at_once - 1)
    longest = max(len(request.prompt.token_ids) for request in batch)
    engine, swaps = with_capacity(monkeypatch, 12, -(-longest // 4) + 3 * 10 + 4)
    assert_same_samples(engine.generate(batch, sampling), roomy)
    assert swaps


@pytest.mark.parametrize("model", [OMNI, "random:tiny-qwen3.5"])
def test_a_swap_moves_all_but_the_states_remainders_and_takes_what_plan_counts(model):
    cache = KvCache(processor(model).family.language.layers, CacheLayout(), torch.empty(0).bfloat16())
    cache.allocate(Capacity(4, 4))
    tensors = [tensor.normal_() for layer in cache.by_layer for tensor in layer.tensors]
    copies = cache.swap_out([0, 3], [0, 3])
    assert sum(it.nbytes for it in copies) == cache.costs.swapped_size(Capacity(2, 2))
    cache.swap_in([2, 1], [2, 1], copies)
    specs = [it for layer in processor(model).family.language.layers for it in layer.cache(CacheLayout())]
    assert any(it.has_remainder for it in specs)
    for spec, tensor in zip(specs, tensors, strict=True):
        expected = tensor[[0, 3]]
        if spec.has_remainder:
            expected[:, 1] = 0
        assert torch.equal(tensor[[2, 1]], expected)


def test_a_slot_is_free_when_its_sequence_ends_though_its_group_goes_on(monkeypatch):
    monkeypatch.setattr(processor(OMNI), "stop_token_ids", EARLY_STOPS)
    engine, _ = with_capacity(monkeypatch, slots=4, pages=500)
    together, decode = [], ModelRunner.decode
    monkeypatch.setattr(
        ModelRunner, "decode", lambda s, own, *a: together.append(len(own)) or decode(s, own, *a)
    )
    engine.generate(requests(OMNI), RAGGED)
    assert max(together) > 1, "two groups of three ran in four slots"


def test_the_pages_in_use_follow_the_tokens_held_and_not_the_limit(monkeypatch):
    monkeypatch.setattr(processor(OMNI), "stop_token_ids", EARLY_STOPS)
    prompts = sum(-(-len(request.prompt.token_ids) // 4) for request in requests(OMNI))
    engine, swaps = with_capacity(monkeypatch, slots=12, pages=prompts + 50)  # the limit would take 900
    widths, decode = [], ModelRunner.decode
    monkeypatch.setattr(
        ModelRunner, "decode", lambda s, own, *a: widths.append(len(own)) or decode(s, own, *a)
    )
    engine.generate(requests(OMNI), replace(RAGGED, max_new_tokens=300))
    assert widths[0] == 4 and not swaps


def test_fp8_experts_are_near_the_trainers_and_follow_an_update():
    trainer = matching_trainer(OMNI, router_replay=True, optimizer={"lr": 1e-2})
    engine = engine_on(trainer, processor(OMNI), GenerationSettings(engine="megatron", precision="fp8"))
    sampling = replace(SAMPLING, routed_experts=True)
    before = rollouts(engine, OMNI, sampling)
    first = trainer.train(before, 1)["tmpe"]
    second = tmpe(trainer, rollouts(engine, OMNI, sampling))
    print(f"TMPE with FP8 experts and replay: {first:.4f}, and {second:.4f} after an update")
    assert 1.002 < first < 1.1 and 1.002 < second < 1.1 and tmpe(trainer, before) > 1.2


@pytest.mark.parametrize(("tp", "ep"), [(8, 8), (8, 16), (4, 16), (1, 32)])
def test_the_prompts_that_reach_a_ranks_experts_fit_in_the_working_memory(tp, ep):
    hidden, width, top_k = 2688, 1856, 6  # the real Omni's
    tokens = prefill_tokens(32768, tp, ep) * ep // tp
    assert 2 * tokens * (top_k * (width + hidden) + 2 * hidden) < WORKING_BYTES / 2
    assert prefill_tokens(128, tp, ep) == 128


def test_a_group_that_does_not_fit_is_refused():
    engine = engine_on(matching_trainer(OMNI), processor(OMNI), GenerationSettings(cpu_cache_gib=1e-5))
    with pytest.raises(UserError, match=r"Raise generation\.cpu_cache_gib"):
        engine.generate(requests(OMNI), SAMPLING)


def test_a_model_of_its_own_must_be_sent_every_tensor():
    engine = new_engine(OMNI, load_weights=False, engine="megatron")
    with pytest.raises(RefitError, match=r"never sent: mlp1"):
        engine.refit(matching_trainer(OMNI, freeze=["projector"]).weights(), 0)


def test_closing_lets_go_of_the_graphs_before_the_ranks_part(monkeypatch):
    engine = new_engine(OMNI, load_weights=False, engine="megatron")
    engine.refit(matching_trainer(OMNI).weights(trained_only=False), 0)
    engine.generate(requests(OMNI)[:1], SAMPLING)
    steps, left = weakref.ref(next(iter(engine._runners.values())).steps), []
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: left.append(steps()))
    engine.close()
    assert left == [None]


def test_nvls_is_refused_without_gpus_and_for_vllm():
    with pytest.raises(UserError, match="needs GPUs"):
        new_engine(OMNI, engine="megatron", dispatcher="nvls")
    with pytest.raises(ValidationError, match=r"generation\.engine to megatron"):
        GenerationSettings(dispatcher="nvls")


@pytest.mark.gpu
def test_graphs_draw_what_eager_steps_do_and_outlive_their_cache(monkeypatch):
    engine = engine_on(
        matching_trainer(OMNI, precision="bf16"),
        processor(OMNI),
        GenerationSettings(logprobs="raw", top_p=0.9),
    )
    sampling = Sampling(4, 40, 0.8, top_p=0.9, top_k=50, ignore_stop=True)  # 16 rows, which no graph pads
    graphed = engine.generate(requests(OMNI), sampling)
    assert (captures := engine._graphs.captures)
    in_the_way = [torch.full((2**size,), torch.nan, device="cuda") for size in range(8, 24) for _ in range(8)]
    assert [g.completions for g in engine.generate(requests(OMNI), sampling)] == [
        g.completions for g in graphed
    ]
    assert engine._graphs.captures == captures and all(it.isnan().all() for it in in_the_way)
    monkeypatch.setattr(engine, "_graphs", None)
    monkeypatch.setattr(engine, "_runners", {})
    assert [g.completions for g in engine.generate(requests(OMNI), sampling)] == [
        g.completions for g in graphed
    ]

"""The engine that samples from the trainer's weights, in every layout. test_contract.py has the rest."""

import weakref

import pytest
import torch
from pydantic import ValidationError

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.layers.spec import GroupSizes
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engine import RefitError, Sampling
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache
from omnigrpo.core.rollouts.engines.megatron.sizes import WORKING_BYTES, prefill_tokens
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.engines import new_engine
from tests.support.layouts import assert_samples_as_one_process, sample, sampled_alone
from tests.support.models import OMNI, processor
from tests.support.rank_programs import EARLY_STOPS, RAGGED
from tests.support.rollouts import SAMPLING, matching_trainer, requests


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
    shape = processor(OMNI).family.language
    room = 1.5 * shape.cache_bytes(sizes_for(OMNI, RAGGED), 4, tp=1) / 2**30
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
    sizes, language = sizes_for(OMNI, SAMPLING), processor(OMNI).family.language
    cache = KvCache(language.layers, sizes, 5, 1, torch.empty(0, dtype=torch.bfloat16))
    assert sum(it.nbytes for layer in cache.by_layer for it in layer) == 5 * language.cache_bytes(sizes, 2, 1)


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
    steps, left = weakref.ref(engine._steps), []
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: left.append(steps()))
    engine.close()
    assert left == [None]


def test_nvls_is_refused_without_gpus_and_for_vllm():
    with pytest.raises(UserError, match="needs GPUs"):
        new_engine(OMNI, engine="megatron", dispatcher="nvls")
    with pytest.raises(ValidationError, match=r"generation\.engine to megatron"):
        GenerationSettings(dispatcher="nvls")


@pytest.mark.gpu
def test_graphs_draw_what_eager_steps_do(monkeypatch):
    from omnigrpo.core.rollouts.engines.megatron.graphs import EagerSteps

    engine = engine_on(
        matching_trainer(OMNI, precision="bf16"),
        processor(OMNI),
        GenerationSettings(logprobs="raw", top_p=0.9),
    )
    sampling = Sampling(4, 40, 0.8, top_p=0.9, top_k=50, ignore_stop=True)  # 16 rows, which no graph pads
    graphed = engine.generate(requests(OMNI), sampling)
    assert engine._steps._newest
    monkeypatch.setattr(engine, "_steps", EagerSteps(torch.device("cuda")))
    assert [g.completions for g in engine.generate(requests(OMNI), sampling)] == [
        g.completions for g in graphed
    ]

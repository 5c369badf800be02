"""The engine that samples from the trainer's weights, in every layout. test_contract.py has the rest."""

import functools
import pickle
import weakref

import pytest
import torch
from pydantic import ValidationError

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.reference import model_inputs
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engine import RefitError, Sampling
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.kv_cache import Cache
from omnigrpo.core.rollouts.engines.megatron.sizes import WORKING_BYTES, CacheSizes, prefill_tokens
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.engines import new_engine
from tests.support.models import HYBRID, OMNI, SMOLVLM, converted, processor, reference_model
from tests.support.rank_programs import EARLY_STOPS, GREEDY, RAGGED, sample_and_train
from tests.support.ranks import on_ranks
from tests.support.rollouts import SAMPLING, matching_trainer, requests, rollouts, tmpe


def run(model, ranks, **keys):
    keys = {"optimizer": {"lr": 1e-3, "eps": 1e-4}, "freeze": []} | keys
    return on_ranks(ranks, sample_and_train, converted(model).folder, pickle.dumps(requests(model)), **keys)


@functools.cache
def alone(model):
    return run(model, 1)[0]


@functools.cache
def transformers_greedy(name):
    model, tokens = reference_model(name), []
    options = {
        "max_new_tokens": GREEDY.max_new_tokens,
        "do_sample": False,
        "suppress_tokens": list(processor(name).banned_token_ids) or None,
        "eos_token_id": list(processor(name).stop_token_ids),
    }
    for prompt in (request.prompt for request in requests(name)):
        ids = model.generate(**model_inputs(prompt, model.device), **options)
        tokens.append(tuple(ids[0, len(prompt.token_ids) :].tolist()))
    return tokens


def sizes_for(model, sampling):
    longest = max(len(request.prompt.token_ids) for request in requests(model))
    return CacheSizes(processor(model).family.language, 1, sampling.samples, longest, sampling.max_new_tokens)


def assert_samples_as_one_process(model, results):
    for result in results:
        assert result["greedy"] == transformers_greedy(model)
        assert result["tmpe 1"] < 1.001 and result["tmpe 2"] < 1.001
        assert [result[f"tokens {n}"] for n in (1, 2)] == [alone(model)[f"tokens {n}"] for n in (1, 2)]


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
        (SMOLVLM, 1, {}),
        (SMOLVLM, 3, {"tp": 3}),
        (HYBRID, 1, {}),
        (HYBRID, 4, {"tp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_greedy_tokens_are_transformers_and_sampling_follows_each_update(model, ranks, parallel):
    assert_samples_as_one_process(model, run(model, ranks, parallel=parallel))


def test_smolvlm_with_an_even_number_of_heads_samples_in_tp2(tmp_path):
    """SmolVLM-256M has 9 heads, as the tiny one does. This one also ties its head to its embedding."""
    config = random_config("tiny-smolvlm") | {"tie_word_embeddings": True}
    config["text_config"] |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    model = str(write_random_model(config, tmp_path))
    assert_samples_as_one_process(model, run(model, 2, parallel={"tp": 2}))


def test_the_compared_samples_are_ragged_and_change_with_the_update():
    first, second = (alone(OMNI)[f"tokens {step}"] for step in (1, 2))
    assert len({len(tokens) for group in first for tokens in group}) > 3
    assert first[0] != second[0]


@pytest.mark.parametrize("parallel", [{}, {"ep": 2}], ids=str)
def test_groups_that_wait_for_a_berth_get_the_same_tokens(parallel):
    shape = processor(OMNI).family.language
    room = 1.5 * sizes_for(OMNI, RAGGED).group_bytes(shape.pattern, 4) / 2**30
    assert_samples_as_one_process(OMNI, run(OMNI, parallel.get("ep", 1), cache_gib=room, parallel=parallel))


def test_a_prompt_is_computed_once_and_a_finished_sequence_no_further(monkeypatch):
    passes, run_pass = [], Decoder.run
    monkeypatch.setattr(
        Decoder, "run", lambda self, x, trip: passes.append(len(x)) or run_pass(self, x, trip)
    )
    monkeypatch.setattr(processor(OMNI), "stop_token_ids", EARLY_STOPS)
    engine = engine_on(matching_trainer(OMNI), processor(OMNI), GenerationSettings())
    groups = engine.generate(requests(OMNI), RAGGED)
    assert passes[0] == sum(len(group.prompt.token_ids) for group in groups)
    assert sum(passes[1:]) == sum(len(c.token_ids) - 1 for group in groups for c in group.completions)


def test_the_cache_takes_the_bytes_that_were_counted():
    sizes, pattern = sizes_for(OMNI, SAMPLING), processor(OMNI).family.language.pattern
    cache = Cache(sizes, pattern, 5, torch.empty(0, dtype=torch.bfloat16))
    layers = [*cache.key_values.values(), *cache.mamba.values()]
    assert sum(tensor.nbytes for layer in layers for tensor in layer) == 5 * sizes.group_bytes(pattern, 2)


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
@pytest.mark.parametrize("name", [OMNI, SMOLVLM, HYBRID])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1.001), ("bf16", 1.1)])
def test_on_a_gpu_a_shrinking_batch_follows_the_trainer_through_updates(name, precision, limit, monkeypatch):
    monkeypatch.setattr(processor(name), "stop_token_ids", EARLY_STOPS[:8])
    trainer = matching_trainer(name, precision=precision, optimizer={"lr": 1e-2})
    engine = engine_on(trainer, processor(name), GenerationSettings(logprobs="processed"))
    for step in (1, 2):
        groups = rollouts(engine, name, Sampling(3, 150))
        assert trainer.train(groups, step)["tmpe"] < limit < tmpe(trainer, groups)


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

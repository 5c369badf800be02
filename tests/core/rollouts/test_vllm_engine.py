"""What only vLLM needs checked. test_contract.py has the rest."""

import inspect
from dataclasses import replace
from itertools import pairwise

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.rollouts.engine import RefitError, Request, Sampling
from tests.support.engines import new_engine, refitted, unchanged_engine
from tests.support.models import OMNI
from tests.support.rollouts import SAMPLING, assert_same_samples, matching_trainer, requests


def test_a_dummy_start_must_be_sent_every_tensor_and_keeps_the_mamba_state_in_fp32():
    engine = new_engine(OMNI, "bf16", load_weights=False)
    with pytest.raises(RefitError, match=r"never sent: mlp1"):
        engine.refit(matching_trainer(OMNI, freeze=["projector"]).weights(), 0)
    assert engine._llm.llm_engine.vllm_config.cache_config.mamba_ssm_cache_dtype == "float32"


def test_a_prompt_that_vllm_expands_differently_fails():
    prompt = requests(OMNI)[0].prompt
    shorter = replace(prompt, token_ids=prompt.token_ids[1:], positions=())
    with pytest.raises(UserError, match="unlike the trainer's"):
        unchanged_engine().generate([Request(shorter, 0)], SAMPLING)


def test_vllm_still_needs_each_patch():
    """When one of these fails, upstream has changed: look at the patch again, or remove it."""
    from vllm.model_executor.layers import utils
    from vllm.model_executor.models import nano_nemotron_vl, nemotron_h, radio
    from vllm.v1.attention.ops import vit_attn_wrappers
    from vllm.v1.worker import cpu_worker, gpu_model_runner

    assert "vit_embeds = vit_embeds.to(dtype=torch.bfloat16)" in inspect.getsource(nano_nemotron_vl)
    assert "ops.create_onednn_mm(origin_weight.t()" in inspect.getsource(utils)
    assert 'if suffix in {"ls1", "ls2"}' in inspect.getsource(radio)
    assert "activation_without_mul(config.mlp_hidden_act)" in inspect.getsource(nemotron_h)
    assert "gen.set_offset(gen.get_offset() - 4)" in inspect.getsource(gpu_model_runner)
    assert "F.scaled_dot_product_attention(" in inspect.getsource(vit_attn_wrappers)
    assert 'else init_method.split(":")[-1]' in inspect.getsource(cpu_worker)


@pytest.mark.parametrize("name", [OMNI, "random:tiny-gpt-oss"])
def test_a_step_that_asks_for_no_blocks_would_have_got_none(name, monkeypatch):
    engine, asked, skipped = refitted("vllm", name, matching_trainer(name)), [], []
    cache = engine._llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
    patch = vars(type(cache))["allocate_slots"]
    (original,) = patch.args

    def checked(request, tokens, **options):
        def ask(*arguments, **named):
            asked.append(request.num_computed_tokens)
            return original(*arguments, **named)

        before = len(asked)
        blocks = patch.func(cache, ask, request, tokens, **options)
        if len(asked) == before:
            skipped.extend(original(cache, request, tokens, **options).blocks)
        return blocks

    monkeypatch.setattr(cache, "allocate_slots", checked)
    engine.generate(requests(name)[:1], Sampling(2, 140, ignore_stop=True))
    assert any(asked) and len(skipped) > 10 * len(asked) and not any(skipped)


def test_waiting_sequences_go_in_together_and_are_sampled_as_without_a_wait(monkeypatch):
    engine, prompt, batches = unchanged_engine(), requests(OMNI)[0].prompt, []
    ragged = [Request(prompt, seed, max_new_tokens=2 + seed % 64) for seed in range(80)]
    expected, inner = engine.generate(ragged, sampling := Sampling(1, 65)), engine._llm.llm_engine

    def step(own=inner.step):
        batches.append(set(inner.output_processor.request_states))
        return own()

    monkeypatch.setattr(inner.vllm_config.scheduler_config, "max_num_seqs", 64)
    monkeypatch.setattr(inner, "step", step)
    assert_same_samples(engine.generate(ragged, sampling), expected)
    admitted = [len(now - before) for before, now in pairwise(batches) if now - before]
    assert max(map(len, batches)) == 64 and sum(admitted) == 16
    assert min(admitted[:-1]) >= 4

"""What keeps a GPU step fast. Nothing here is timed."""

import pickle
import warnings
from dataclasses import replace

import pytest
import torch

from omnigrpo.core.benchmarks.subject import plan_update
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import find_gpu
from omnigrpo.core.kernels import dispatch, logprobs
from tests.support.models import OMNI, converted, new_trainer, processor, recorded_groups
from tests.support.ranks import on_ranks
from tests.support.windows import compare_windows


def ragged_update(trainer, groups, tokens):
    return plan_update(trainer, make_groups(processor(OMNI), groups, 3, tokens, ragged=True))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks run on CPUs")
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [(1, {"share_prompts": False}), (4, {"recompute": True, "parallel": {"tp": 2, "pp": 2}})],
)
def test_encoding_the_images_of_several_rows_together_gives_the_same_gradient(ranks, keys):
    groups = pickle.dumps(recorded_groups(OMNI) * 2)
    results = on_ranks(ranks, compare_windows, converted(OMNI).folder, groups, **keys)
    assert max(result["error"] for result in results) < 1e-5
    alone, together = results[0]["backward_passes"]
    assert 1 < together < alone


def test_logits_are_made_once_unless_the_loss_cannot_be_predicted(monkeypatch):
    scored, plain = [], logprobs.plain_softmax()

    def slopes(logits, *rest):
        scored.append(len(logits))
        return plain.slopes(logits, *rest)

    in_fives = replace(plain, chunk_logits=5 * processor(OMNI).family.language.vocab, slopes=slopes)
    monkeypatch.setattr(logprobs, "plain_softmax", lambda: in_fives)
    tokens = sum(len(c.token_ids) for rewarded in recorded_groups(OMNI) for c in rewarded.group.completions)
    for loss, passes in (({"kl": 0.1, "importance_cap": 2}, 1), ({"level": "sequence"}, 2)):
        trainer = new_trainer(converted(OMNI), loss=loss)
        trainer.train(recorded_groups(OMNI), step=1)  # from here on, trainer and sampler differ
        update = trainer.batch_builder.build(recorded_groups(OMNI))[0][0]
        scored.clear()
        trainer.forward_backward(
            update, reference=[row.targets.sampler_logprobs.to(trainer.policy.device) for row in update.rows]
        )
        assert sum(scored) == passes * tokens


@pytest.mark.gpu
def test_the_fast_kernels_gradient_is_as_close_to_fp32_as_the_plain_ones(monkeypatch):
    def gradient(precision):
        trainer = new_trainer(converted(OMNI), precision=precision, freeze=())
        trainer.forward_backward(ragged_update(trainer, 6, 300))
        return torch.cat([parameter.main_grad.flatten() for parameter in trainer.policy.parameters()])

    exact, fast = gradient("fp32"), gradient("bf16")
    monkeypatch.setattr(dispatch, "AMPERE", 99)
    errors = [((found - exact).norm() / exact.norm()).item() for found in (fast, gradient("bf16"))]
    print(f"gradient error against fp32, fast and plain: {errors}")
    assert errors[0] != errors[1] and errors[0] < 1.5 * errors[1]


@pytest.mark.gpu
def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    trainer = new_trainer(converted(OMNI), precision="bf16")
    trainer.run_updates([ragged_update(trainer, 2, 50)], step=1)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for groups, tokens in ((1, 1), (3, 16), (1, 64), (5, 333)):
            trainer.run_updates([ragged_update(trainer, groups, tokens)], step=2)
    assert compiled == []


@pytest.mark.gpu
def test_no_row_waits_for_the_device():
    trainer = new_trainer(converted(OMNI), precision="bf16", row_tokens=200)
    waits = {}
    for update in (ragged_update(trainer, groups, 30) for groups in (1, 1, 5)):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.forward_backward(update)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits[len(update.rows)] = [
            f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)
        ]
    assert len(waits[5]) == len(waits[1]) > 0, waits  # the update's own metrics do wait


@pytest.mark.gpu
def test_process_groups_are_bound_to_their_device():
    policy = new_trainer(converted(OMNI), precision="bf16").policy
    groups = (
        torch.distributed.group.WORLD,
        policy.language.pg_collection.tp,
        policy.language.pg_collection.ep,
    )
    assert [group.bound_device_id for group in groups] == [policy.device] * 3


@pytest.mark.gpu
def test_a_step_reports_how_it_used_the_gpu():
    metrics = new_trainer(converted(OMNI), precision="bf16").train(recorded_groups(OMNI), step=1)
    assert metrics["tokens_per_s_per_gpu"] > 0
    assert metrics["peak_memory_gib"] == torch.cuda.max_memory_allocated() / 2**30
    if find_gpu(torch.cuda.get_device_name()):
        assert 0 < metrics["mfu"] < 1
    else:  # its rate is not in the table
        assert "mfu" not in metrics


@pytest.mark.gpu
@pytest.mark.parametrize("switch", ["rms_norm", "cross_entropy"])
def test_each_liger_switch_gives_the_same_step(switch):
    pytest.importorskip("liger_kernel")
    ours, ligers = (
        new_trainer(converted(OMNI), precision="bf16", liger={switch: on}).train(
            recorded_groups(OMNI), step=1
        )
        for on in (False, True)
    )
    assert ligers["grad_norm"] == pytest.approx(ours["grad_norm"], rel=0.03)
    assert ligers["tmpe"] == pytest.approx(ours["tmpe"], abs=0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_liger_is_refused_without_a_gpu():
    with pytest.raises(UserError, match="need a GPU"):
        new_trainer(converted(OMNI), liger={"rms_norm": True})

"""The GPU benchmarks, rehearsed at a tiny size. No time is asserted."""

import json
import subprocess
import sys

import pytest
import torch

from omnigrpo.core.benchmarks.registry import run_benchmark
from omnigrpo.core.benchmarks.transformers_peer import TransformersPeer
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.devices import compute_device
from omnigrpo.core.errors import UserError
from tests.support.models import OMNI, processor

TINY = {"model": OMNI, "group_size": "2"}
FEW_SAMPLES = {"groups": "2", "tokens": "5", "steps": "1"}


def test_update_times_both_sides_and_counts_only_needed_work(tmp_path):
    options = {"cases": "4,4-unshared", "groups": "1", "steps": "1", "traces": str(tmp_path)}
    result = json.loads(json.dumps(run_benchmark("update", TINY | options)))
    shared, unshared = result["cases"].values()
    peer = shared["peer"]
    assert shared["speedup"] == peer["forward_backward"]["median_s"] / shared["forward_backward"]["median_s"]
    assert result["speedup"] == min(shared["speedup"], unshared["speedup"])
    assert peer["tried"][str(peer["micro_batch"])] == min(peer["tried"].values())
    assert shared["needed_tflop"] == unshared["needed_tflop"] > 0
    assert json.loads((tmp_path / "4.json").read_bytes())["traceEvents"]


@pytest.mark.parametrize("model", ["random:tiny-qwen3-moe", "random:tiny-gpt-oss", "random:tiny-deepseek-v3"])
def test_a_model_without_images_gets_a_prompt_of_text_on_both_sides(model):
    (group,) = make_groups(processor(model), 1, 2, 8)
    assert (len(group.prompt.token_ids), group.prompt.media) == (360, ())
    result = run_benchmark("accuracy", TINY | {"model": model, "tokens": "16"})
    assert 0 < result["ours"]["median"] < 0.05 and 0 < result["peer"]["median"] < 0.05


def test_the_peer_trains_on_every_token_once():
    groups = make_groups(processor(OMNI), 3, 4, 300, ragged=True)
    batches = TransformersPeer(processor(OMNI).family, compute_device()).batches(groups, micro_batch=4)
    labels = [tuple(row[row >= 0].tolist()) for batch in batches for row in batch.labels]
    assert sorted(labels) == sorted(c.token_ids for group in groups for c in group.completions)
    assert len(batches[0].labels) == 4 < len(batches[1].labels)  # shorter completions make larger batches


@pytest.mark.parametrize("model", [OMNI, "random:tiny-qwen3-vl", "random:tiny-qwen3.5"])
def test_accuracy_compares_the_same_tokens_of_the_same_model(model):
    result = run_benchmark("accuracy", TINY | {"model": model, "tokens": "16"})
    assert 0 < result["ours"]["median"] < 0.05
    assert 0 < result["peer"]["median"] < 0.05


def test_generate_samples_as_many_tokens_on_both_sides_and_each_agrees_with_its_own_forward_pass():
    result = run_benchmark("generate", TINY | FEW_SAMPLES)
    assert result["ours"]["tokens"] == result["peer"]["tokens"] == 2 * 2 * 5
    assert 1 <= result["ours"]["tmpe"] < 1.1 and 1 <= result["peer"]["tmpe"] < 1.1
    assert 0 < result["ours"]["tmpe_standard_error"] < result["ours"]["tmpe"] - 1


def test_both_sides_of_generate_agree_more_closely_without_routers():
    # In bf16, one flipped choice of experts would outweigh the other 19 tokens.
    result = run_benchmark("generate", TINY | FEW_SAMPLES | {"model": "random:tiny-qwen3-vl"})
    assert 1 <= result["ours"]["tmpe"] < 1.03 and 1 <= result["peer"]["tmpe"] < 1.03


def test_the_peer_samples_the_same_tokens_each_time_and_in_fp32_its_forward_pass_agrees():
    peer = TransformersPeer(processor(OMNI).family, compute_device(), torch.float32)
    peer.model.eval()
    workload, banned = make_groups(processor(OMNI), 2, 2, 5), processor(OMNI).banned_token_ids
    with torch.no_grad():
        first, second = (peer.generate(workload, banned, with_logprobs=True) for _ in range(2))
        scored = peer.logprobs(first)
    completions = [completion for group in first for completion in group.completions]
    assert [c.token_ids for c in completions] == [c.token_ids for g in second for c in g.completions]
    torch.testing.assert_close(scored, torch.tensor([c.logprobs for c in completions]), atol=1e-4, rtol=0)


def test_rollouts_counts_each_sampled_token_once_with_and_without_carry_over():
    options = {"sides": "bf16", "prompts": "2", "new_tokens": "16", "max_staleness": "2", "steps": "1"}
    timed = run_benchmark("rollouts", TINY | options)["bf16"]
    whole = timed["synchronous"]
    assert whole["tokens"] == 2 * 2 * whole["completion_length"] > timed["carried_over"]["tokens"] > 0


def test_lora_samples_one_step_twice_and_credits_no_step_with_more_than_it_sampled():
    options = {"model": OMNI, "prompts": "2", "new_tokens": "16", "max_staleness": "1", "steps": "1"}
    [replay], [plain], [carried] = run_benchmark("lora", options)["steps"].values()
    assert replay["sampled_tokens"] == plain["sampled_tokens"] and replay["tmpe"] <= plain["tmpe"]
    assert carried["completion_tokens_per_s"] <= carried["sampled_tokens"] / carried["seconds/step"]


def test_driver_adds_up_its_waits():
    result = run_benchmark("driver", {"prompts": "4", "tokens": "100", "token_ms": "0", "image_side": "64"})
    assert result["wait_s"] == sum(result["waits_s"].values()) and 50 < result["completion_length"] < 200


def test_update_times_a_low_precision_beside_bf16():
    options = {
        "cases": "4",
        "groups": "1",
        "steps": "1",
        "peer": "false",
        "precision": "fp8",
        "emulate": "true",
    }
    (case,) = run_benchmark("update", TINY | options)["cases"].values()
    seconds = [timed["forward_backward"]["median_s"] for timed in (case, case["fp8"])]
    assert case["fp8"]["speedup"] == pytest.approx(seconds[0] / seconds[1])


def test_tmpe_grows_as_precision_falls():
    result = run_benchmark("tmpe", TINY | {"tokens": "16", "precision": "nvfp4", "emulate": "true"})
    assert 1 < result["bf16_against_fp32"]["tmpe"] < result["nvfp4_against_bf16"]["tmpe"] < 3


def test_memory_shows_a_loss_that_falls_alike_with_every_state():
    result = run_benchmark("memory", TINY | {"tokens": "16", "steps": "2", "lr": "1e-4"})
    first, *_, last = result["fp32"]["losses"]
    assert last < first
    assert max(result[form]["loss_gap"] for form in ("compact", "compact_on_host")) < 0.1 * (first - last)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("updat", {}, "Choose one of update"),
        ("update", {"step": "1"}, "no option 'step'. It takes model"),
        ("update", {"steps": "0"}, "steps=0 is not valid"),
        ("update", {"cases": "32-shared"}, "is not a case"),
        ("update", {"model": "owner/name"}, "runs on random:omni-slice"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        run_benchmark(name, options)


def test_the_library_has_its_own_command():
    command = [sys.executable, "-m", "omnigrpo.core.benchmarks", "nothing", "--json"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr.startswith("There is no benchmark named 'nothing'")

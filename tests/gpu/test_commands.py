"""`omnigrpo run` and `omnigrpo doctor --one-gpu`, as a user gives them on a GPU machine."""

import json
from pathlib import Path

import pytest

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.verification.probes import check_serving
from tests.support.command import as_flags, omnigrpo
from tests.support.data import SHARED, needs_shared_data
from tests.support.gpus import TMPE_LIMIT, needs_cuda_vllm, on_gpus, wide_omni

pytestmark = [pytest.mark.gpu, needs_cuda_vllm, pytest.mark.timeout(1800)]


def run_smoke(home, overrides):
    command = omnigrpo(home, "run", "smoke", *as_flags(overrides), "--json")
    print(summary := command.json)
    assert set(summary["stages"].values()) == {"built"}
    assert summary["training"]["health_problems"] == [] and summary["training"]["median_tmpe"] < TMPE_LIMIT
    assert (command.addresses, command.left_behind) == ({"127.0.0.1"}, [])
    return summary


def engines_that_scored(home):
    return {
        json.loads(file.read_text())["summary"]["engine"]
        for file in home.glob("results/evaluate/*/manifest.json")
    }


@needs_shared_data
def test_the_whole_flow_on_clevr_publishes_an_omni_that_plain_vllm_serves(tmp_path):
    overrides = [
        *on_gpus(2),
        f"model.source={wide_omni()}",
        "model.context=1024",
        f"data.source={SHARED / 'clevr'}",
        "generation.tp=2",
        "generation.max_new_tokens=32",
        "train.optimizer={lr: 1.0e-4, state: compact}",
    ]
    summary = run_smoke(tmp_path, overrides)
    assert {summary["training"]["engine"]} == engines_that_scored(tmp_path) == {"vllm"}
    print(served := check_serving(Path(summary["published_uri"]), load_recipe("smoke", overrides)))
    assert served["tokens"] > 0


def test_smoke_takes_the_gpus_with_no_flag(tmp_path):
    assert omnigrpo(tmp_path, "plan", "smoke", "--json").json["gpus"] == 2
    assert run_smoke(tmp_path, [])["training"]["engine"] == "vllm"


def test_a_smolvlm_sampled_by_megatron_is_scored_by_vllm_on_a_gpu_of_its_own(tmp_path):
    overrides = [
        "model.source=random:tiny-smolvlm",
        "train.parallel={}",
        "cluster.cpu_ranks=1",
        "train.precision=auto",
    ]
    summary = run_smoke(tmp_path, [*overrides, "generation.engine=megatron", "evaluate.engine=vllm"])
    assert (summary["training"]["engine"], engines_that_scored(tmp_path)) == ("megatron", {"vllm"})


SMALL = [
    "train.parallel={tp: 2, ep: 2}",
    "generation.tp=2",
    "cluster.gpu=null",
    "cluster.gpu_memory_gib=1000",
]
REHEARSALS = {
    "lora": (
        [*SMALL, "cluster.gpus_per_node=2", "train.lora.rank=16"],
        "2 trainer and 0 engine processes; the engine is megatron",
    ),
    "vllm": (["generation.engine=vllm"], "8 trainer and 8 engine processes; the engine is vllm"),
    "fp8-to-megatron": (
        [
            *SMALL,
            "cluster.gpus_per_node=4",
            "train.precision=fp8",
            "generation.engine=megatron",
            "generation.colocated=false",
        ],
        "2 trainer and 2 engine processes; the engine is megatron",
    ),
}


@pytest.mark.parametrize("rehearsal", REHEARSALS)
def test_doctor_rehearses_the_flagship_on_one_gpu(rehearsal, tmp_path):
    overrides, processes = REHEARSALS[rehearsal]
    arguments = ["omni-clevr-1n8g", "--one-gpu", *as_flags(overrides), "--json"]
    found = omnigrpo(tmp_path, "doctor", *arguments, HF_HUB_OFFLINE="1").json
    print(*found["checks"], sep="\n")
    assert (found["ok"], found["warnings"]) == (True, [])
    details = {check["step"]: check["detail"] for check in found["checks"]}
    assert details["start"] == processes and "resume" in details
    links = [check["detail"] for check in found["checks"] if check["step"] == "link"]
    assert any("the engine" in link for link in links) == ("0 engine" not in processes)
    assert links and all("NET/Socket" in link for link in links)

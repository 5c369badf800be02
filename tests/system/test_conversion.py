"""The convert job on Ray, killed and resumed, and the memory of the parity check. `-s` shows the figures."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from omnigrpo.core.benchmarks.measuring import run_isolated
from omnigrpo.core.checkpoints import pieces
from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.families.registry import load_family, random_config
from omnigrpo.core.planning.conversion import parity_memory
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.verification.parity import check_parity
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.specs import Spec
from tests.support.models import source
from tests.support.pieces import contents, written_at

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

PIECE_VALUES = 2**22
JOB = f"""
from omnigrpo.core.checkpoints import pieces
from omnigrpo.pipelines import convert
pieces.PIECE_VALUES = {PIECE_VALUES}
convert.run_job(convert.main, convert.Spec)
"""


def moe(folder, blocks, experts):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": experts}
    return write_random_model(random_config("tiny-qwen3-moe") | sizes | {"num_hidden_layers": blocks}, folder)


def test_a_killed_job_on_ray_resumes_and_gives_the_bytes_of_one_process(ray_cluster, tmp_path, monkeypatch):
    model, job = moe(tmp_path / "model", blocks=8, experts=16), JobFolder(tmp_path / "job")
    job.write_spec(Spec(recipe=load_recipe("smoke", [f"model.source={model}"]), out=job.out, work=job.work))
    command = [sys.executable, "-c", JOB, str(job.path)]
    variables = os.environ | {"RAY_ADDRESS": ray_cluster.wait(), "RAY_AUTH_TOKEN": ray_cluster.token}

    def finished():
        return [f"__{file.stem}_0.distcp" for file in job.work.glob("receipts/*.json")]

    with subprocess.Popen(command, env=variables) as first:
        while len(finished()) < 5 and first.poll() is None:
            time.sleep(0.01)
        ours = psutil.Process().children(recursive=True)
        workers = [it for it in ours if it.name() in ("ray::_call", "ray::IDLE")]
        first.kill()
    assert workers and not psutil.wait_procs(workers, timeout=60)[1]
    kept = {name: written_at(job.work / "checkpoint")[name] for name in finished()}
    subprocess.run(command, env=variables, check=True)

    monkeypatch.setattr(pieces, "PIECE_VALUES", PIECE_VALUES)
    tensors = convert(source(model), tmp_path / "alone")
    print(f"{len(workers)} workers; kept {len(kept)} of {len(written_at(job.out))} pieces")
    assert 5 <= len(kept) < len(written_at(job.out)) and kept.items() <= written_at(job.out).items()
    assert contents(job.out) == contents(tmp_path / "alone")
    summary = job.read_outcome().summary
    assert summary["tensors"] == tensors and summary["logprob_gap"] < 1e-4


def every_step(model, scratch):
    convert(source(model), scratch / "ours")
    check_parity(source(model), scratch / "ours")


def test_memory_grows_with_a_block_as_planned_and_not_with_depth(tmp_path):
    peaks, planned = {}, {}
    for blocks, experts in [(2, 2), (2, 64), (8, 64)]:
        scratch = tmp_path / f"{blocks}-{experts}"
        model = moe(scratch / "model", blocks, experts)
        peaks[blocks, experts] = run_isolated(every_step, model, scratch)[1]
        planned[blocks, experts] = parity_memory(load_family(model), 4)
    print(f"peak GiB by blocks and experts: {peaks}; planned, without the process: {planned}")
    block = 4 * 64 * 3 * 1024 * 512 / 2**30
    assert peaks[8, 64] - peaks[2, 64] < block
    assert block < peaks[8, 64] - peaks[2, 2] < planned[8, 64]

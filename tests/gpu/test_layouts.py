"""Every parallel layout on NCCL, with the fast kernels in bf16, must give the numbers of one process."""

import functools
from contextlib import contextmanager

import pytest

from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.pipelines.workers.launch import start_workers
from omnigrpo.pipelines.workers.worker_group import results
from tests.support.gpus import TMPE_LIMIT, on_gpus, ray_for, wide_omni
from tests.support.layouts import widest_layout
from tests.support.models import EVERY_FAMILY, converted, processor
from tests.support.ranks import LAYOUTS
from tests.support.rollouts import requests

pytestmark = pytest.mark.gpu

TOLERANCE = 0.002
SETTINGS = [
    "generation.engine=megatron",
    "train.recompute=true",
    "train.row_tokens=1024",
    "train.mismatch.limit=1e30",  # the fixed completions have no sampler
    "train.optimizer={lr: 1.0e-4, state: compact}",
]
METHODS = {
    "full": ([], TMPE_LIMIT),
    "lora": (["train.lora.rank=16", "train.router_replay=true", "train.optimizer.lr=2.0e-3"], 1.03),
}


@contextmanager
def workers(ranks, parallel, overrides, model=None):
    recipe = load_recipe("smoke", [*on_gpus(ranks), *SETTINGS, *overrides, f"train.parallel={parallel}"])
    checkpoint = converted(model or wide_omni(real_tower=False))
    with ray_for(recipe), start_workers(recipe, checkpoint, None) as started:
        yield started


@functools.cache
def fixed_groups():
    return make_groups(processor(wide_omni(real_tower=False)), count=4, size=4, tokens=96, ragged=True)


def train(trainer, groups, step):
    return trainer.train([RewardedGroup(group, [0, 1, 0.3, 1]) for group in groups], step)


def gradient_norms(trainer, steps):
    return [train(trainer, fixed_groups(), step)["grad_norm"] for step in steps]


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture(scope="module")
def alone(method):
    with workers(1, {}, method[0]) as (_, trainer):
        return gradient_norms(trainer, (1, 2, 3))


def test_a_lost_update_would_show_in_the_gradient_norms(alone):
    assert min(abs(alone[1] / alone[0] - 1), abs(alone[2] / alone[1] - 1)) > 5 * TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_resumes_and_samples_as_one_process_does(layout, method, alone, tmp_path):
    overrides, tmpe_limit = method
    with workers(*LAYOUTS[layout], overrides) as (engine, trainer):
        norms = gradient_norms(trainer, [1])
        trainer.save(tmp_path)
        norms += gradient_norms(trainer, (2, 3))
        trainer.finish_save()
        results(trainer.start_on_all("call", "resume", tmp_path))
        resumed = gradient_norms(trainer, (2, 3))
        prompts = [Request(group.prompt, seed=100 * n) for n, group in enumerate(fixed_groups())]
        sampling = Sampling(4, 20, ignore_stop=True, routed_experts=bool(overrides))
        tmpe = train(trainer, engine.generate(prompts, sampling), 4)["tmpe"]
    print(f"{layout}: gradient norms {norms}, resumed {resumed}, alone {alone}; TMPE {tmpe:.4f}")
    assert norms == pytest.approx(alone, rel=TOLERANCE)
    assert resumed == pytest.approx(norms[1:], rel=TOLERANCE)
    assert tmpe < tmpe_limit


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_each_family_samples_what_its_ranks_train(name):
    with workers(*widest_layout(name), ["train.optimizer.lr=1.0e-2"], name) as (engine, trainer):
        for step in (1, 3):
            groups = engine.generate(requests(name), Sampling(4, 80, ignore_stop=True))
            assert (
                train(trainer, groups, step)["tmpe"] < TMPE_LIMIT < train(trainer, groups, step + 1)["tmpe"]
            )

"""The estimate, against what the benchmarks measured on an H100 and an H200."""

import pytest

from omnigrpo.core.benchmarks import update
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.hardware import GIB
from omnigrpo.core.planning.activations import RowLoad, activation_bytes
from omnigrpo.core.planning.memory import gpu_phases, in_tensors
from omnigrpo.core.planning.parameters import whole_model
from omnigrpo.core.planning.workload import Workload, fullest_row, usual_workload
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.training.objectives import GrpoObjective
from omnigrpo.core.training.packing import BatchBuilder

SLICE = family_of(random_config("omni-slice"))
IMAGE_TOKENS, TEXT_TOKENS = 280, 80


def benchmark_recipe(*overrides):
    usual = ["model.source=random:omni-slice", "cluster.gpus_per_node=1", "train.freeze=[]"]
    return load_recipe(None, [*usual, "train.optimizer.state=compact", "train.row_tokens=18432", *overrides])


def allocated(recipe, phase="train", workload=None):
    """The part of the estimate that torch's counter sees."""
    parts = gpu_phases(recipe, SLICE, workload or usual_workload(recipe, SLICE), 79)[phase]
    return {name: size for name, size in parts.items() if name not in ("slack", "cuda")}


def assert_close(estimated, measured, tolerance):
    print(f"estimated {estimated:.2f}, measured {measured:.2f}: {estimated / measured - 1:+.1%}")
    assert estimated == pytest.approx(measured, rel=tolerance)


@pytest.fixture(scope="module")
def processor():
    settings = ModelSettings(source="random:omni-slice")
    return Processor(resolve_model(settings).metadata_folder(), settings)


@pytest.mark.parametrize(
    ("override", "measured"),
    [
        ("train.prompts_per_step=8", 56.35),
        ("train.prompts_per_step=80", 56.4),
        ("train.row_tokens=8192", 53.3),
        ("train.precision=fp8", 59.48),
    ],
)
def test_the_peak_from_the_recipe_alone(override, measured):
    recipe = benchmark_recipe(override)
    phases = gpu_phases(recipe, SLICE, usual_workload(recipe, SLICE), 79)
    assert_close(max(map(in_tensors, phases.values())), measured, 0.15)


@pytest.mark.parametrize(
    ("case", "peers_tokens", "tokens", "measured"),
    [
        ("32", 6256, 6488, 17.1),
        ("256", 9840, 10037, 12.5),
        ("1024", 11064, 11623, 11.0),
        ("1024-unshared", 11064, 11064, 20.6),
        ("7800-ragged-recompute", 32080, 34478, 6.95),
        ("32", 12512, 6968, 17.53),  # an H200 gives the peer larger micro-batches
        ("256", 19680, 19715, 22.85),
        ("1024", 22128, 22222, 20.5),
        ("1024-unshared", 22128, 22128, 40.28),
    ],
)
def test_the_activations_of_the_benchmarks_own_rows(processor, case, peers_tokens, tokens, measured):
    length, flags = update._parse_case(case)
    shares, recomputes = "unshared" not in flags, "recompute" in flags
    groups = make_groups(processor, 8, 16, length, "ragged" in flags)
    pieces = update._fill_row(update._Case(groups, shares, recomputes, 0, 0), peers_tokens)
    scored = sum(len(sample.completion.token_ids) for piece in pieces for sample in piece.samples)
    row = RowLoad(sum(piece.length for piece in pieces), scored, len(pieces), IMAGE_TOKENS)
    assert row.tokens == tokens
    # A lone row's images wait for no others, whatever row_tokens allows.
    settings = benchmark_recipe(f"train.recompute={recomputes}", "train.row_tokens=1").train
    assert_close(activation_bytes(SLICE, settings, row) / GIB, measured, 0.05)


@pytest.mark.parametrize(
    ("override", "measured"),
    [
        ("train.optimizer.state=fp32", 18.0),
        ("train.optimizer.state=compact", 12.0),
        ("train.offload_optimizer=true", 6.0),
    ],
)
def test_the_bytes_that_a_parameter_takes(override, measured):
    parts = allocated(benchmark_recipe(override))
    assert_close((sum(parts.values()) - parts["activations"]) * GIB / whole_model(SLICE), measured, 0.01)


def test_what_the_trainer_holds_between_steps_and_during_a_refit():
    parts = allocated(benchmark_recipe())
    assert_close(sum(parts.values()) - parts["activations"], 42.8, 0.01)
    assert_close(allocated(benchmark_recipe(), "refit")["weights"], 7.1, 0.01)


@pytest.mark.parametrize(
    ("completion", "overrides"),
    [
        (32, []),
        (1024, []),
        (1024, ["train.row_tokens=8192"]),
        (1024, ["train.row_tokens=12288", "train.share_prompts=false"]),
        (1024, ["train.row_tokens=512"]),
    ],
)
def test_no_row_that_the_packer_makes_is_fuller_than_the_planned_one(processor, completion, overrides):
    recipe = benchmark_recipe(*overrides)
    groups = [RewardedGroup(group, [0, 1] * 8) for group in make_groups(processor, 8, 16, completion)]
    rows = (
        BatchBuilder(recipe.train, 1, processor.family, GrpoObjective(recipe.train)).build(groups)[0][0].rows
    )
    planned = fullest_row(recipe, Workload(IMAGE_TOKENS, TEXT_TOKENS, completion))
    assert 0.85 * planned.tokens <= max(len(row.token_ids) for row in rows) <= planned.tokens
    assert max(len(row.media) for row in rows) == planned.images


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "groups"), [("32", 8), ("1024-unshared", 2), ("4096-recompute", 1)])
def test_the_peak_on_this_gpu(case, groups):
    """One row sets the peak, so each case has only the groups that fill one."""
    length, flags = update._parse_case(case)
    result = update.run(cases=case, groups=groups, row_tokens=12288, steps=1, peer=False)["cases"][case]
    switches = [f"train.share_prompts={'unshared' not in flags}", f"train.recompute={'recompute' in flags}"]
    recipe = benchmark_recipe("train.row_tokens=12288", f"train.prompts_per_step={groups}", *switches)
    parts = allocated(recipe, workload=Workload(IMAGE_TOKENS, TEXT_TOKENS, length))
    assert_close(sum(parts.values()), result["peak_memory_gib"], 0.15)

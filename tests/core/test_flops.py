"""What counts as needed work. tests/families holds the formulas to torch's counter."""

from dataclasses import replace

import pytest

from omnigrpo.core.hardware import find_gpu
from omnigrpo.core.layers import flops
from omnigrpo.core.training.objectives import GrpoObjective
from omnigrpo.core.training.packing import BatchBuilder
from tests.support.models import (
    OMNI,
    processor,
    recorded_groups,
    train_settings,
)
from tests.support.released import OMNI_30B


def test_a_branch_costs_what_its_sample_does_less_the_shared_prompt():
    shape = processor(OMNI).family.language
    alone = [flops.language_flops(shape, 50, [length]) for length in (3, 20)]
    prompt = flops.language_flops(shape, 50, [])
    assert flops.language_flops(shape, 50, [3, 20]) == sum(alone) - prompt
    second_head = flops.language_flops(replace(shape, vocab=2 * shape.vocab), 50, [20]) - alone[1]
    assert second_head == 20 * 2 * shape.hidden * shape.vocab


def test_omnis_published_figure_without_the_usual_overcount():
    whole = OMNI_30B.language
    # Taking Mamba's inner width as twice the hidden size gives 22.28.
    assert 3 * flops.language_flops(whole, 1, [8192]) / 8192 / 1e9 == pytest.approx(20.82, abs=0.01)


def test_repeats_padding_and_recompute_add_no_flops_and_skipped_work_counts_for_none():
    def needed(groups, **keys):
        settings = train_settings(**keys)
        builder = BatchBuilder(settings, 1, processor(OMNI).family, GrpoObjective(settings))
        return builder.build(groups)[0][0].needed_flops

    groups = recorded_groups(OMNI)
    wasteful = {"share_prompts": False, "recompute": True, "row_tokens": 40, "parallel": {"tp": 8}}
    assert needed(groups, **wasteful) == needed(groups) > needed(groups, freeze=["tower"])
    assert needed([replace(groups[0], rewards=[1, 1, 1]), *groups[1:]]) == needed(groups[1:])


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA H100 PCIe", None),
        ("Tesla T4", None),
    ],
)
def test_a_card_is_found_by_its_drivers_name(device, name):
    gpu = find_gpu(device)
    assert (gpu and gpu.name) == name

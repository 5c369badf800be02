"""Our formulas against torch's counter, run on transformers' own models."""

from dataclasses import replace

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.hardware import find_gpu
from omnigrpo.core.layers import flops
from omnigrpo.core.training.objectives import GrpoObjective
from omnigrpo.core.training.packing import BatchBuilder
from tests.support.models import (
    HYBRID,
    OMNI,
    SMOLVLM,
    processor,
    recorded_groups,
    reference_model,
    train_settings,
)


def counted(model, prompt, completion):
    """Forward FLOPs by module."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        reference_logprobs(model, prompt, completion)
    return {name: sum(by_op.values()) for name, by_op in counter.get_flop_counts().items()}


def of(counts, *endings):
    return sum(count for name, count in counts.items() if name.endswith(endings))


@pytest.mark.parametrize("name", [OMNI, SMOLVLM, HYBRID])
def test_the_formulas_match_torchs_counter(name):
    family, model, group = processor(name).family, reference_model(name), recorded_groups(name)[2].group
    if name != SMOLVLM:
        # The counter does not know the grouped product.
        (model.language_model if name == OMNI else model).set_experts_implementation("eager")
    counts, shape = counted(model, group.prompt, group.completions[0]), family.language
    tokens = len(group.prompt.token_ids) + len(group.completions[0].token_ids) - 1

    images = [image.token_count for image in group.prompt.media]
    assert of(counts, ".vision_model") == sum(flops.tower_flops(family.tower, n) for n in images)
    assert of(counts, "projector", ".connector") == sum(
        flops.projector_flops(family.tower, n) for n in images
    )

    ours = flops.language_flops(replace(shape, vocab=0), tokens, [1])
    # torch counts the masked half of attention's scores too.
    ours += shape.pattern.count("*") * 4 * shape.heads * shape.head_dim * tokens * (tokens - 1) // 2
    theirs = 0
    for index, layer in enumerate(shape.pattern):
        if layer == "M":  # the scan is counted by convention; its projections are not
            ours -= (
                tokens * flops.SCAN_FLOPS * shape.mamba.heads * shape.mamba.head_dim * shape.mamba.state_dim
            )
            theirs += of(counts, f"layers.{index}.mixer.in_proj", f"layers.{index}.mixer.out_proj")
        else:
            theirs += of(counts, f"text_model.layers.{index}" if name == SMOLVLM else f"layers.{index}")
    assert ours == theirs


def test_a_branch_costs_what_its_sample_does_less_the_shared_prompt():
    shape = processor(OMNI).family.language
    alone = [flops.language_flops(shape, 50, [length]) for length in (3, 20)]
    prompt = flops.language_flops(shape, 50, [])
    assert flops.language_flops(shape, 50, [3, 20]) == sum(alone) - prompt
    head = alone[1] - flops.language_flops(replace(shape, vocab=0), 50, [20])
    assert head == 20 * 2 * shape.hidden * shape.vocab


def test_omnis_published_figure_without_the_usual_overcount():
    sliced = family_of(random_config("omni-slice")).language
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    whole = replace(sliced, pattern=pattern, moe=replace(sliced.moe, experts=128))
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

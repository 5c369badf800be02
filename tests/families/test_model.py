"""Every family in one process, against transformers."""

import math
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import family_of
from omnigrpo.core.hub.folder import HubWeights, metadata_files
from omnigrpo.core.layers.delta_net.spec import STATE_FLOPS, DeltaNetSpec
from omnigrpo.core.layers.flops import language_flops
from omnigrpo.core.layers.mamba.spec import SCAN_FLOPS, MambaSpec
from omnigrpo.core.planning.parameters import rank_blocks
from omnigrpo.core.recipes.train import ParallelSettings
from omnigrpo.core.verification.parity import check_parity
from tests.support.gradients import assert_same_gradients, gradients, transformers_gradients
from tests.support.models import (
    EVERY_FAMILY,
    converted,
    hub_folder,
    new_trainer,
    processor,
    recorded_groups,
    reference_model,
    round_trip,
    same_bits,
    source,
)

pytestmark = pytest.mark.parametrize("name", EVERY_FAMILY)


def test_the_round_trip_is_bit_exact_and_passes_the_parity_check(name, tmp_path):
    original = hub_folder(name)
    exported = round_trip(original, tmp_path)
    assert same_bits(original, exported)
    assert all((exported / file.name).read_bytes() == file.read_bytes() for file in metadata_files(original))
    assert check_parity(source(original), tmp_path / "ours") < 1e-4


@pytest.mark.parametrize("hub_names", [True, False], ids=["hub-names", "in-memory-names"])
def test_a_save_by_transformers_gives_the_same_layers_and_tensors(name, hub_names, tmp_path):
    saved = shutil.copytree(hub_folder(name), tmp_path / "saved", ignore=shutil.ignore_patterns("model*"))
    reference_model(name, torch.bfloat16).save_pretrained(saved, save_original_format=hub_names)
    original, exported = HubWeights(hub_folder(name)), HubWeights(round_trip(saved, tmp_path))
    assert converted(str(saved)).family.language == converted(name).family.language
    assert all(torch.equal(exported.read(it), original.read(it)) for it in original.shapes)


@pytest.mark.parametrize("share_prompts", [True, False], ids=["shared", "plain"])
def test_a_packed_row_has_the_logprobs_and_gradients_that_transformers_gives_each_sample(name, share_prompts):
    trainer = new_trainer(converted(name), share_prompts=share_prompts, freeze=[])
    groups = recorded_groups(name)
    (row,) = trainer.batch_builder.build(groups)[0][0].rows
    torch.testing.assert_close(trainer.logprobs([row])[0], row.targets.sampler_logprobs, atol=1e-4, rtol=0)
    _, ours = gradients(trainer, groups)
    assert_same_gradients(ours, transformers_gradients(name, groups, trainer.settings.loss), 1e-3)


def test_the_plan_counts_the_parameters_that_are_stored(name):
    family, counted, stored = processor(name).family, Counter(), Counter()
    for block in rank_blocks(family, ParallelSettings()):
        counted[block.part] += block.count
    for tensor_name, shape in HubWeights(hub_folder(name)).shapes.items():
        stored[family.locate(tensor_name, shape).part] += math.prod(shape)
    assert counted["language_model"] == stored["language_model"]
    assert counted == pytest.approx(stored, rel=0.01)


def test_a_config_is_written_from_the_keys_that_it_is_read_from(name):
    family = processor(name).family
    layers, block = family.language.layers, len(family.language.names.block)
    wider = replace(family.language, vocab=576, layers=layers + layers[-2 * block :])
    written = family_of(family.shrunken_config(wider, keep_widths=True, engine_tp=1))
    assert written.language == wider
    assert family_of(written.config.to_dict()).language == wider


def test_the_flops_are_what_torch_counts_in_transformers(name):
    family, model, group = processor(name).family, reference_model(name), recorded_groups(name)[2].group
    language, tower = family.language, family.tower
    if language.has_experts:  # the counter does not know the grouped product
        getattr(model, "language_model", model).set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        reference_logprobs(model, group.prompt, group.completions[0])
    counts = {module: sum(by_op.values()) for module, by_op in counter.get_flop_counts().items()}

    def counted(*endings):
        return sum(count for module, count in counts.items() if module.endswith(endings))

    images = [image.token_count for image in group.prompt.media]
    mergers = counted(".merger", *(f"merger_list.{level}" for level in range(language.deepstack_blocks)))
    whole = counted(".vision_model", ".visual") - mergers
    # The count takes every window as full, which those at an image's edges are not.
    slack = 0.01 if tower and tower.windowed_layers else 0
    assert whole == pytest.approx(sum(tower.flops(tokens) for tokens in images), rel=slack)
    projected = mergers + counted("projector", ".connector")
    assert projected == sum(2 * n * tower.projector_parameters for n in images)

    tokens = len(group.prompt.token_ids) + len(group.completions[0].token_ids) - 1
    ours, theirs = language_flops(language, tokens, [1]) - 2 * language.hidden * language.vocab, 0
    for index, layer in enumerate(language.layers):
        block, place = divmod(index, len(language.names.block))
        mixer = f"model.layers.{block}.{language.names.block[place][1]}"
        if isinstance(layer, DeltaNetSpec):  # as for Mamba, below
            ours -= tokens * STATE_FLOPS * layer.inner * layer.key_dim
            linears = (*(f"in_proj_{it}" for it in ("qkv", "z", "b", "a")), "out_proj")
            theirs += counted(*(f"layers.{block}.linear_attn.{it}" for it in linears))
            continue
        ours += layer.pair_flops * (tokens**2 - layer.pairs(tokens))  # torch counts the masked ones too
        if isinstance(layer, MambaSpec):  # the scan is counted by convention; its projections are not
            ours -= tokens * SCAN_FLOPS * layer.inner * layer.state_dim
            theirs += counted(f"{mixer}.in_proj", f"{mixer}.out_proj")
        else:
            theirs += counted(mixer)
    assert ours == theirs

"""The low precisions in the real trainer, emulated. Fifty steps of each are in tests/system."""

from collections import Counter
from itertools import combinations

import pytest
import torch

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.layers.coverage import (
    precision_notes,
    precision_problems,
    quantised_layers,
    quantised_weight_bytes,
)
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.moe.kernels import plain_experts
from omnigrpo.core.layers.moe.module import Experts
from omnigrpo.core.layers.moe.quantised import quantised_experts
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.formats import FORMATS, row_multiple
from omnigrpo.core.precision.linear import quantised_linear
from tests.support.kernels import ACTIVATIONS, assert_same_function, randn
from tests.support.models import OMNI, SMOLVLM, converted, new_trainer, recorded_groups, train_settings
from tests.support.precision import assert_exact_but_for_rounding

SLICE = family_of(random_config("omni-slice")).language
# A product's relative error. E5M2 with E4M3 gives about 6%, two E4M3s 4%, and E2M1 at random with E2M1 17%.
ERRORS = {"fp8": 0.07, "mxfp8": 0.05, "nvfp4": 0.2}


def emulating(precision, model=OMNI, **keys):
    return new_trainer(converted(model), precision=precision, emulate_precision=True, **keys)


def logprobs_of(trainer):
    (update,) = trainer.batch_builder.build(recorded_groups(OMNI)[1:2])[0]
    return torch.cat(trainer.logprobs(update.rows))


@pytest.mark.parametrize("name", FORMATS)
def test_a_misaligned_linear_layer_is_off_by_its_formats_rounding(name):
    assert_same_function(
        lambda x, weight: quantised_linear(x, weight, Arithmetic(FORMATS[name])),
        lambda x, weight: x @ weight.T,
        [randn(131, 1, 72).bfloat16(), randn(81, 72).bfloat16()],
        ERRORS[name],
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("activation", "parts"), ACTIVATIONS)
def test_experts_are_off_by_that_of_a_few_products(name, activation, parts):
    chosen = torch.tensor([1, 2, 4, 5])[randn(190, 4).argsort()[:, :3]]
    assert_same_function(
        lambda x, *rest: quantised_experts(x, chosen, *rest, activation, Arithmetic(FORMATS[name])),
        lambda x, *rest: plain_experts(x, chosen, *rest, activation),
        [x.bfloat16() for x in (randn(190, 72), randn(190, 3), randn(7, parts * 40, 72), randn(7, 72, 40))],
        2 * ERRORS[name],
    )


def test_no_precision_is_another_under_a_new_name():
    logprobs = [logprobs_of(emulating(precision)) for precision in ("bf16", *FORMATS)]
    assert all(0 < (first - second).abs().mean() < 1 for first, second in combinations(logprobs, 2))


def test_only_inner_layers_are_quantised_and_the_plan_counts_them():
    trainer = emulating("fp8")
    modules, kinds = trainer.policy.named_modules(), (ColumnLinear, RowLinear, Experts)
    quantised = {name: module for name, module in modules if isinstance(module, kinds) and module.arithmetic}
    layers = Counter(name.removeprefix("language.decoder.layers.").split(".")[0] for name in quantised)
    assert layers == {"1": 3, "2": 2, "3": 3, "4": 2}  # of ME*EME
    weights = sum(weight.numel() for module in quantised.values() for weight in module.parameters())
    assert quantised_weight_bytes(trainer.policy.family.language, trainer.settings, range(6)) == 2 * weights
    llama = family_of(random_config("tiny-qwen3") | {"num_hidden_layers": 30})
    assert quantised_layers(llama.language) == range(2, 58)


def test_weights_are_quantised_once_a_pass_and_never_go_stale(monkeypatch):
    trainer, casts = emulating("fp8", row_tokens=64), Counter()
    cast = Arithmetic.cast
    monkeypatch.setattr(Arithmetic, "cast", lambda self, x, role: casts.update([role]) or cast(self, x, role))
    trainer.train(recorded_groups(OMNI), step=1)
    assert casts["weight"] == 12 < casts["input"] / 2
    before = logprobs_of(trainer)
    trainer.policy.language.decoder.layers[1].mlp.experts.down.data.zero_()
    assert not torch.equal(logprobs_of(trainer), before)


def test_it_trains_around_a_frozen_language_model():
    metrics = emulating("fp8", freeze=["language_model", "router"]).train(recorded_groups(OMNI)[:1], step=1)
    assert metrics["grad_norm"] > 0


def test_ranks_that_share_tokens_and_experts_differ_from_fp32_only_by_rounding():
    assert_exact_but_for_rounding(OMNI, 2, precision="mxfp8", parallel={"tp": 2, "ep": 2})


@pytest.mark.parametrize(
    ("precision", "parallel", "multiple"),
    [
        ("bf16", {"tp": 8, "cp": 2}, 16),
        ("fp8", {}, 16),
        ("mxfp8", {"tp": 3}, 96),
        ("nvfp4", {"tp": 8, "cp": 2}, 256),
    ],
)
def test_rows_are_padded_for_the_format(precision, parallel, multiple):
    assert row_multiple(train_settings(precision=precision, parallel=parallel)) == multiple


def test_the_trainer_packs_such_rows():
    (update,) = emulating("nvfp4", row_tokens=100).batch_builder.build(recorded_groups(OMNI))[0]
    assert {len(row.token_ids) % 128 for row in update.rows} == {0}


def test_padded_shards_and_emulation_are_reported():
    assert precision_notes(SLICE, train_settings(precision="fp8", parallel={"tp": 4})) == []
    (note,) = precision_notes(SLICE, train_settings(precision="fp8", parallel={"tp": 8}))
    assert note.startswith("Mamba's input projection is 1288 x 2688") and note.endswith("1296 x 2688.")
    assert "emulated" in precision_notes(SLICE, train_settings(precision="nvfp4", emulate_precision=True))[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine may have the hardware")
@pytest.mark.parametrize("precision", FORMATS)
def test_without_the_hardware_it_is_refused(precision):
    with pytest.raises(UserError, match=r"has no GPU\. Set train\.emulate_precision=true"):
        new_trainer(converted(OMNI), precision=precision)


def test_native_fp8_refuses_gated_experts_that_it_would_pad():
    language = family_of(random_config("tiny-qwen3-moe") | {"moe_intermediate_size": 72}).language
    assert (
        "width (72) to be a multiple of 16"
        in precision_problems(language, train_settings(precision="fp8"))[0]
    )
    assert precision_problems(language, train_settings(precision="mxfp8")) == []


def test_a_model_with_no_inner_layer_is_refused():
    with pytest.raises(UserError, match="would change nothing"):
        emulating("fp8", SMOLVLM)

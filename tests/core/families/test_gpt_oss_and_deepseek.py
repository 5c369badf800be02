"""What is particular to GPT-OSS and DeepSeek-V3. tests/families has what every family passes."""

import json
import math
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from omnigrpo.core.data.responses import grade_file
from omnigrpo.core.data.source import processor_identity
from omnigrpo.core.data.targets import TargetFormat
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Columns, Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.processor_files import chat_template
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.planning.released import MODELS
from omnigrpo.core.publishing.defaults import changed_files, write_defaults
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.grader import Grader, Responses
from omnigrpo.core.rollouts.engine import Sampling
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.models import hub_folder, processor, reference_model, round_trip, same_bits, source
from tests.support.rollouts import matching_trainer, requests, tmpe
from tests.support.saved_models import copy_of, edit_json

GPT_OSS, DEEPSEEK = "random:tiny-gpt-oss", "random:tiny-deepseek-v3"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize("name", [GPT_OSS, DEEPSEEK])
def test_completions_longer_than_the_window_and_a_page_have_transformers_logprobs(name):
    trainer, model = matching_trainer(name), reference_model(name)
    engine = engine_on(trainer, processor(name), GenerationSettings())
    groups = engine.generate(requests(name)[2:], Sampling(2, 80, ignore_stop=True))
    for group in groups:
        for completion in group.completions:
            expected = reference_logprobs(model, group.prompt, completion).tolist()
            assert list(completion.logprobs) == pytest.approx(expected, abs=1e-4)
    assert tmpe(trainer, [RewardedGroup(it, [0.0, 1.0]) for it in groups]) < 1.0001


@pytest.mark.parametrize(
    ("name", "billions"), [("openai/gpt-oss-120b", 116.83), ("deepseek-ai/DeepSeek-V3", 671.03)]
)
def test_the_released_sizes_give_the_published_parameter_counts(name, billions):
    import transformers

    with torch.device("meta"):
        model = getattr(transformers, (family := MODELS[name]).reference_class)(family.config)
    ours = sum(math.prod(tensor.shape) for tensor in family.model_tensors)
    assert ours == sum(tensor.numel() for tensor in model.state_dict().values())
    assert round(ours / 1e9, 2) == billions


def e2m1(code):
    """A sign, two bits of exponent with a bias of 1, and one of mantissa; exponent 0 is subnormal."""
    exponent, mantissa = code >> 1 & 3, code & 1
    return (-1) ** (code >> 3) * ((1 + mantissa / 2) * 2 ** (exponent - 1) if exponent else mantissa / 2)


def test_mxfp4_experts_are_dequantised_as_the_format_defines(tmp_path):
    folder, generator, draw = copy_of(GPT_OSS, tmp_path), torch.Generator().manual_seed(0), random.Random(0)
    tensors, packed = load_file(folder / "model.safetensors"), {}
    for name in [it for it in tensors if ".experts." in it and not it.endswith("_bias")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(
            256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8
        )
        packed[name] = (
            blocks,
            torch.randint(110, 135, blocks.shape[:3], generator=generator, dtype=torch.uint8),
        )
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = packed[name]
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    exported = HubWeights(out := round_trip(folder, tmp_path))
    assert len(packed) == 6 and "quantization_config" not in json.loads((out / "config.json").read_text())
    for name, (blocks, scales) in packed.items():
        found = exported.read(name)
        assert torch.equal(found, convert_moe_packed_tensors(blocks, scales))
        for expert, column, row in (map(draw.randrange, found.shape) for _ in range(200)):
            byte, scale = (
                int(blocks[expert, row].flatten()[column // 2]),
                int(scales[expert, row, column // 32]),
            )
            assert found[expert, column, row] == e2m1(byte >> 4 * (column % 2) & 15) * 2.0 ** (scale - 127)


def test_deepseeks_mtp_layer_is_carried_along(tmp_path):
    folder = copy_of(DEEPSEEK, tmp_path)
    layer = {
        f"model.layers.3.{it}.weight": torch.randn(96, 64) for it in ("eh_proj", "mlp.experts.0.down_proj")
    }
    save_file(load_file(folder / "model.safetensors") | layer, folder / "model.safetensors")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert same_bits(folder, round_trip(folder, tmp_path))


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (f"{ANALYSIS}It may be \\boxed{{3}}.{FINAL}\\boxed{{4}}", 1),
        (f"{ANALYSIS}It is \\boxed{{4}}.{FINAL}\\boxed{{3}}", 0.1),
        (f"{ANALYSIS}It is \\boxed{{4}}", 0),
        (f"{ANALYSIS}So </think> \\boxed{{4}}", 0),
        ("<|channel|>final<|message|>\\boxed{4}", 1),
        ("<|message|>\\boxed{4}", 0),
        (f"{ANALYSIS}Hm.{FINAL}\\boxed{{3}}<|end|><|start|>assistant{ANALYSIS}\\boxed{{4}}", 0.1),
        (f"{ANALYSIS}I need no <think> tag.{FINAL}\\boxed{{4}}", 1),
    ],
)
def test_answers_are_read_from_the_final_channel(response, reward, tmp_path):
    text = processor(GPT_OSS).decode(processor(GPT_OSS).tokenize(response + "<|return|>"))
    settings = RewardSettings(answer_format="boxed", weights={"format": 0.1, "exact": 0.9})
    with Grader(settings, False) as grader:
        ((grade,),) = grader.grade_groups([Responses([text], Example("row", "2 + 2?", "4"))])
    assert grade.reward == pytest.approx(reward)
    if response.startswith("<|channel|>"):
        (file := tmp_path / "rows.jsonl").write_text(json.dumps({"response": response, "answer": "4"}))
        assert grade_file(file, settings)[0].reward == grade.reward


def test_a_warm_up_target_may_be_written_in_channels():
    response, own = f"{ANALYSIS}Add.{FINAL}4<|return|>", processor(GPT_OSS)
    group, _ = TargetFormat.of(Recipe()).encode(
        Example("row", "?", "4", columns=Columns(response=response)), own
    )
    assert list(group.completions[0].token_ids) == own.tokenize(response)


def test_a_warm_up_target_is_taught_in_channels_and_reads_back():
    own, draw = processor(GPT_OSS), random.Random(0)
    prompt = own.encode(Example("row", "2 + 2?", "4"))
    taught = own.decode(own.encode_response(prompt, "<think>Add.</think>\n4"), with_stops=True)
    assert taught == f"{ANALYSIS}Add.{FINAL}4<|return|>"
    for _ in range(200):
        thought, answer = ("".join(draw.choices("ab<|>\\{ ", k=9)).strip() for _ in range(2))
        for text in (answer, f"<think>{thought}</think>{answer}"):
            assert own.decode(own.encode_response(prompt, text)) == text


def test_the_reasoning_effort_reaches_the_prompt_the_data_and_the_published_template(tmp_path):
    folder, question = copy_of(GPT_OSS, tmp_path), Example("row", "2 + 2?", "4")
    system = (  # the release's template also reads it inside a macro
        "{% macro system() %}{% if reasoning_effort is not defined %}{% set reasoning_effort = 'medium' %}"
        "{% endif %}Reasoning: {{ reasoning_effort }}{% endmacro %}{{ system() }}"
    )
    (template := folder / "chat_template.jinja").write_text(system + chat_template(folder))
    recipes = [Recipe(model={"reasoning_effort": it}) for it in (None, "low")]
    usual, low = (Processor(folder, it.model).encode(question).text for it in recipes)
    assert usual.startswith("Reasoning: medium") and low == usual.replace("medium", "low")
    assert len({processor_identity(folder, it) for it in recipes}) == 2
    write_defaults(folder, recipes[1].model)
    assert Processor(folder, recipes[0].model).encode(question).text == low
    assert template.name not in changed_files(folder, recipes[1].model)
    with pytest.raises(UserError, match=r"Unset model\.reasoning_effort"):
        Processor(hub_folder(DEEPSEEK), recipes[1].model)


@pytest.mark.parametrize("key", ["scoring_func", "topk_method"])
def test_a_deepseek_that_vllm_would_route_by_its_own_defaults_is_exported_first(key, tmp_path):
    config = json.loads((file := copy_of(DEEPSEEK, tmp_path) / "config.json").read_text())
    assert source(file.parent).is_servable
    file.write_text(json.dumps({name: it for name, it in config.items() if name != key}))
    assert not source(file.parent).is_servable and source(round_trip(file.parent, tmp_path)).is_servable


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tiny-gpt-oss", {"swiglu_limit": 5.0}),
        ("tiny-gpt-oss", {"layer_types": ["chunked_attention"] * 3}),
        ("tiny-gpt-oss", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("tiny-deepseek-v3", {"q_lora_rank": None}),
        ("tiny-deepseek-v3", {"scoring_func": "softmax"}),
        ("tiny-deepseek-v3", {"rope_interleave": False}),
    ],
    ids=str,
)
def test_a_setting_that_we_would_compute_wrongly_is_refused(name, change):
    with pytest.raises(UserError, match=next(iter(change))):
        family_of(random_config(name) | change)

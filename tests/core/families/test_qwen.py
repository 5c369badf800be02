"""What is particular to Qwen's vision-language families. tests/families has what every family passes."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from omnigrpo.core.data.source import pin_coordinates
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.groups import Completion, Group, RewardedGroup, opens_thinking
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.planning.engines import engine_problems
from omnigrpo.core.planning.released import MODELS
from omnigrpo.core.publishing.defaults import changed_files, write_defaults
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.rewards import Resizing
from omnigrpo.core.recipes.train import ParallelSettings
from omnigrpo.core.rewards.boxes import as_response, iou
from omnigrpo.core.rewards.formats import instruction
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.verification.parity import check_parity
from tests.support.engines import new_engine
from tests.support.gradients import assert_same_gradients, gradients, transformers_gradients
from tests.support.models import (
    OMNI,
    converted,
    hub_folder,
    image_file,
    new_trainer,
    processor,
    reference_model,
    round_trip,
    same_bits,
    source,
)
from tests.support.rollouts import matching_trainer, tmpe
from tests.support.saved_models import copy_of

QWEN25, QWEN3, QWEN35 = "random:tiny-qwen2.5-vl", "random:tiny-qwen3-vl", "random:tiny-qwen3.5"
LIMITS = {"min_pixels": 9000, "max_pixels": 20000}
SMALL_AND_LARGE = Example("row", "<image><image>?", "", (image_file(40, 30), image_file(400, 250)))


def with_older_limits(name, scratch):
    """As Qwen2.5-VL was released: in a file of the image processor's own, and under other keys."""
    folder = copy_of(name, scratch)
    stored = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    own = stored["image_processor"] | {"min_pixels": 3136, "max_pixels": 12845056}
    del own["size"]
    own["processor_class"] = stored["processor_class"]
    (folder / "preprocessor_config.json").write_text(json.dumps(own))
    return folder


def test_an_image_is_resized_as_transformers_resizes_it():
    draw = random.Random(0)
    for _ in range(2000):
        width, height = draw.randint(15, 2500), draw.randint(15, 2500)
        multiple, least = draw.choice([28, 32]), draw.randint(1, 500_000)
        most = least + draw.randint(0, 2_000_000)
        ours = Resizing(multiple=multiple, min_pixels=least, max_pixels=most).of(width, height)
        assert ours[::-1] == smart_resize(height, width, multiple, least, most)


@pytest.mark.parametrize(("name", "copy"), [(QWEN25, with_older_limits), (QWEN3, copy_of)])
def test_the_published_processor_has_the_recipes_limits_and_thinking(name, copy, tmp_path):
    folder, settings = copy(name, tmp_path), ModelSettings(**LIMITS, thinking=True)
    scored = Processor(folder, settings).encode(SMALL_AND_LARGE)
    unlimited = Processor(folder, ModelSettings()).encode(SMALL_AND_LARGE)
    assert scored.media[0].token_count > unlimited.media[0].token_count
    assert scored.media[1].token_count < unlimited.media[1].token_count
    assert opens_thinking(scored.text) and not opens_thinking(unlimited.text)

    write_defaults(folder, settings)
    content = [*({"type": "image", "image": it.image} for it in scored.media), {"type": "text", "text": "?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": content}], **options
    )
    assert inputs["input_ids"][0].tolist() == list(scored.token_ids)
    assert torch.equal(inputs["pixel_values"], torch.cat([it.pixels["pixel_values"] for it in scored.media]))
    assert changed_files(folder, settings) == {}


def test_a_published_default_for_thinking_gives_way_to_the_next_recipes(tmp_path):
    write_defaults(folder := copy_of(QWEN35, tmp_path), ModelSettings(thinking=True))
    prompts = [Processor(folder, ModelSettings(thinking=it)).encode(SMALL_AND_LARGE) for it in (None, False)]
    assert [opens_thinking(it.text) for it in prompts] == [True, False]


def test_vllm_sees_images_within_the_recipes_limits(tmp_path):
    name = str(with_older_limits(QWEN25, tmp_path))
    engine = new_engine(name, model=LIMITS)
    prompt = engine.processor.encode(SMALL_AND_LARGE)
    assert [it.token_count for it in prompt.media] == [12, 18]
    (group,) = engine.generate([Request(prompt, 0)], Sampling(2, 8))
    assert tmpe(matching_trainer(name), [RewardedGroup(group, [0.0, 1.0])]) < 1.001


@pytest.mark.parametrize(
    ("keys", "message"), [(LIMITS, "no limits on pixels"), ({"thinking": True}, "switch")]
)
def test_a_key_that_the_model_would_ignore_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        Processor(hub_folder(OMNI), ModelSettings(**keys))


@pytest.mark.parametrize(
    ("model", "given", "answer", "unit"),
    [
        ({"source": QWEN3}, {}, "[250, 200, 500, 600]", "from 0 to 1000"),
        ({"source": QWEN35}, {"responses": "0-1"}, "[0.25, 0.2, 0.5, 0.6]", "from 0 to 1 "),
        ({"source": QWEN25}, {}, "[98, 50.4, 196, 151.2]", "in pixels"),  # of 392 x 252
        ({"source": QWEN25, **LIMITS}, {}, "[42, 16.8, 84, 50.4]", "in pixels"),  # of 168 x 84
        ({"source": OMNI}, {}, "[100, 50, 200, 150]", "in pixels"),
    ],
)
def test_iou_asks_for_and_reads_the_familys_coordinates(model, given, answer, unit):
    rewards = pin_coordinates(Recipe(model=model, rewards={"weights": {"iou": 1}, "iou": given})).rewards
    row = Example("row", "<image>Where?", "[100, 50, 200, 150]", (image_file(400, 250),))
    assert unit in instruction(rewards) and as_response(row, rewards.iou) == answer
    assert iou(answer, row, rewards.iou) == pytest.approx(1)
    assert answer == row.answer or iou(row.answer, row, rewards.iou) < 0.95


def test_the_delta_nets_branches_continue_prompts_of_several_chunks():
    """The lengths end inside a chunk, at its end, and within the convolution's reach of a start."""
    draw, model, groups = random.Random(0), reference_model(QWEN35), []
    for letters, lengths in ((130, (2, 64, 150)), (45, (65, 1, 3))):
        prompt, completions = processor(QWEN35).encode(Example("row", "a" * letters, "")), []
        for ids in (tuple(draw.randrange(10, 256) for _ in range(length)) for length in lengths):
            logprobs = reference_logprobs(model, prompt, Completion(ids, (), "stop"))
            completions.append(Completion(ids, tuple(logprobs.tolist()), "stop"))
        groups.append(RewardedGroup(Group(prompt, tuple(completions)), [0.0, 1.0, 0.3]))
    assert len(groups[1].group.prompt.token_ids) == 64
    trainer = new_trainer(converted(QWEN35), freeze=["tower", "projector"], prompts_per_step=2)
    (row,) = trainer.batch_builder.build(groups)[0][0].rows
    torch.testing.assert_close(trainer.logprobs([row])[0], row.targets.sampler_logprobs, atol=1e-4, rtol=0)
    _, ours = gradients(trainer, groups)
    assert_same_gradients(ours, transformers_gradients(QWEN35, groups, trainer.settings.loss), 1e-3)


def test_the_mtp_head_is_carried_along(tmp_path):
    folder = copy_of(f"{QWEN35}-moe", tmp_path)
    head = {"mtp.fc.weight": (96, 192), "mtp.layers.0.mlp.experts.gate_up_proj": (8, 128, 96)}
    head = {name: torch.randn(shape).bfloat16() for name, shape in head.items()}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    assert same_bits(folder, round_trip(folder, tmp_path))


@pytest.mark.parametrize("name", [QWEN35, f"{QWEN3}-moe"])
def test_a_block_fp8_release_is_dequantised(name, tmp_path):
    folder, expected = copy_of(name, tmp_path), {}
    tensors = load_file(folder / "model.safetensors")
    for key, weight in list(tensors.items()):
        if "language_model.layers" in key and key.removesuffix(".weight").endswith(("_proj", "_qkv", "_z")):
            blocks = (*weight.shape[:-2], *(-(-size // 128) for size in weight.shape[-2:]))
            scales = 2.0 ** torch.randint(-9, -5, blocks, generator=torch.Generator().manual_seed(0))
            each = torch.kron(scales, torch.ones(128, 128))[..., : weight.shape[-2], : weight.shape[-1]]
            tensors |= {key: (weight / each).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
            expected[key] = (tensors[key].float() * each).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    quantisation = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))
    exported = HubWeights(round_trip(folder, tmp_path))
    assert len(expected) > 10 and all(torch.equal(exported.read(key), it) for key, it in expected.items())
    assert check_parity(source(folder), tmp_path / "ours") < 1e-4


@pytest.mark.parametrize(
    ("name", "gpus", "refused"), [(QWEN35, 1, True), (QWEN35, 0, False), (QWEN3, 1, False)]
)
def test_fp32_is_refused_where_vllms_delta_rule_lacks_it(name, gpus, refused):
    recipe = Recipe(
        generation={"engine": "vllm"}, train={"precision": "fp32"}, cluster={"gpus_per_node": gpus}
    )
    assert ("in fp32" in " ".join(engine_problems(recipe, processor(name).family, None))) == refused


def test_a_first_stage_that_lacks_a_deepstack_block_is_refused():
    language = processor(QWEN3).family.language
    assert language.layout_problems(ParallelSettings(pp=2), 2) == []
    assert "take image features" in " ".join(language.layout_problems(ParallelSettings(pp=4), 4))


@pytest.mark.parametrize(
    "change", [{"rope_type": "yarn"}, {"mrope_interleaved": False}, {"mrope_section": [7, 5, 5]}], ids=str
)
def test_positions_that_we_would_compute_wrongly_are_refused(change):
    config = random_config("tiny-qwen3-vl")
    config["text_config"]["rope_parameters"] |= change
    with pytest.raises(UserError, match=next(iter(change))):
        family_of(config)


@pytest.mark.parametrize("name", [it for it in MODELS if it.startswith("Qwen/")])
def test_the_recipes_models_have_the_tensors_that_transformers_builds(name):
    import transformers

    with torch.device("meta"):
        model = getattr(transformers, (family := MODELS[name]).reference_class)(family.config)
    ours = sum(torch.Size(tensor.shape).numel() for tensor in family.model_tensors)
    assert ours == sum(weight.numel() for weight in model.parameters())

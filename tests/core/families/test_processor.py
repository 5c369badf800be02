"""Our prompts against those of transformers' own processors."""

import shutil

import pytest
import torch
from transformers import AutoProcessor

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.images import decode_image
from omnigrpo.core.recipes.model import ModelSettings
from tests.support.models import HYBRID, OMNI, examples, hub_folder, image_file, model_settings, processor


def assert_same_prompt(ours, example, theirs):
    prompt = ours.encode(example)
    images = [decode_image(file.data) for file in example.images]
    expected = theirs(text=prompt.text, images=images or None, return_tensors="pt", add_special_tokens=False)
    assert list(prompt.token_ids) == expected["input_ids"][0].tolist()
    assert ours.prompt_length(example.question, [image.size for image in images]) == len(prompt.token_ids)
    if images:
        pixels = torch.cat([media.pixels["pixel_values"] for media in prompt.media])
        assert torch.equal(pixels, expected["pixel_values"].view_as(pixels))


@pytest.mark.parametrize("split", [False, True], ids=["whole", "tiled"])
def test_the_real_smolvlms_prompts(split):
    settings = ModelSettings(split_images=split)
    folder = resolve_model(settings).metadata_folder()
    ours, theirs = (
        Processor(folder, settings),
        AutoProcessor.from_pretrained(folder, do_image_splitting=split),
    )
    for example in examples(OMNI)[:3]:
        assert_same_prompt(ours, example, theirs)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "How many?"}]}]
    assert ours.encode(examples(OMNI)[0]).text == theirs.apply_chat_template(turn, add_generation_prompt=True)


def test_omnis_prompts():
    theirs = AutoProcessor.from_pretrained(hub_folder(OMNI))
    for example in examples(OMNI):
        assert_same_prompt(processor(OMNI), example, theirs)


@pytest.mark.parametrize(
    ("question", "turn"),
    [
        ("<image>How many?", "<image>\nHow many?"),
        ("<image>\nHow many?", "<image>\nHow many?"),
        ("<image><image>Which?\n\nA. 1", "<image>\n<image>\nWhich?\n\nA. 1"),
        ("Is <image> like <image>", "Is\n<image>\nlike\n<image>"),
    ],
)
def test_omni_has_each_image_on_a_line_of_its_own(question, turn):
    images = (image_file(64, 64),) * question.count("<image>")
    assert processor(OMNI).encode(Example("a", question, "", images)).text == f"<s>user: {turn}\nassistant:"


def test_the_full_size_omni_makes_the_published_token_counts():
    settings = model_settings("random:omni-slice")
    full = Processor(resolve_model(settings).metadata_folder(), settings)
    bare = full.prompt_length("", []) + 2
    sizes = [(480, 320), (512, 512), (1920, 1080)]
    assert [full.prompt_length("<image>", [size]) - bare for size in sizes] == [280, 256, 2040]


def test_a_template_that_opens_the_thinking_is_noticed(tmp_path):
    folder = shutil.copytree(hub_folder(OMNI), tmp_path / "model")
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("<think>\n")
    assert Processor(folder, model_settings(OMNI)).opens_thinking and not processor(OMNI).opens_thinking


def test_images_that_cannot_be_placed_are_refused():
    with pytest.raises(UserError, match="2 image placeholders for 1 images"):
        processor(OMNI).encode(Example("a", "<image><image>", "", (image_file(8, 8),)))
    with pytest.raises(UserError, match="too thin"):
        processor(OMNI).prompt_length("<image>", [(4000, 3)])
    with pytest.raises(UserError, match="takes no images"):
        processor(HYBRID).prompt_length("<image>", [(64, 64)])

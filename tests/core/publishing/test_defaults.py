"""Loaded with defaults and asked as its card says, a model sees the tokens and pixels that were scored."""

import io
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, GenerationConfig

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.example import Example, ImageFile
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.images import decode_image
from omnigrpo.core.publishing.card import model_card
from omnigrpo.core.publishing.defaults import changed_files, write_defaults
from omnigrpo.core.publishing.prompting import Prompting
from omnigrpo.core.recipes.model import ModelSettings
from tests.support.models import HYBRID, OMNI, SMOLVLM, image_file
from tests.support.published import cards_program, program_text
from tests.support.saved_models import copy_of, edit_json, end_turns, keep_batching

INSTRUCTION = 'Put "it" in \\boxed{}.'


def with_transparency():
    image = decode_image(image_file(120, 50).data)
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(encoded := io.BytesIO(), "PNG")
    return ImageFile("clear", encoded.getvalue())


def publish(folder, settings, takes_images=True):
    write_defaults(folder, settings)
    prompting = Prompting(settings, INSTRUCTION, 3)
    card = model_card("mine", "base", {}, None, takes_images=takes_images, prompting=prompting)
    (folder / "README.md").write_text(card)
    return card


def resave_processor(folder):
    AutoProcessor.from_pretrained(folder).save_pretrained(folder)


def lose_processor(folder):
    (folder / "processor_config.json").unlink()


def take_only_strings(folder):
    (folder / "chat_template.jinja").unlink()
    template = "{% for turn in messages %}{{ '<s>' + turn.content + '</s>' }}{% endfor %}"
    edit_json(folder / "chat_template.json", chat_template=template)


CASES = {
    "one tile": (SMOLVLM, False, lambda _: None),
    "tiles": (SMOLVLM, True, lambda it: edit_json(it / "preprocessor_config.json", do_image_splitting=False)),
    "a processor in one file": (SMOLVLM, False, resave_processor),
    "a tokenizer that cuts": (SMOLVLM, False, lambda it: keep_batching(it, truncation=20, padding=20)),
    "a length in its config": (
        SMOLVLM,
        False,
        lambda it: edit_json(it / "tokenizer_config.json", max_length=20),
    ),
    "omni": (OMNI, False, lambda _: None),
    "omni with other colours": (OMNI, False, lambda it: edit_json(it / "config.json", norm_mean=[0.1] * 3)),
    "omni with no processor": (OMNI, False, lose_processor),
    "omni with an older template": (OMNI, False, take_only_strings),
}


@pytest.mark.parametrize(("name", "split", "save"), CASES.values(), ids=CASES)
def test_the_cards_program_sends_what_was_scored(name, split, save, tmp_path, monkeypatch):
    save(folder := copy_of(name, tmp_path))
    settings, image = ModelSettings(split_images=split), with_transparency()
    example = Example("row", f"<image>How many?\n{INSTRUCTION}", "", (image,))
    scored = Processor(folder, settings).encode(example)

    assert f"\n    {INSTRUCTION}\n" in publish(folder, settings)
    (program := cards_program(folder, monkeypatch)).ask("How many?", io.BytesIO(image.data))
    assert program.inputs["input_ids"][0].tolist() == list(scored.token_ids)
    assert torch.equal(
        program.inputs["pixel_values"].flatten(), scored.media[0].pixels["pixel_values"].flatten()
    )
    # The next training starts from this folder.
    assert Processor(folder, settings).encode(example).token_ids == scored.token_ids
    assert changed_files(folder, settings) == {}


def test_the_real_smolvlm_gets_one_tile(tmp_path):
    source = resolve_model(ModelSettings()).metadata_folder()
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert changed_files(folder, ModelSettings(split_images=True)) == {}
    write_defaults(folder, ModelSettings())
    scored = Processor(source, ModelSettings()).encode(
        Example("row", "<image>?", "", (image_file(512, 512),))
    )
    turn = {
        "role": "user",
        "content": [{"type": "image", "image": scored.media[0].image}, {"type": "text", "text": "?"}],
    }
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert inputs["input_ids"][0].tolist() == list(scored.token_ids)
    assert torch.equal(inputs["pixel_values"][0], scored.media[0].pixels["pixel_values"])


def test_generate_stops_where_we_do_and_has_no_penalty(tmp_path):
    end_turns(folder := copy_of(SMOLVLM, tmp_path))
    edit_json(folder / "generation_config.json", eos_token_id=2, repetition_penalty=1.3, pad_token_id=0)
    write_defaults(folder, ModelSettings())
    config = GenerationConfig.from_pretrained(folder)
    assert tuple(config.eos_token_id) == Processor(folder, ModelSettings()).stop_token_ids == (2, 9)
    assert (config.repetition_penalty or 1, config.pad_token_id) == (1, 0)


def test_a_text_models_program_runs_as_the_card_says(tmp_path, monkeypatch):
    card = publish(folder := copy_of(HYBRID, tmp_path), ModelSettings(), takes_images=False)
    answer = (program := cards_program(folder, monkeypatch)).ask("Why?")
    scored = Processor(folder, ModelSettings()).encode(Example("row", f"Why?\n{INSTRUCTION}", ""))
    assert program.inputs["input_ids"][0].tolist() == list(scored.token_ids)
    (folder / "ask.py").write_text(program_text(card))
    assert subprocess.check_output([sys.executable, "ask.py", "Why?"], cwd=folder).decode() == f"{answer}\n"


def test_the_card_of_a_model_with_channels_shows_them_and_names_its_effort(tmp_path, monkeypatch):
    folder, prompting = (
        copy_of("random:tiny-gpt-oss", tmp_path),
        Prompting(ModelSettings(reasoning_effort="low"), "", 3),
    )
    card = model_card("mine", "base", {}, None, takes_images=False, prompting=prompting, has_channels=True)
    (folder / "README.md").write_text(card)
    said, program = "<|channel|>final<|message|>4", cards_program(folder, monkeypatch)
    reply = torch.tensor([Processor(folder, ModelSettings()).tokenize(said)])
    program.model.generate = lambda input_ids, **_: torch.cat([input_ids, reply], dim=1)
    assert program.ask("2 + 2?") == said and "`reasoning_effort` was `low`" in card

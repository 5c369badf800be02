import io

import numpy as np
import pytest
from PIL import Image

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.data.preview import preview
from omnigrpo.core.data.prompts import PromptFormat
from omnigrpo.core.data.rows import Drop, RawRow
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Columns, Example, Turn
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.publishing.card import model_card
from omnigrpo.core.publishing.defaults import write_defaults
from omnigrpo.core.publishing.prompting import Prompting
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from tests.support.data import encoded, every_example, json_lines, picture, write
from tests.support.models import HYBRID, OMNI, SMOLVLM, image_file, processor
from tests.support.published import cards_program
from tests.support.saved_models import copy_of

ROW = RawRow(
    "Which?",
    "B",
    (),
    options=("A. cat", "B. dog"),
    columns=Columns(chart_type="{{ 7 * 7 }}", options=["cat", "dog"]),
)


def asked(*overrides, row=ROW):
    return PromptFormat.of(load_recipe(None, ["rewards.answer_format=bare", *overrides])).apply(
        row, ["image"]
    )[:2]


@pytest.mark.parametrize(
    ("override", "question"),
    [
        ("prompt.instruction=auto", "<image>Which?\nA. cat\nB. dog\nGive a very brief answer."),
        ("prompt.instruction=Say: {it}.", "<image>Which?\nA. cat\nB. dog\nSay: {it}."),
        *[
            (f"prompt.instruction={it}", "<image>Which?\nA. cat\nB. dog")
            for it in ("", "off", "false", "null")
        ],
    ],
)
def test_the_instruction_can_be_replaced_or_turned_off(override, question):
    assert asked(override) == ((), question)


@pytest.mark.parametrize(
    ("template", "question"),
    [
        ("A {{ Chart_Type }}: <image> {{ content }}", "A {{ 7 * 7 }}: <image> Which?\nA. cat\nB. dog"),
        ("{{ question }} {{ options | join('/') }}", "<image>Which? cat/dog"),
    ],
)
def test_a_template_shows_columns_as_text_and_the_options_once(template, question):
    assert asked(f"prompt.template={template}", "prompt.instruction=off") == ((), question)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ chart_typo }}", "'chart_typo' is undefined; the row's columns are: chart_type, options"),
        ("{{ question.__class__.__mro__ }}", "unsafe"),
        ("{{ options.pop() }}", "unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
    ],
)
def test_a_template_reaches_nothing_but_the_row(template, cause):
    with pytest.raises(Drop, match=cause):
        asked(f"prompt.template={template}")


@pytest.mark.parametrize(
    ("template", "remedy"), [("Q: {question}", "{{ question }}"), ("{{ a", "not valid Jinja")]
)
def test_a_template_that_is_not_jinja_is_refused(template, remedy):
    with pytest.raises(UserError, match=remedy):
        asked(f"prompt.template={template}")


def test_a_rows_own_system_message_comes_before_the_recipes():
    own = RawRow("?", "a", (), history=(Turn("system", "Mine."),))
    assert [asked("prompt.system=Ours.", row=row)[0] for row in (ROW, own)] == [
        (("system", "Ours."),),
        own.history,
    ]


def test_a_chat_template_that_leaves_the_system_message_out_is_refused(tmp_path):
    template = "{% for it in messages if it.role != 'system' %}{{ it.content }}{% endfor %}"
    write((folder := copy_of(HYBRID, tmp_path)) / "chat_template.jinja", template)
    with pytest.raises(UserError, match="leaves system messages out"):
        Processor(folder, ModelSettings()).prompt_length("?", [], [Turn("system", "Be brief.")])


def smooth(seed):
    return picture(seed, (4, 3)).resize((90, 50))


@pytest.mark.parametrize("model", [SMOLVLM, OMNI])
def test_preview_shows_what_preparation_stores_and_the_pixels_that_the_model_gets(model, tmp_path):
    for seed in range(3):
        write(tmp_path / f"{seed}.png", encoded(smooth(seed)))
    rows = write(
        tmp_path / "rows.jsonl",
        json_lines({"image": f"{it}.png", "thing": "cat", "bbox": [9, 5, 45, 25]} for it in range(3)),
    )
    asking = {"system": "You find things.", "template": "Where is the {{ thing }}?"}
    rewards = {"weights": {"iou": 1, "format": 1}, "iou": {"responses": "0-100"}}
    recipe = load_recipe(
        None, [f"model.source={model}", f"data.source={rows}"], {"prompt": asking, "rewards": rewards}
    )
    prepare(recipe, tmp_path / "out")
    stored = {it.id: processor(model).encode(it) for it in every_example(PreparedData(tmp_path / "out"))}
    for shown in preview(recipe, 3, tmp_path / "preview")["prompts"]:
        prompt = stored.pop(shown["id"])
        assert (shown["text"], shown["tokens"]) == (prompt.text, len(prompt.token_ids))
        assert "system: You find things." in shown["text"] and "Where is the cat?" in shown["text"]
        assert (shown["right_response"], shown["rewards"]) == (
            "<answer>[10, 10, 50, 50]</answer>",
            {"iou": 1, "format": 1},
        )
        seen, media = Image.open(shown["images"][0]["files"][0]), prompt.media[0]
        assert np.asarray(seen).size == media.pixels["pixel_values"].numel()
        assert np.abs(np.asarray(seen, float) - np.asarray(media.image.resize(seen.size))).mean() < 2
    assert not stored


@pytest.mark.parametrize("model", [SMOLVLM, OMNI, HYBRID])
@pytest.mark.parametrize(
    "template", [None, "A {{ kind }}:\n```\n{{ question }}", "Look: <image> {{ question }}"]
)
def test_the_cards_program_sends_the_prompt_of_training(model, template, tmp_path, monkeypatch):
    images = [] if model == HYBRID else [image_file(120, 50)]
    system, template = (
        'Be "brief".\n```\nReally.',
        template and template.replace("<image>", "<image>" * len(images)),
    )
    row = RawRow("How many?", "", (), columns=Columns(kind="chart"))
    history, question, _ = PromptFormat("", system, template).apply(row, images)
    write_defaults(folder := copy_of(model, tmp_path), ModelSettings())
    trained = Processor(folder, ModelSettings()).encode(
        Example("row", question, "", tuple(images), history=history)
    )
    prompting = Prompting(ModelSettings(), "", 2, system, template)
    write(
        folder / "README.md",
        model_card("mine", "base", {}, None, takes_images=bool(images), prompting=prompting),
    )
    program = cards_program(folder, monkeypatch)
    program.ask("How many?", *(io.BytesIO(it.data) for it in images), *["kind=chart"] * bool(template))
    assert program.inputs["input_ids"][0].tolist() == list(trained.token_ids)

"""What the warm-up teaches for a row, from users' tables through preparation."""

import json
import shutil

import pytest

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.data.preview import preview
from omnigrpo.core.data.rows import Drop, Reason, attempt
from omnigrpo.core.data.targets import TargetFormat
from omnigrpo.core.example import Columns, Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rewards.grader import Grader
from tests.support.data import every_example, json_lines, png, write, write_parquet
from tests.support.models import EVERY_FAMILY, OMNI, hub_folder, image_file, model_settings, processor

WORKED = "One and two. <answer>3</answer>"
ASKING = {"role": "user", "content": "<image>How many?"}
PLAIN = {"question": "How many?", "answer": "3"}


def recipe_with(*overrides):
    return load_recipe(None, [f"model.source={OMNI}", "model.context=512", "sft.steps=1", *overrides])


def table(folder, row, name="rows.jsonl"):
    rows = [{"image": write(folder / f"{seed}.png", png(seed)).name} | row for seed in range(3)]
    if name.endswith(".parquet"):
        write_parquet(folder / name, rows)
    else:
        write(folder / name, json_lines(rows))
    return f"data.source={folder / name}"


def replying(content, **more):
    return {"messages": [ASKING, {"role": "assistant", "content": content, **more}]}


@pytest.mark.parametrize(
    ("row", "overrides", "target"),
    [
        (PLAIN, [], "<answer>3</answer>"),
        (PLAIN | {"response": WORKED}, [], WORKED),
        (PLAIN | {"response": WORKED}, ["data.columns.response=none"], "<answer>3</answer>"),
        (PLAIN | {"response": " "}, [], "<answer>3</answer>"),
        (PLAIN | {"Worked Out": WORKED, "response": "Other."}, ["data.columns.response=Worked Out"], WORKED),
        (PLAIN | {"extra": {"trace": WORKED}}, ["data.columns.response=extra.trace"], WORKED),
        (PLAIN | {"trace": 3}, ["data.columns.response=trace"], "3"),
        ({"question": "How many?", "trace": WORKED}, ["data.columns.response=trace"], WORKED),
        (replying(WORKED), [], WORKED),
        (replying([{"type": "text", "text": WORKED}]), ["data.columns.response=messages"], WORKED),
        (replying(WORKED, reasoning_content="Hm."), [], f"<think>Hm.</think>\n{WORKED}"),
        (replying("3"), [], "<answer>3</answer>"),
        (replying("3"), ["prompt.instruction=off"], "3"),
        ({"messages": json.dumps(replying(WORKED)["messages"])}, [], WORKED),
        ({"prompt": [ASKING], "completion": [{"role": "assistant", "content": WORKED}]}, [], WORKED),
        (
            {
                "messages": [*replying("Earlier.")["messages"], {"role": "user", "content": "Sure?"}],
                "answer": 3,
            },
            [],
            "<answer>3</answer>",
        ),
        (
            {"conversations": [{"from": "human", "value": "How many?"}, {"from": "gpt", "value": WORKED}]},
            [],
            WORKED,
        ),
    ],
)
def test_a_prepared_rows_target_is_its_response_or_else_its_answer(tmp_path, row, overrides, target):
    recipe = recipe_with(table(tmp_path / "data", row), *overrides)
    prepare(recipe, tmp_path / "prepared")
    examples = every_example(PreparedData(tmp_path / "prepared"))
    found = [(TargetFormat.of(recipe).target(it, opens_thinking=False).text, it.answer) for it in examples]
    assert found == [(target, "3")] * 3


def test_a_chat_whose_image_is_inside_it_still_gives_its_reply(tmp_path):
    def turn(role, **part):
        return {"role": role, "content": [{"image": None, "text": None} | part]}

    chats = [[turn("user", image=png(seed)), turn("assistant", text=WORKED)] for seed in range(3)]
    write_parquet(file := tmp_path / "data" / "rows.parquet", [{"messages": chat} for chat in chats])
    prepare(recipe := recipe_with(f"data.source={file}", "prompt.system=Count."), tmp_path / "prepared")
    assert TargetFormat.of(recipe).target(PreparedData(tmp_path / "prepared").train[0], False).text == WORKED


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = shutil.copytree(hub_folder(OMNI), tmp_path_factory.mktemp("thinker") / "model")
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}")
    return Processor(folder, model_settings(OMNI))


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("answer_format", ["bare", "tags", "boxed"])
def test_a_target_that_is_written_from_the_answer_earns_every_reward(thinker, answer_format, think, opens):
    recipe = recipe_with(f"rewards.answer_format={answer_format}", f"rewards.think={think}")
    ours, example = thinker if opens else processor(OMNI), Example("row", "How many?", "3")
    group, target = TargetFormat.of(recipe).encode(example, ours)
    with Grader(recipe.rewards, opens) as grader:
        (grade,) = grader.grade([ours.decode(group.completions[0].token_ids)], example)
    assert (grade.reward, target.formatted, target.from_answer) == (1, True, True)
    assert (group.prompt.text + target.text).count("<think>") == (think or opens)


def test_a_box_is_taught_in_the_coordinates_that_the_model_is_asked_for():
    recipe = recipe_with("rewards.weights={iou: 1}", "rewards.iou.responses=0-1000")
    example = Example("row", "<image>Where?", "[10, 10, 50, 40]", (image_file(100, 50),))
    assert TargetFormat.of(recipe).target(example, False).text == "<answer>[100, 200, 500, 800]</answer>"


@pytest.mark.parametrize(
    ("response", "after_an_open_block", "otherwise"),
    [
        ("<think>\nSo.</think>3", "So.</think>3", "<think>\nSo.</think>3"),
        ("So.</think>3", "So.</think>3", "<think>So.</think>3"),
        ("It is 3.", "</think>\nIt is 3.", "It is 3."),
    ],
)
def test_a_think_block_is_opened_and_closed_once(response, after_an_open_block, otherwise):
    example = Example("row", "How many?", "3", columns=Columns(response=response))
    texts = [TargetFormat.of(recipe_with()).target(example, opens).text for opens in (True, False)]
    assert texts == [after_an_open_block, otherwise]


@pytest.mark.parametrize(
    ("answer", "columns", "named", "detail"),
    [
        (
            "3",
            {"other": "x"},
            "trace",
            "data.columns.response is 'trace', which is no column; there are: other",
        ),
        ("3", {"trace": None}, "trace", "the column trace is empty"),
        ("3", {"trace": "#N/A"}, "trace", "the column trace is empty"),
        ("3", {"trace": [ASKING]}, "trace", "the column trace is empty"),
        ("3", {"trace": "Half \ud83d"}, "trace", "not valid Unicode"),
        ("", {}, "null", "it has no answer either"),
    ],
)
def test_a_row_without_a_usable_target_says_why(answer, columns, named, detail):
    target_format = TargetFormat.of(recipe_with(f"data.columns.response={named}"))
    with pytest.raises(Drop) as dropped:
        target_format.encode(Example("row", "?", answer, columns=Columns(columns)), processor(OMNI))
    assert detail in dropped.value.detail


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("response", [WORKED, "<think>Count.</think><answer>3</answer>"])
def test_every_family_is_taught_a_response_that_reads_back(name, response):
    example = Example("row", "?", "3", columns=Columns(response=response))
    group, _ = TargetFormat.of(recipe_with()).encode(example, own := processor(name))
    token_ids = group.completions[0].token_ids
    assert own.decode(token_ids).strip() == response
    assert own.has_stray_controls(response, (token_ids[-1], *token_ids))


def test_a_response_that_does_not_fit_is_left_out_whole():
    def encoded(letters):
        example = Example("row", "?", "3", columns=Columns(response="a" * letters))
        return attempt(TargetFormat.of(recipe_with()).encode, example, processor(OMNI))

    room = 512 - len(encoded(1)[0].prompt.token_ids) - 2  # a space, and the stop token
    group, _ = encoded(room)
    assert len(group.prompt.token_ids) + len(group.completions[0].token_ids) == 512
    assert encoded(room + 1).reason == Reason.RESPONSE_TOO_LONG


def test_preview_shows_each_target_with_its_reward_or_why_there_is_none(tmp_path):
    write(tmp_path / "data" / "a.png", png(0))
    rows = [{"image": "a.png", **PLAIN, "response": it} for it in (WORKED, "", "It is 3.", "a" * 600)]
    source = f"data.source={write(tmp_path / 'data' / 'rows.jsonl', json_lines(rows))}"
    worked, answered, loose, long = (it["sft"] for it in preview(recipe_with(source), 4, tmp_path)["prompts"])
    assert (worked["target"], worked["tokens"], worked["reward"]) == (f" {WORKED}</s>", len(WORKED) + 2, 1)
    assert (answered["target"], answered["from_answer"]) == (" <answer>3</answer></s>", True)
    assert loose["rewards"] == {"format": 0, "math": 1}
    assert long["target"] is None and "model.context is 512" in long["left_out"]
    assert "sft" not in preview(recipe_with(source, "sft.steps=0"), 1, tmp_path)["prompts"][0]

"""Tables as users of other trainers have them. Nothing is misread, or passed over in silence."""

import base64
import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnigrpo.core.data.layouts.table import Table
from omnigrpo.core.data.rows import Drop, attempt, split_named_in
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.data import DataSettings
from tests.support import data as sets
from tests.support.data import (
    ASKED,
    contents,
    every_example,
    expected_contents,
    facts,
    png,
    prepared,
    seeded,
    write,
)


def user(content):
    return {"role": "user", "content": content}


def reply(content):
    return {"role": "assistant", "content": content}


def uri(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


def parts(image, question):
    return [image, {"type": "text", "text": question}]


FORMS = {
    "openai": lambda seed, path, q, a: {
        "messages": [user(parts({"type": "image_url", "image_url": {"url": uri(seed)}}, q)), reply(a)]
    },
    "sharegpt": lambda _, path, q, a: {
        "images": [path],
        "conversations": [{"from": "human", "value": f"<image>{q}"}, {"from": "gpt", "value": a}],
    },
    "llava": lambda _, path, q, a: {
        "image": path.removeprefix("pictures/"),
        "conversations": json.dumps([{"from": "human", "value": q}, {"from": "gpt", "value": a}]),
    },
    "ms-swift": lambda _, path, q, a: {
        "images": [path],
        "messages": [user(q)],
        "solution": f"<answer> {a} </answer>",
    },
    "older ms-swift": lambda _, path, q, a: {"images": [path], "query": q, "response": a, "history": []},
    "trl": lambda _, path, q, a: {
        "image": path,
        "prompt": [user(parts({"type": "image", "text": None}, q))],
        "completion": [reply([{"type": "text", "text": a}])],
    },
    "cauldron": lambda _, path, q, a: {
        "images": [path],
        "texts": [{"assistant": a, "user": q, "source": "x"}],
    },
    "verl": lambda _, path, q, a: {
        "images": [{"image": f"file://{path}"}],
        "prompt": [user(f"<image>{q}")],
        "reward_model": {"ground_truth": f"<think>Hm.</think><answer>{a}</answer>"},
    },
    "verl with parts": lambda _, path, q, a: {
        "prompt": [user(parts({"type": "image", "image": path}, q))],
        "reward_model": json.dumps({"ground_truth": {"target": [a]}}),
        "extra_info": {"question": q},
    },
    "base64": lambda seed, path, q, a: {"image": uri(seed).partition(",")[2], "question": q, "answer": a},
}


def table(folder, rows, name="rows.jsonl", **keys):
    for seed in range(12):
        write(folder / "data" / f"{seed}.png", png(seed))
    rows = [{"image": f"{seed}.png", "question": f"Q{seed}?"} | row for seed, row in enumerate(rows)]
    return prepared(write(folder / "data" / name, sets.json_lines(rows)), folder, **keys)


def in_order(data):
    return sorted(every_example(data), key=lambda it: int(it.id.rpartition(":")[2]))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_plain_tables_examples(form, tmp_path):
    sets.own_rows(source := tmp_path / "source", facts())
    rows = [FORMS[form](seed, f"pictures/{seed}.png", *texts) for seed, *texts in facts()]
    write(source / "train.json", json.dumps(rows, indent=1))
    data = prepared(source, tmp_path)
    assert contents(data) == expected_contents(facts())
    assert (data.summary.dropped, [it for it in data.summary.notes if "held_out_share" not in it]) == ({}, [])
    assert "base64" not in str(data.train[0].columns) and "iVBOR" not in str(data.train[0].columns)


def test_a_folder_that_datasets_saved_is_read_with_its_splits_and_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")

    def split(seeds):
        rows = [{"image": {"bytes": png(it)}, "question": "?", "label": it % 2} for it in seeds]
        rows = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
        return rows.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))

    datasets.DatasetDict(train=split(range(4)), validation=split([5])).save_to_disk(tmp_path / "saved")
    data = prepared(tmp_path / "saved", tmp_path)
    assert [it.answer for it in every_example(data)] == ["cat", "dog", "cat", "dog", "dog"]
    assert (data.summary.held_out_rows, data.summary.notes) == ({"val": 1}, [])


def test_a_chats_system_message_and_earlier_turns_are_kept(tmp_path):
    chat = [
        {"role": "system", "content": "Be brief."},
        user("A cat?"),
        reply("No."),
        user("What?"),
        reply("A dog"),
    ]
    data = table(tmp_path, [{"messages": chat, "question": None}] * 4)
    history = (("system", "Be brief."), ("user", "<image>A cat?"), ("assistant", "No."))
    assert {(it.history, it.question, it.answer) for it in every_example(data)} == {
        (history, f"What?{ASKED}", "A dog")
    }
    assert data.summary.system == "Be brief."


def test_verls_prompt_is_used_if_only_it_has_the_options_and_is_named_if_it_differs_otherwise(tmp_path):
    def row(prompt):
        return {
            "prompt": [user(prompt)],
            "extra_info": {"question": "Which?"},
            "reward_model": {"ground_truth": "A"},
        }

    data = table(tmp_path, [row("Which?\nA. cat\nB. dog"), row("Which? Think first.")])
    assert [it.question for it in in_order(data)] == [
        f"<image>Which?\nA. cat\nB. dog{ASKED}",
        f"<image>Which?{ASKED}",
    ]
    assert "data.columns.question" in data.summary.notes[0]
    named = table(tmp_path, [row("Which? Think first.")] * 2, columns={"question": "prompt"})
    assert named.train[0].question == f"<image>Which? Think first.{ASKED}"


@pytest.mark.parametrize(
    "options",
    [
        *({"options": it} for it in (["cat", "dog"], "['cat', 'dog']", "['cat' 'dog']", "cat | dog")),
        *(
            {"choices": it}
            for it in ({"B": "dog", "A": "cat"}, {"text": ["cat", "dog"], "label": ["A", "B"]})
        ),
        {"options": ["(A) cat", "(B) dog"]},
        {"A": "cat", "B": "dog", "C": "", "D": None},
        {"Option 1": "cat", "Option 2": "dog"},
        {"question": "Q0?\nA. cat\nB. dog", "options": ["cat", "dog"]},
    ],
)
def test_options_reach_the_model_once(options, tmp_path):
    assert (
        table(tmp_path, [options | {"answer": "B"}]).train[0].question == f"<image>Q0?\nA. cat\nB. dog{ASKED}"
    )


def test_columns_named_a_and_b_are_options_only_if_they_are_not_the_numbers_of_a_problem(tmp_path):
    data = table(tmp_path, [{"a": 1, "b": 2, "answer": it} for it in (3, "B")])
    assert [(it.answer, "A. 1" in it.question) for it in in_order(data)] == [("3", False), ("B", True)]


@pytest.mark.parametrize(
    ("answers", "keys", "stored"),
    [
        ([1, 2, 9, 1], {}, ["B", "C", "B"]),
        (["0", "2", "1"], {}, ["A", "C", "B"]),
        (["0.0", "2.0"], {}, ["A", "C"]),
        ([3, 3, 1], {}, ["C", "C", "A"]),
        (["1", "2", "4"], {}, ["1", "2", "4"]),
        ([1, 2], {"numbered_answers": "values"}, ["1", "2"]),
    ],
)
def test_numbers_are_indexes_or_values_as_the_whole_table_shows(answers, keys, stored, tmp_path):
    data = table(tmp_path, [{"choices": ["1", "2", "4"], "answer": it} for it in answers], **keys)
    assert [it.answer for it in in_order(data)] == stored
    assert any("data.numbered_answers" in note for note in data.summary.notes) == (not keys)


def test_lists_of_texts_are_accepted_answers_and_lists_of_numbers_are_one(tmp_path):
    answers = [
        ["sofa", "couch", "couch"],
        [{"answer": "2"}, {"answer": "two"}],
        [10, 30.5, 40, 60],
        [5, 5],
        {"x": 1},
    ]
    found = [(it.answer, it.answers) for it in in_order(table(tmp_path, [{"answer": it} for it in answers]))]
    assert found[:2] == [("couch", ("sofa", "couch", "couch")), ("2", ("2", "two"))]
    assert found[2:] == [(it, (it,)) for it in ("[10, 30.5, 40, 60]", "[5, 5]", '{"x": 1}')]


def test_every_column_is_stored_with_its_type(tmp_path):
    cells = {"Box": [1.5, 2.0], "meta": {"Kind": "bar"}, "mask": b"\0\xff", "day": datetime.date(2020, 1, 2)}
    rows = [{"image": {"bytes": png(it)}, "question": "?", "answer": "a"} | cells for it in range(3)]
    sets.write_parquet(tmp_path / "rows.parquet", rows)
    example = prepared(tmp_path / "rows.parquet", tmp_path, columns={"question_type": "meta.Kind"}).train[0]
    assert {name: example.columns[name] for name in cells} == cells | {"day": "2020-01-02"}
    assert example.question_type == "bar"


def test_rows_need_no_answer_only_if_the_recipe_says_so(tmp_path):
    with pytest.raises(UserError, match=r"data\.unanswered_rows"):
        table(tmp_path, [{}] * 3)
    assert table(tmp_path, [{}] * 3, unanswered_rows=True).summary.kept == 3


def csv_file(path, seeds, more=""):
    for seed in seeds:
        write(path.parent / f"{seed}.png", png(seed))
    return write(
        path, "image,question,answer,notes\n" + "".join(f"{it}.png,Q?,{it},\n" for it in seeds) + more
    )


def test_surplus_cells_and_a_sheets_errors_are_dropped(tmp_path):
    more = "0.png,Price?,1,250,\n0.png,Here, how many?,2,\n0.png,A?,#N/A,\n0.png,B?,NaN,\n0.png,C?,N/A,\n"
    data = prepared(csv_file(tmp_path / "t.csv", range(6), more), tmp_path)
    assert (data.summary.kept, data.summary.dropped) == (7, {"malformed row": 2, "no answer": 2})


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *[
            ("testing", "test"),
            ("testmini", "testmini"),
            ("dev_train.csv", "train"),
            ("dev_test.csv", "test"),
        ],
        *[("train_test_split/test.csv", "test"), ("ValA/train-0.parquet", "valA"), ("latest.csv", "")],
    ],
)
def test_a_split_is_read_from_its_name(name, split):
    assert split_named_in(name) == split


def test_every_table_is_read_or_named(tmp_path):
    csv_file((source := tmp_path / "source") / "train.csv", range(4))
    csv_file(source / "val/metadata.csv", [4])
    csv_file(source / "dev_train.csv", [0])
    row = {"image": "0.png", "question": "Again?", "answer": 1, "split": "phase 2", "thumbnail": "1.png"}
    write(source / "second_eval.json", sets.json_lines([row]))
    write(source / "classes.csv", "id,name\n1,cat\n")
    write(source / "more.xlsx", "")
    write(source / "val/raw/boxes.jsonl", json.dumps({"image": "0.png", "label": "cat"}))
    data = prepared(source, tmp_path)
    assert (data.summary.train_rows, data.summary.held_out_rows) == (6, {"val": 1})
    named = (
        "classes.csv, more.xlsx, val/raw/boxes.jsonl",
        "dev_train.csv names several",
        "second_eval.json names no split",
        "'phase 2'",
        "thumbnail",
        "1 rows are duplicates",
    )
    assert [text for text in named if text not in " ".join(data.summary.notes)] == []


def test_a_damaged_table_beside_a_sound_one_is_refused(tmp_path):
    csv_file((source := tmp_path / "source") / "train.csv", range(4))
    write(source / "test.csv", "image,question,answer\n0.png,Größe?,1\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"test\.csv is not UTF-8"):
        prepared(source, tmp_path)


def test_images_are_found_in_a_subfolder_of_their_own_split_and_never_guessed(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write((folder := tmp_path / "charts" / split) / "png/0.png", png(seed))
        write(
            folder / f"{split}_human.json", json.dumps([{"imgname": "0.png", "query": "?", "label": split}])
        )
    data = prepared(tmp_path / "charts", tmp_path)
    assert [it.images[0].data for it in every_example(data)] == [png(0), png(1)]
    rows = write(tmp_path / "charts/rows.jsonl", json.dumps({"image": "0.png", "question": "?", "answer": 1}))
    with pytest.raises(UserError, match=r"it may be train/png/0\.png or val/png/0\.png"):
        prepared(rows, tmp_path)


def test_a_second_column_of_images_is_shown(tmp_path):
    example = table(tmp_path, [{"image_2": "5.png", "answer": "no"}]).train[0]
    assert [it.data for it in example.images] == [png(0), png(5)]


keys = "role content from value type text image image_url url path bytes user assistant system human gpt"
words = st.sampled_from(
    f"{keys} answer ground_truth question target label <image> A [ {{}} [1] data:;base64,x".split()
)
cells = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | words | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
names = (
    "image images question prompt messages conversations answer answers options a b reward_model extra_info"
)


@seeded
@given(
    st.dictionaries(
        st.sampled_from(f"{names} system history completion split type".split()), cells, max_size=6
    )
)
def test_any_record_is_a_row_or_a_drop(tmp_path_factory, record):
    settings = DataSettings(text_only_rows=True, numbered_answers="from_0")
    row = attempt(Table(tmp_path_factory.getbasetemp() / "none", "rows.jsonl", settings).row, record)
    assert isinstance(row, Drop) or row.answer

import json
import shutil

import pytest

from omnigrpo.core.data.rows import split_named_in
from omnigrpo.core.errors import UserError
from tests.support import data as sets
from tests.support.data import ASKED, SHARED, contents, every_example, expected_contents, facts, png, prepared


@pytest.mark.parametrize("layout", sets.LAYOUTS)
def test_every_layout_of_the_same_rows_gives_the_same_examples(layout, tmp_path):
    data = prepared(layout(tmp_path / "source", facts()), tmp_path)
    assert contents(data) == expected_contents(facts())
    assert data.summary.images == 6
    assert data.summary.dropped == ({"duplicate": 12} if layout is sets.mmpr else {})


def test_cogent_keeps_its_own_splits_and_counts_its_unanswered_test_rows(tmp_path):
    sets.clevr(sets.cogent(tmp_path / "download" / "CoGenT", facts()), facts(40, first=50), "testA")
    data = prepared(tmp_path / "download", tmp_path)
    assert (len(data.train), data.summary.held_out_rows) == (8, {"valA": 2, "valB": 2})
    assert data.summary.dropped == {"no checkable answer": 40}
    assert data.train[0].question_type == "count"


def test_a_folder_of_hub_downloads_takes_its_splits_from_the_folders_names(tmp_path):
    for first, name in enumerate(("TrainA_70K_Complex", "ValA", "ValB")):
        sets.hub_cogent(tmp_path / "all" / f"Clevr_CoGenT_{name}", facts(6, first=10 * first))
    data = prepared(tmp_path / "all", tmp_path)
    assert (len(data.train), data.summary.held_out_rows) == (6, {"valA": 6, "valB": 6})


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, "val") for name in ("eval", "Held-out", "holdout.csv", "data/evaluation/rows.jsonl")),
        ("eval/train.csv", "train"),
        ("retrieval.csv", ""),
        ("mmmu_eval_rows.csv", ""),
    ],
)
def test_rows_that_are_set_aside_under_another_name_are_not_trained_on(name, split):
    assert split_named_in(name) == split


def test_a_split_column_is_honoured(tmp_path):
    rows = sets.own_rows(tmp_path, facts(8))
    splits = ["train"] * 4 + ["test"] * 2 + ["Validation"] * 2
    table = sets.json_lines(row | {"split": split} for row, split in zip(rows, splits, strict=True))
    data = prepared(sets.write(tmp_path / "rows.jsonl", table), tmp_path)
    assert list(data.summary.held_out_rows.items()) == [("val", 2), ("test", 2)]


def test_answers_may_be_booleans_and_numbers(tmp_path):
    answers = {"a": True, "b": False, "c": 0, "d": 2.0, "e": -1.5, "f": 1e-7, "g": ["red", "red"]}
    source = sets.clevr(tmp_path / "source", [(0, question, answer) for question, answer in answers.items()])
    given = [answer for _, answer, _ in contents(prepared(source, tmp_path))]
    assert given == ["yes", "no", "0", "2", "-1.5", "0.0000001", "red"]


def test_mmpr_keeps_one_row_for_each_prompt_with_a_checkable_answer(tmp_path):
    more = [
        *[{"image": "0.png", "question": "Describe it.", "chosen": "A cat.", "rejected": "A dog."}] * 30,
        {"image": ["1.png", "0.png"], "question": "Is <image> like <image>?", "answer_gt": "no"},
        {"question": "What is 2 + 2?\nAnswer the question using a single word or phrase.", "answer_gt": 4},
    ]
    data = prepared(sets.mmpr(tmp_path / "source", facts(4), more), tmp_path)
    assert data.summary.dropped == {"no checkable answer": 30, "duplicate": 4}
    assert contents(data)[-2:] == [
        (f"Is <image> like <image>?{ASKED}", "no", [png(1), png(0)]),
        (f"What is 2 + 2?{ASKED}", "4", []),
    ]


@pytest.mark.parametrize("lost", ["aa", "ab", "ac"])
def test_a_missing_part_of_a_split_archive_is_named_as_the_cause(lost, tmp_path):
    source = sets.mmpr(tmp_path / "source", facts())
    (source / f"images.zip_{lost}").unlink()
    with pytest.raises(UserError, match="A part is missing"):
        prepared(source, tmp_path)


@pytest.mark.parametrize("top", ["", "images/", "MMPR-v1.2/images/"])
def test_an_archive_is_read_whichever_folder_it_was_made_from(top, tmp_path):
    source = sets.mmpr(tmp_path / "source", facts())
    files = {f"{top}M3CoT/{seed}.png": png(seed) for seed in range(6)}
    sets.write(source / "images.zip", sets.zipped(files | {f"{top}other/images/M3CoT/0.png": png(9)}))
    assert contents(prepared(source, tmp_path)) == expected_contents(facts())


def test_images_follow_their_placeholders(tmp_path):
    more = [
        {
            "images": ["pictures/0.png", "pictures/1.png"],
            "question": "<image_2> or <image_1>?",
            "answer": "a",
        },
        {"image_1": "pictures/0.png", "image_2": "pictures/1.png", "question": "Which?", "answer": "b"},
    ]
    data = prepared(sets.own_json_lines(tmp_path, facts(4), more), tmp_path)
    by_answer = {answer: (question, images) for question, answer, images in contents(data)}
    assert by_answer["a"] == (f"<image> or <image>?{ASKED}", [png(1), png(0)])
    assert by_answer["b"] == (f"<image><image>Which?{ASKED}", [png(0), png(1)])


def test_other_column_names_are_explained_and_can_be_named(tmp_path):
    rows = [
        {"Photo": row["image"], "Q": row["question"], "answer": "1"}
        for row in sets.own_rows(tmp_path, facts())
    ]
    source = sets.write(tmp_path / "rows.jsonl", sets.json_lines(rows))
    with pytest.raises(UserError, match=r"data\.columns\.question; there are: photo, q, answer"):
        prepared(source, tmp_path)
    with pytest.raises(UserError, match=r"data\.columns\.image or set data\.text_only_rows"):
        prepared(source, tmp_path, columns={"question": "Q"})
    with pytest.raises(UserError, match="image is 'Foto', which is no column; there are: photo"):
        prepared(source, tmp_path, columns={"question": "Q", "image": "Foto"})
    assert prepared(source, tmp_path, columns={"question": "Q", "image": "Photo"}).summary.images == 6
    assert prepared(source, tmp_path, columns={"question": "Q"}, text_only_rows=True).summary.kept == 12


def test_a_folder_without_data_is_refused(tmp_path):
    sets.write(tmp_path / "source" / "notes.txt", "hello")
    with pytest.raises(UserError, match="Found no data"):
        prepared(tmp_path / "source", tmp_path)


def test_the_generator_is_seeded_and_balanced(tmp_path):
    def scenes(seed):
        return prepared("synthetic:counting", tmp_path, synthetic={"images": 12, "size": 64, "seed": seed})

    assert contents(scenes(0)) == contents(scenes(0)) != contents(scenes(1))
    assert [answer for _, answer, _ in contents(scenes(0))] == sorted("123456" * 2)


@pytest.mark.parametrize("size", [64, 512])
def test_a_generated_scene_holds_as_many_separate_shapes_as_its_answer_says(size, tmp_path):
    import numpy as np
    from scipy import ndimage

    from omnigrpo.core.images import decode_image

    synthetic = {"images": 32, "size": size, "max_objects": 16}
    for example in every_example(prepared("synthetic:counting", tmp_path, synthetic=synthetic)):
        pixels = np.asarray(decode_image(example.images[0].data))
        _, shapes = ndimage.label(np.ptp(pixels, axis=-1) > 0, structure=np.ones((3, 3)))
        assert shapes == int(example.answer)


@sets.needs_shared_data
def test_real_clevr_loses_no_row(tmp_path):
    questions = json.loads((SHARED / "clevr/questions/CLEVR_train_questions.json").read_bytes())["questions"]
    images = SHARED / "clevr/images/train"
    data = prepared(SHARED / "clevr", tmp_path)
    assert contents(data) == sorted(
        (f"<image>{it['question']}{ASKED}", it["answer"], [(images / it["image_filename"]).read_bytes()])
        for it in questions
    )
    assert (data.summary.images, data.summary.dropped) == (80, {})
    assert data.held_out["val"]


@sets.needs_shared_data
def test_a_real_mmpr_index_is_read_despite_its_trailing_comma(tmp_path):
    source = tmp_path / "MMPR-v1.2"
    sets.write(source / "images/M3CoT/0.png", png(0))
    shutil.copy(SHARED / "mmpr-meta.json", source / "meta.json")
    for kind in ("correctness", "format"):
        pair = {"image": "0.png", "question": kind, "answer_gt": "B"}
        sets.write(
            source / f"annotations/m3cot_train_extracted_pairs_vqa_{kind}_rules.jsonl", json.dumps(pair)
        )
    assert prepared(source, tmp_path).summary.kept == 2

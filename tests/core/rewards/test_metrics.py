"""`iou`, `relaxed`, `anls` and `vqa`, against their benchmarks' definitions."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from omnigrpo.core.example import Example, ImageFile
from omnigrpo.core.images import decode_image, upright_size
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.formats import instruction, right_response
from omnigrpo.core.rewards.grader import Grader
from tests.support.data import encoded, picture, png, seeded

WIDE = (ImageFile("wide", png(0, (200, 100))),)


def grade(name, answer, *truths, images=WIDE, **iou):
    row = Example("row", "?", truths[0], images, answers=truths)
    return Grader(RewardSettings(weights={name: 1}, iou=iou), False).grade(
        [f"<answer>{answer}</answer>"], row
    )[0]


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        *[(it, "100", 1) for it in ("100", "105", "95", "104.9")],
        *[(it, "100", 0) for it in ("105.1", "94.9", "-100", "100 or 50", "nan", "")],
        ("-52", "-50", 1),
        ("50%", "0.5", 1),
        ("50%", "50", 0),
        ("2018", "2019", 1),  # the benchmark treats a year as any number
        ("0.001", "0", 0),
        ("0", "0", 1),
        ("SOUTH korea", "South Korea", 1),
        ("Korea", "South Korea", 0),
    ],
)
def test_relaxed_accuracy_allows_five_percent_on_numbers_and_nothing_on_text(answer, truth, score):
    assert grade("relaxed", answer, truth).reward == score


@pytest.mark.parametrize(
    ("answer", "truths", "score"),
    [
        ("The Coca Cola", ("Coca Cola", "Coca Cola Company"), 9 / 13),
        ("CocaCola", ("Coca Cola", "Coca Cola Company"), 8 / 9),
        ("coca  cola", ("Coca Cola",), 1),
        ("Cola", ("Coca Cola",), 0),
        ("abcd", ("abxy",), 0),  # a distance of exactly a half earns nothing
    ],
)
def test_anls_is_the_best_similarity_over_a_half(answer, truths, score):
    assert grade("anls", answer, *truths).reward == pytest.approx(score)


@seeded
@given(st.text("abc", min_size=1, max_size=7), st.text("abc", min_size=1, max_size=7))
def test_anls_follows_the_recursive_definition_of_edit_distance(answer, truth):
    @functools.cache
    def edits(a, b):
        if not a or not b:
            return len(a + b)
        return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))

    distance = edits(answer, truth) / max(len(answer), len(truth))
    assert grade("anls", answer, truth).reward == (1 - distance if distance < 0.5 else 0)


@pytest.mark.parametrize(("agreeing", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_of_ten_people(agreeing, score):
    assert grade("vqa", "red", *["red"] * agreeing, *["blue"] * (10 - agreeing)).reward == pytest.approx(
        score
    )


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        *[
            (*it, 1)
            for it in (("Two", "2"), ("The dog.", "dog"), ("dont know", "don't know"), ("1,000", "1000"))
        ],
        *[(*it, 1) for it in (("t-shirt", "t shirt"), ("none", "0"), ("yes!", "yes"))],
        *[(*it, 0) for it in (("1.5", "15"), ("dogs", "dog"), ("well", "we'll"), ("red or blue", "red"))],
    ],
)
def test_vqa_normalises_both_sides(answer, truth, score):
    assert grade("vqa", answer, *[truth] * 10).reward == score


def test_a_bare_response_is_scored_whole_and_without_its_full_stop():
    grader = Grader(RewardSettings(weights={"anls": 1}), False)
    grades = grader.grade([" Dr. Smyth.", "<think>Dr. Smith"], Example("row", "?", "Dr. Smith"))
    assert [it.reward for it in grades] == [pytest.approx(8 / 9), 0]


corners = st.lists(st.integers(0, 100), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.tuples(corners, corners).map(lambda it: [it[0][0], it[1][0], it[0][1], it[1][1]])


@seeded
@given(boxes, boxes)
def test_iou_equals_torchvisions_in_any_coordinates(said, truth):
    expected = pytest.approx(box_iou(torch.tensor([said]), torch.tensor([truth])).item(), abs=1e-6)
    assert grade("iou", said, str(truth)).reward == expected
    thousandths = [value * scale for value, scale in zip(said, (5, 10, 5, 10), strict=True)]
    assert grade("iou", thousandths, str(truth), responses="0-1000").reward == expected
    sized = [truth[0], truth[1], truth[2] - truth[0], truth[3] - truth[1]]
    assert grade("iou", said, str(sized), answer_box="xywh").reward == expected


@pytest.mark.parametrize(
    "answer",
    [
        "(10, 20), (50, 60)",
        "<|box_start|>(10,20),(50,60)<|box_end|>",
        '```json\n[{"bbox_2d": [10, 20, 50, 60], "label": "car 2"}]\n```',
        "x1=10, y1=20, x2=50, y2=60",
        '{"xmax": 50, "xmin": 10, "ymax": 60, "ymin": 20}',
        '{"x": 10, "y": 20, "width": 40, "height": 40}',
        "10px 20px 50px 60px",
    ],
)
def test_a_box_is_read_however_it_is_written(answer):
    assert grade("iou", answer, "[10, 20, 50, 60]").reward == 1


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        ("[30, 40]", "[10, 20, 50, 60]", 1),
        ("[51, 40]", "[10, 20, 50, 60]", 0),
        ("[127, 50]", "[100, 50]", 1),
        ("[100, 65]", "[100, 50]", 0),  # 0.15 of the height
        ("[50, 60, 10, 20]", "[10, 20, 50, 60]", 0),
        ("[10, 20, 50, 60] or [0, 0, 9, 9]", "[10, 20, 50, 60]", 0),
        ("[10, 20, 50]", "[10, 20, 50, 60]", 0),
        ("[[20, 0, 30, 9], [0, 0, 9, 9]]", "[[0, 0, 9, 9], [20, 0, 30, 9]]", 1),
        ("[[0, 0, 9, 9], [0, 0, 9, 9]]", "[[0, 0, 9, 9], [20, 0, 30, 9]]", 0.5),
        ("[[20, 0, 30, 9], [0, 0, 9, 9], [5, 5, 6, 6], [7, 7, 8, 8]]", "[[0, 0, 9, 9], [20, 0, 30, 9]]", 0.5),
    ],
)
def test_points_and_several_boxes(answer, truth, score):
    assert grade("iou", answer, truth).reward == score


def test_a_box_is_correct_from_the_threshold_and_an_answer_that_is_no_box_is_a_failure():
    assert [grade("iou", f"[0, 0, {it}, 10]", "[0, 0, 10, 10]").correct for it in (5, 4)] == [True, False]
    assert "no box or point" in grade("iou", "[0, 0, 5, 5]", "a cat").failure
    assert "no image" in grade("iou", "[0, 0, 5, 5]", "[0, 0, 5, 5]", images=(), responses="0-1").failure


def test_the_prompt_states_the_coordinates_in_which_the_right_response_earns_all():
    settings = RewardSettings(weights={"iou": 1}, iou={"responses": "0-1000", "answer_box": "xywh"})
    row = Example("row", "?", "[20, 10, 80, 40]", WIDE)
    assert "from 0 to 1000" in instruction(settings)
    assert right_response(row, settings) == "<answer>[100, 100, 500, 500]</answer>"
    assert Grader(settings, False).grade_right_answers([row])[0][1].reward == 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_pixels_are_those_of_the_upright_image(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    data = encoded(picture(0, (48, 32)), kind, exif=exif)
    assert upright_size(data) == decode_image(data).size


@seeded
@given(st.text('[](){}",.:=-e0123456789 xy', max_size=40))
def test_no_text_crashes_a_metric_or_scores_outside_0_to_1(text):
    for name, truth in (
        ("iou", "[1, 2, 30, 40]"),
        ("iou", "[1, 2]"),
        ("relaxed", "1"),
        ("anls", "x"),
        ("vqa", "x"),
    ):
        assert 0 <= (found := grade(name, text, truth)).reward <= 1 and not found.failed

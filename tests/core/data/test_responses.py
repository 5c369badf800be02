import json

import pytest

from omnigrpo.core.data.responses import grade_file
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.rewards import RewardSettings
from tests.support.data import SHARED, json_lines, needs_shared_data, png, write

# Rows whose published verdict is wrong, with the verdict that is right. These are model-labelled.
CORRECTIONS = {
    "counting": {f"superCLEVR_new_025{number}": True for number in (110, 148, 166)},
    "geoqa": dict.fromkeys(map(str, (161, 173, 185, 306, 348, 361, 531, 534, 556, 741, 745)), True)
    | dict.fromkeys(
        map(str, (74, 116, 132, 133, 258, 283, 526, 538, 541, 546, 555, 560, 564, 590, 751)), False
    ),
}


@needs_shared_data
@pytest.mark.parametrize("name", CORRECTIONS)
def test_real_responses_get_their_published_verdicts_except_where_those_are_wrong(name):
    path = SHARED / "graded" / f"{name}.jsonl"
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    pairs = list(zip(rows, grade_file(path, RewardSettings(timeout_s=30)), strict=True))
    assert {
        row["id"]: it.correct for row, it in pairs if it.correct != row["published_verdict"]
    } == CORRECTIONS[name]
    assert not any(it.failed for _, it in pairs)


def test_a_file_is_graded_row_by_row(tmp_path):
    rows = [
        {"Response": "two", "answer": 2},
        {"response": "", "answer": 0},
        {"response": "Yes", "answer": True},
    ]
    path = write(tmp_path / "rows.jsonl", json_lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert [it.correct for it in grade_file(path)] == [True, False, True]


def test_a_file_is_graded_with_all_that_training_would_give_a_reward(tmp_path):
    code = "def seen(response, row): return {'score': row.columns['Worth'], 'images': len(row.images)}"
    rewards = {"weights": {"choice": 1, f"{write(tmp_path / 'mine.py', code)}:seen": 1}}
    write(tmp_path / "a.png", png(0))
    row = {"image": "a.png", "question": "?", "options": ["cat", "dog"], "answer": "B", "worth": 0.5}
    path = write(tmp_path / "rows.jsonl", json_lines([row | {"response": "dog"}]))
    assert grade_file(path, RewardSettings(**rewards))[0].scores == {
        "choice": 1,
        "seen": 0.5,
        "seen/images": 1,
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"response": "1", "answer": 1}\n{"response": "1"}', "line 2: no answer"),
        ('{"answer": 1}', "response is missing"),
        ("{", "line 1: malformed"),
        ("", "no rows"),
    ],
)
def test_a_row_that_cannot_be_graded_is_refused_and_not_skipped(content, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        grade_file(write(tmp_path / "rows.jsonl", content))

import math

import pytest

from omnigrpo.core.data.prepare import prepare
from tests.support import data as sets
from tests.support.training import train_one_step


def several_images(folder, rows):
    pairs = [
        {
            "images": [row["image"], "pictures/0.png"],
            "question": "Is <image_2> like <image_1>?",
            "answer": "no",
        }
        for row in sets.own_rows(folder, rows)
    ]
    return sets.write(folder / "pairs.jsonl", sets.json_lines(pairs))


def real_clevr(folder, rows):
    return sets.SHARED / "clevr"


@pytest.mark.parametrize(
    "layout", [*sets.LAYOUTS, several_images, pytest.param(real_clevr, marks=sets.needs_shared_data)]
)
def test_every_layout_goes_through_a_training_step(layout, tmp_path):
    prepare(sets.recipe_for(layout(tmp_path / "source", sets.facts())), tmp_path / "out")
    metrics = train_one_step(tmp_path / "out")
    assert 0 < metrics["grad_norm"] < math.inf
    assert metrics["tmpe"] < 1.001

import json

import pytest

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.errors import UserError
from omnigrpo.core.promotion.lineage import Lineage, TrainingRun
from tests.support.data import encoded, json_lines, picture, recipe_for, write

RUN = TrainingRun(started_from="base", data="data", seed=0, first_row=0, next_row=8, results={})


def table(folder, rows, kind):
    """A row is the seeds of its images, or a question that has none."""
    lines = []
    for row in rows:
        seeds = [] if isinstance(row, str) else row
        files = [write(folder / f"{seed}.{kind}", encoded(picture(seed), kind)).name for seed in seeds]
        lines.append({"image": files, "question": row if not seeds else f"In {folder.name}?", "answer": "1"})
    return write(folder / "rows.jsonl", json_lines(lines))


def prepared(folder, train, held_out):
    """The held-out images are saved in another format, so only their pixels can match."""
    source, held = table(folder / "train", train, "png"), table(folder / "held", held_out, "bmp")
    prepare(recipe_for(source, held_out={"val": str(held)}, text_only_rows=True), folder / "prepared")
    return folder / "prepared"


def test_an_ancestors_training_rows_are_found_by_content_from_the_saved_lineage_alone(tmp_path):
    first = prepared(tmp_path / "first", [[1], [2, 3], "One?"], [[10]])
    Lineage("base").after(RUN, first).save(tmp_path / "parent")
    second = prepared(tmp_path / "second", [[4]], [[10], [11]])
    Lineage.load(tmp_path / "parent").after(RUN, second).save(tmp_path / "child")
    child = Lineage.load(tmp_path / "child")
    assert (child.base, child.runs, child.leaks(first), child.leaks(second)) == ("base", (RUN, RUN), {}, {})

    third = prepared(tmp_path / "third", [[5]], [[10], [1], [12, 3], "Two?", "One?", [4]])
    assert [row[-1] for row in child.leaks(third)["val"]] == ["2", "3", "5", "6"]
    assert len(Lineage.load(tmp_path / "parent").leaks(third)["val"]) == 3


@pytest.mark.parametrize(
    ("text", "cause"), [(json.dumps({"format_version": 2}), "newer omnigrpo"), ("{", "Cannot read")]
)
def test_a_lineage_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, text, cause):
    Lineage("base").save(tmp_path)
    (tmp_path / "runs.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        Lineage.load(tmp_path)

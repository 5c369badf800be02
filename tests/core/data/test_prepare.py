import itertools
import json
import pickle
import random
import struct
import zlib
from collections import Counter

import pyarrow.parquet as pq
import pytest
from PIL import Image

from omnigrpo.core.data import prepare as preparing
from omnigrpo.core.data import prepared as reading
from omnigrpo.core.data import row_index, shards
from omnigrpo.core.data.prepare import make_length_filter, prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.data.rows import attempt
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.recipe import Recipe
from tests.support import data as sets
from tests.support.data import contents, every_example, expected_contents, facts, png, prepared, recipe_for
from tests.support.models import OMNI, processor


def keys(examples):
    return {image.key for example in examples for image in example.images}


def row(image="pictures/0.png", question="What?", answer="1"):
    return {"image": image, "question": question, "answer": answer}


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png(0)[24:29]
    return png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(0)[33:]


def test_every_dropped_row_is_listed_with_its_reason(tmp_path):
    folder = tmp_path / "source"
    outside = sets.write(tmp_path / "outside.png", png(99))
    sets.write(folder / "cut.png", png(0)[:200])
    sets.write(folder / "text.png", "not a picture")
    sets.write(folder / "wide.png", png_claiming(9000, 9000))
    sets.write(folder / "bomb.png", png_claiming(60000, 60000))
    sets.write(folder / "heavy.png", png(0) + bytes(2**20))
    (folder / "link.png").symlink_to(outside)
    faults = [
        ("image missing", row("nowhere.png")),
        ("image missing", row("nul\0.png")),
        ("image missing", row("pictures")),
        ("image unreadable", row("cut.png")),
        ("image unreadable", row("text.png")),
        ("image too large", row("wide.png")),
        ("image too large", row("bomb.png")),
        ("image too large", row("heavy.png")),
        ("image path outside the data folder", row("../outside.png")),
        ("image path outside the data folder", row("pictures\\..\\..\\outside.png")),
        ("image path outside the data folder", row(str(outside))),
        ("image path outside the data folder", row("link.png")),
        ("no image", row(None)),
        ("no question", row(question=" <image> ")),
        ("no answer", row(answer="")),
        ("no answer", row(answer=[" ", None])),
        ("malformed row", row(question="half a pair \ud83d")),
        ("malformed row", row(image=7)),
        ("row too large", row(question="x" * 3000)),
        ("placeholders do not match images", row(question="<image> and <image>?")),
        ("too many images", row(["pictures/0.png"] * 9)),
        ("reserved token in the question", row(question="What is <img>?")),
        ("reserved token in the question", row(question="Hello</s>")),
        ("prompt too long", row(question="x" * 600)),
    ]
    source = sets.own_json_lines(folder, facts(), [fault for _, fault in faults])
    limits = {"faulty_share": 1, "image_mib": 1, "row_kib": 2}
    summary = prepare(recipe_for(source, limits=limits), tmp_path / "out")
    listed = [json.loads(line) for line in (tmp_path / "out/dropped.jsonl").read_text().splitlines()]
    assert [(it["id"], it["reason"]) for it in listed] == [
        (f"rows.jsonl:{line}", reason) for line, (reason, _) in enumerate(faults, start=13)
    ]
    assert summary.dropped == Counter(reason for reason, _ in faults)
    assert contents(PreparedData(tmp_path / "out")) == expected_contents(facts())


def test_paths_inside_the_data_folder_work_however_they_are_written(tmp_path):
    paths = [
        "./pictures/0.png",
        "pictures\\0.png",
        "pictures/../pictures/0.png",
        f"{tmp_path}/pictures/0.png",
    ]
    summary = prepared(sets.own_json_lines(tmp_path, facts(2), map(row, paths)), tmp_path).summary
    assert (summary.kept, summary.images) == (6, 1)


def test_a_prompt_that_a_large_image_makes_too_long_is_dropped_with_its_length_and_never_cut(tmp_path):
    sets.write(tmp_path / "large.png", png(0, (672, 672)))
    source = sets.own_json_lines(tmp_path, facts(4), [row("large.png", "Question 9?") | {"id": "big-one"}])
    lengths = {
        it.id: len(processor(OMNI).encode(it).token_ids) for it in every_example(prepared(source, tmp_path))
    }
    large, small = lengths.pop("rows.jsonl:5#big-one"), max(lengths.values())
    assert prepared(source, tmp_path, context=large + 1).summary.dropped == {}

    assert prepare(recipe_for(source, context=large), tmp_path / "out").dropped == {"prompt too long": 1}
    listed = json.loads((tmp_path / "out/dropped.jsonl").read_text())
    assert listed["id"].endswith("big-one") and listed["detail"].startswith(f"{large} tokens")
    with pytest.raises(UserError, match=r"(?s)No row of .* is left.*5 × prompt too long"):
        prepared(source, tmp_path, max_prompt_tokens=small - 1)


def test_too_many_faulty_rows_are_an_error(tmp_path):
    source = sets.own_json_lines(tmp_path, facts(100), [row("gone.png")] * 12)
    with pytest.raises(
        UserError, match=r"(?s)12 of 112 rows .* faulty_share|12 × image missing, such as rows.jsonl:101"
    ):
        prepared(source, tmp_path)
    assert prepared(source, tmp_path, limits={"faulty_share": 0.11}).summary.kept == 100


@pytest.mark.parametrize(("limits", "key"), [({}, "archive_ratio"), ({"archive_gib": 0.05}, "archive_gib")])
def test_an_archive_that_expands_too_far_is_refused(limits, key, tmp_path):
    source = sets.mmpr_tiny(tmp_path / "source", facts())
    sets.write(source / "images.zip", sets.zipped({"images/0.png": bytes(70 * 2**20)}))
    with pytest.raises(UserError, match=f"images.zip expands to .* data.limits.{key}"):
        prepared(source, tmp_path, limits=limits)


def test_the_default_limits_admit_a_55_gb_archive_and_read_it_in_place(tmp_path):
    import zipfile

    source = sets.mmpr(tmp_path / "source", facts())
    for part in source.glob("images.zip_*"):
        part.unlink()
    # A hole in the file stands in for the other images, and takes no disk.
    with (source / "images.zip_aa").open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("images/others", b"")
        archive.filelist[0].file_size = archive.filelist[0].compress_size = 55 * 10**9
        archive.start_dir += 55 * 10**9
        for seed in range(6):
            archive.writestr(f"images/M3CoT/{seed}.png", png(seed))
    assert contents(prepared(source, tmp_path)) == expected_contents(facts())
    (source / "images.zip_aa").unlink()


def test_an_image_is_stored_once_and_stays_on_one_side_whatever_its_files_are_called(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_BATCH_IMAGES", 7)
    copies = [row(f"copies/{seed}.bmp") for seed in range(30)]
    for seed in range(30):
        sets.write(tmp_path / f"copies/{seed}.bmp", sets.encoded(sets.picture(seed), "BMP"))
    source = sets.own_json_lines(tmp_path, facts(60), copies)
    prepare(recipe_for(source, held_out_share=0.4), tmp_path / "out")
    data = PreparedData(tmp_path / "out")
    assert data.summary.kept == 90 and not keys(data.train) & keys(data.held_out["val"])
    assert sorted(pq.read_table(tmp_path / "out/images")["data"].to_pylist()) == sorted(map(png, range(30)))


def test_rows_with_several_images_are_all_kept_and_leak_none(tmp_path):
    draw = random.Random(0)
    pairs = [row([f"pictures/{seed}.png" for seed in draw.sample(range(60), 2)]) for _ in range(25)]
    data = prepared(sets.own_json_lines(tmp_path, facts(120), pairs), tmp_path, held_out_share=0.5)
    assert data.summary.kept == 145 and not keys(data.train) & keys(data.held_out["val"])
    assert any(len(example.images) == 2 for example in data.held_out["val"])


def test_new_data_moves_no_image(tmp_path):
    few = prepared(sets.own_csv(tmp_path, facts(60)), tmp_path, held_out_share=0.3)
    more = prepared(sets.own_csv(tmp_path, facts(200)[::-1]), tmp_path, held_out_share=0.3)
    assert keys(few.train) < keys(more.train) and keys(few.held_out["val"]) < keys(more.held_out["val"])
    assert 20 <= len(keys(more.held_out["val"])) <= 40


@pytest.mark.parametrize("share", [0.0001, 0.9999])
def test_two_images_give_one_to_each_side(share, tmp_path):
    data = prepared(sets.own_csv(tmp_path, facts(4)), tmp_path, held_out_share=share)
    assert len(data.train) == len(data.held_out["val"]) == 2


def test_one_image_cannot_be_split_and_a_note_says_so(tmp_path):
    data = prepared(sets.own_csv(tmp_path, facts(2)), tmp_path)
    assert len(data.train) == 2 and not data.held_out and "too few" in data.summary.notes[0]


def test_named_sets_stay_whole_and_their_images_leave_training(tmp_path):
    source = sets.hub_cogent(tmp_path / "a", facts())
    named = {
        "valB": sets.hub_cogent(tmp_path / "b", facts(4, first=5)),
        "valA": sets.cogent(tmp_path / "c", facts(first=20)),
    }
    data = prepared(source, tmp_path, held_out={name: str(path) for name, path in named.items()})
    assert list(data.summary.held_out_rows.items()) == [("valB", 4), ("valA", 2)]
    assert (len(data.train), data.summary.dropped) == (10, {"image is in a held-out set": 2})
    with pytest.raises(UserError, match="image is in a held-out set"):
        prepared(source, tmp_path, held_out={"same": str(source)})


def test_a_held_out_question_without_an_image_leaves_training(tmp_path):
    def table(name, numbers):
        rows = [{"question": f"What is {it} + 1?", "answer": str(it + 1)} for it in numbers]
        return str(sets.write(tmp_path / name, sets.json_lines(rows)))

    held_out = {"val": table("theirs.jsonl", range(19, 23))}
    data = prepared(table("ours.jsonl", range(20)), tmp_path, held_out=held_out, text_only_rows=True)
    assert (len(data.train), len(data.held_out["val"])) == (19, 4)
    assert data.summary.dropped == {"question is in a held-out set": 1}


@pytest.mark.parametrize(("weight", "counts"), [(1, (12, 12)), (3, (12, 36)), (0.1, (40, 4))])
def test_mixed_sources_fill_their_shares_and_lose_no_row(weight, counts, tmp_path):
    first, second, held_out = (
        sets.own_csv(tmp_path / str(n), facts(size, 20 * n)) for n, size in enumerate((12, 4, 2))
    )
    data = prepared(first, tmp_path, mix={str(second): weight}, held_out={"val": str(held_out)})
    mixed_in = sum(example.id.startswith("mix1-") for example in data.train)
    assert (len(data.train) - mixed_in, mixed_in) == counts
    assert len({example.id for example in data.train}) == 16


def test_a_second_attempt_decodes_only_what_is_missing_or_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_BATCH_IMAGES", 2)
    recipe = recipe_for(sets.own_csv(tmp_path, facts(16)))

    def interrupt_after_six(done, total, note):
        if done == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(recipe, tmp_path / "out", on_progress=interrupt_after_six)
    with pytest.raises(UserError, match="holds no prepared data"):
        PreparedData(tmp_path / "out")
    sets.write(tmp_path / "pictures/0.png", png(50, (20, 20)))
    decoded, decode = [], shards.decode_image
    monkeypatch.setattr(shards, "decode_image", lambda data: decoded.append(data) or decode(data))
    prepare(recipe, tmp_path / "out")
    assert decoded == [png(50, (20, 20)), png(1), png(6), png(7)]
    assert every_example(PreparedData(tmp_path / "out")) == every_example(
        prepared(recipe.data.source, tmp_path)
    )


def test_any_index_gives_its_row_across_groups_and_shards(tmp_path, monkeypatch):
    for module in (reading, row_index):
        monkeypatch.setattr(module, "GROUP_ROWS", 4)
        monkeypatch.setattr(module, "SHARD_ROWS", 8)
    rows = facts(30)
    held_out = {"val": str(sets.own_csv(tmp_path / "val", facts(2, first=50)))}
    train = pickle.loads(
        pickle.dumps(prepared(sets.own_csv(tmp_path, rows), tmp_path, held_out=held_out).train)
    )
    for index in random.Random(0).sample(range(-30, 30), 60):
        assert rows[index][1] in train[index].question and train[index].images[0].data == png(rows[index][0])
    assert train[28:40] == [train[28], train[29]]


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    source = sets.clevr(tmp_path, facts())
    with pytest.raises(UserError, match="holds other files"):
        prepare(recipe_for(source), source)
    assert len(list((source / "images/train").iterdir())) == 6


def test_a_newer_format_is_refused(tmp_path):
    sets.write(tmp_path / "prepared.json", '{"format_version": 3}')
    with pytest.raises(UserError, match="Upgrade omnigrpo"):
        PreparedData(tmp_path)


def test_the_report_shows_samples_lengths_answers_and_drops_as_text(tmp_path):
    rows = [(0, "<script>alert(1)</script>", "<b>7</b>")] * 3
    prepare(recipe_for(sets.own_json_lines(tmp_path, rows, [row("<i>.png")])), tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    for shown in (
        "data:image/jpeg",
        "Prompt length",
        "&lt;b&gt;7",
        "100.0%",
        "image missing",
        "&lt;script&gt;",
    ):
        assert shown in page
    assert not any(markup in page for markup in ("<script>", "<b>7", "<i>"))


def test_a_prompt_that_fits_is_kept_exactly_if_vllm_gives_its_image_the_same_tokens():
    from vllm.transformers_utils.processors.nano_nemotron_vl import DynamicResolutionImageTiler

    outcomes = set()
    for context in (600, 3300, 3320):
        length_filter = make_length_filter(Recipe(model={"source": "random:omni-slice", "context": context}))
        ours = Processor(length_filter.folder, length_filter.model)
        tiler = DynamicResolutionImageTiler(
            max_model_len=context,
            patch_size=16,
            min_num_patches=1024,
            max_num_patches=13312,
            downsample_ratio=0.5,
            norm_mean=[0] * 3,
            norm_std=[1] * 3,
        )
        for size in itertools.product(range(400, 4000, 310), repeat=2):
            if (tokens := ours.prompt_length("<image>?", [size])) >= context:
                continue
            # vLLM sizes the images apart from the text, so it counts none.
            (theirs,) = tiler.compute_params([Image.new("1", size)], tiler.max_num_tokens_available(0))
            agrees = theirs.num_embeddings == tokens - ours.prompt_length("?", []) - len(
                ("<img>", "</img>", "\n")
            )
            assert (attempt(length_filter.measure, "<image>?", [size]) == tokens) == agrees, (context, size)
            outcomes.add(agrees)
    assert outcomes == {True, False}

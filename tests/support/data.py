"""Small data sets in every layout that preparation reads."""

import csv
import io
import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from PIL import Image

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.recipes.recipe import Recipe

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason=f"the public samples are not in {SHARED}")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

ASKED = "\nGive a very brief answer."


def picture(seed, size=(40, 30)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    )


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(seed, size=(40, 30)):
    return encoded(picture(seed, size))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)


def recipe_for(source, model="random:tiny-omni", context=512, **data):
    return Recipe.model_validate(
        {
            "model": {"source": model, "context": context},
            "data": {"source": str(source), **data},
            "rewards": {"answer_format": "bare"},
        }
    )


def prepared(source, out, **keys):
    out = Path(tempfile.mkdtemp(dir=out))
    prepare(recipe_for(source, **keys), out)
    return PreparedData(out)


def every_example(data):
    return [*data.train, *(example for examples in data.held_out.values() for example in examples)]


def contents(data):
    """What a model would be shown and graded on, in an order that does not depend on the split."""
    return sorted((it.question, it.answer, [image.data for image in it.images]) for it in every_example(data))


def facts(count=12, first=0):
    """The rows that each layout below holds: an image's seed, a question and its answer."""
    return [(first + n // 2, f"Question {first + n}?", str(n % 5)) for n in range(count)]


def expected_contents(rows):
    return sorted((f"<image>{question}{ASKED}", answer, [png(seed)]) for seed, question, answer in rows)


def clevr(folder, rows, split="train"):
    questions = []
    for seed, question, answer in rows:
        write(folder / "images" / split / (name := f"CLEVR_{split}_{seed:06d}.png"), png(seed))
        program = [{"function": "scene"}, {"function": "count"}]
        questions.append({"image_filename": name, "split": split, "question": question, "program": program})
        questions[-1] |= {} if "test" in split else {"answer": answer}
    write(
        folder / "questions" / f"CLEVR_{split}_questions.json",
        json.dumps({"info": {}, "questions": questions}),
    )
    write(folder / "scenes" / f"CLEVR_{split}_scenes.json", json.dumps({"info": {}, "scenes": []}))
    return folder


def cogent(folder, rows):
    clevr(folder, rows[:-4], "trainA")
    clevr(folder, rows[-4:-2], "valA")
    return clevr(folder, rows[-2:], "valB")


def super_clevr(folder, rows):
    write(
        folder / "images.zip",
        zipped({f"images/new_{seed}.png": png(seed) for seed in {row[0] for row in rows}}),
    )
    questions = [
        {"image_filename": f"new_{seed}.png", "split": "new", "question": question, "answer": int(answer)}
        for seed, question, answer in rows
    ]
    write(folder / "superCLEVR_questions_30k.json", json.dumps({"info": {}, "questions": questions}))
    return folder


def hub_cogent(folder, rows):
    table = [
        {
            "image": {"bytes": png(seed), "path": None},
            "problem": question,
            "solution": f"<answer> {answer} </answer>",
        }
        for seed, question, answer in rows
    ]
    write_parquet(folder / "data" / "train-00000-of-00002.parquet", table[:3])
    write_parquet(folder / "data" / "train-00001-of-00002.parquet", table[3:])
    write(folder / "dataset_infos.json", "{}")
    return folder


def mmpr_tiny(folder, rows):
    write(
        folder / "images.zip", zipped({f"images/{seed}.png": png(seed) for seed in {row[0] for row in rows}})
    )
    table = [
        {
            "images": [{"path": f"MMPR-Tiny/images/{seed}.png"}],
            "prompt": [{"role": "user", "content": "not this"}],
            "extra_info": {"question": f"<image>{question}"},
            "reward_model": {"ground_truth": answer},
        }
        for seed, question, answer in rows
    ]
    write_parquet(folder / "mmpr_tiny.parquet", table)
    return folder


def mmpr(folder, rows, more_pairs=()):
    """Each prompt has two pairs, and the images are in an archive cut into three."""
    wrapper = (
        "Your task is to answer the question below. Give step by step reasoning before you answer, and when "
        'you\'re ready to answer, please use the format "Final answer: .."\n\nQuestion:\n\n'
    )
    pairs = [
        {
            "image": f"{seed}.png",
            "question": wrapper + question,
            "chosen": reply,
            "rejected": "?",
            "answer_gt": answer,
        }
        for seed, question, answer in rows
        for reply in ("one way", "another")
    ]
    write(folder / "annotations.zip", zipped({"annotations/pairs.jsonl": json_lines([*pairs, *more_pairs])}))
    archive = zipped({f"images/M3CoT/{seed}.png": png(seed) for seed in {row[0] for row in rows}})
    third = len(archive) // 3 + 1
    for number, suffix in enumerate(("aa", "ab", "ac")):
        write(folder / f"images.zip_{suffix}", archive[number * third : (number + 1) * third])
    subset = {"root": "MMPR-v1.2/images/M3CoT", "annotation": "MMPR-v1.2/annotations/pairs.jsonl"}
    write(folder / "meta.json", f'{{"pairs": {json.dumps(subset)},\n}}')
    return folder


def own_rows(folder, rows):
    for seed, _, _ in rows:
        write(folder / "pictures" / f"{seed}.png", png(seed))
    return [
        {"image": f"pictures/{seed}.png", "question": question, "answer": answer}
        for seed, question, answer in rows
    ]


def own_json_lines(folder, rows, more=()):
    return write(folder / "rows.jsonl", json_lines([*own_rows(folder, rows), *more]))


def own_csv(folder, rows):
    writer = csv.DictWriter(text := io.StringIO(), ["image", "question", "answer"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(own_rows(folder, rows))
    return write(folder / "rows.csv", text.getvalue())


def own_parquet(folder, rows):
    write_parquet(folder / "rows.parquet", own_rows(folder, rows))
    return folder


LAYOUTS = [clevr, cogent, super_clevr, hub_cogent, mmpr_tiny, mmpr, own_json_lines, own_csv, own_parquet]

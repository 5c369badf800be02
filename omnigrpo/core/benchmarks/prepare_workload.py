"""Generates data like CLEVR's: 480×320 RGBA images with a renderer's noise, and ten questions on each."""

import json
import random
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from omnigrpo.core.data.synthetic import draw_scene
from omnigrpo.core.parallel import ParallelMap

QUESTIONS_PER_IMAGE = 10
QUESTIONS = "questions/CLEVR_train_questions.json"
IMAGES = "images/train"

_WORDS = ["large", "small", "red", "blue", "shiny", "matte", "cube", "sphere", "left of the", "behind the"]
_STEP = {"function": "filter_color", "inputs": [0], "value_inputs": ["red"]}
_PROGRAM = [*[_STEP] * 10, {"function": "count", "inputs": [9], "value_inputs": []}]


def write_workload(folder: Path, images: int, parallel_map: ParallelMap) -> None:
    (folder / IMAGES).mkdir(parents=True)
    (folder / QUESTIONS).parent.mkdir()
    paths = [folder / IMAGES / f"CLEVR_train_{index:06d}.png" for index in range(images)]
    list(parallel_map(_write_image, paths))
    rng = random.Random(0)
    questions = [
        {
            "image_filename": path.name,
            "split": "train",
            "question": f"How many {' '.join(rng.choices(_WORDS, k=10))} things are there?",
            "answer": str(rng.randrange(11)),
            "program": _PROGRAM,
        }
        for path in paths
        for _ in range(QUESTIONS_PER_IMAGE)
    ]
    (folder / QUESTIONS).write_text(json.dumps({"info": {}, "questions": questions}))


def _write_image(path: Path) -> None:
    index = int(path.stem.rpartition("_")[2])
    scene = np.asarray(draw_scene(6, 480, random.Random(index)))[:320]
    grain = np.random.default_rng(index).integers(0, 4, scene.shape, dtype=np.uint8)
    Image.fromarray(np.minimum(scene, 250) + grain).convert("RGBA").save(path, compress_type=zlib.Z_RLE)

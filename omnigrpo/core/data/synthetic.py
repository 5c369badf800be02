"""Generates seeded scenes of shapes to count, and writes them in the CLEVR v1.0 layout."""

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from omnigrpo.core.recipes.data import SyntheticSettings
from omnigrpo.core.seeds import derive_seed

SOURCE = "synthetic:counting"
VERSION = 1  # raise it when the same settings give other scenes
QUESTION = "How many shapes are in the image?"

_COLOURS = ("#d62728", "#1f57d4", "#1d9a36", "#e8b90c", "#8a2be2", "#12b5c4", "#f07814", "#7a4a1e")
_SIDES = {"triangle": 3, "square": 4, "circle": 48}
_GRID = 4  # each shape has a cell of its own, so none overlaps another


def write_counting_scenes(settings: SyntheticSettings, folder: Path) -> None:
    images = folder / "images" / "train"
    images.mkdir(parents=True, exist_ok=True)
    (folder / "questions").mkdir(exist_ok=True)
    questions = []
    for index in range(settings.images):
        count = 1 + index % settings.max_objects
        name = f"CLEVR_train_{index:06d}.png"
        rng = random.Random(derive_seed("counting scene", settings.seed, index))
        draw_scene(count, settings.size, rng).save(images / name, compress_level=3)
        questions.append(_question(index, name, count))
    document = {"info": {"split": "train", "version": "1.0"}, "questions": questions}
    (folder / "questions" / "CLEVR_train_questions.json").write_text(json.dumps(document))


def draw_scene(count: int, size: int, rng: random.Random) -> Image.Image:
    scene = Image.new("RGB", (size, size), (rng.randint(215, 250),) * 3)
    draw = ImageDraw.Draw(scene)
    cell = size / _GRID
    for place in rng.sample(range(_GRID**2), count):
        radius = min(cell * rng.uniform(0.24, 0.38), cell // 2 - 2)
        slack = max(min(cell * 0.46 - 1, cell / 2 - 3) - radius, 0)
        x, y = ((step + 0.5) * cell + rng.uniform(-slack, slack) for step in divmod(place, _GRID))
        sides = rng.choice(list(_SIDES.values()))
        draw.regular_polygon((x, y, math.ceil(radius)), sides, fill=rng.choice(_COLOURS))
    return scene


def _question(index: int, image: str, count: int) -> dict[str, object]:
    return {
        "question_index": index,
        "image_index": index,
        "image_filename": image,
        "split": "train",
        "question": QUESTION,
        "answer": str(count),
        "program": [
            {"function": "scene", "inputs": [], "value_inputs": []},
            {"function": "count", "inputs": [0], "value_inputs": []},
        ],
    }

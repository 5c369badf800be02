"""A task that a tiny model can learn in a few steps, and only from its images."""

import csv
import io
import random

from PIL import Image

from omnigrpo.core.example import Example, ImageFile
from tests.support import rewards

REWARD = f"{rewards.__file__}:names_the_colour"


def coloured_squares(shuffled):
    draw, rows = random.Random(0), []
    for number in range(240):
        answer = draw.choice(["red", "blue"])
        shown = draw.choice(["red", "blue"]) if shuffled else answer
        bright, dim = draw.randint(150, 255), draw.randint(0, 100)
        colour = (bright, dim, dim) if shown == "red" else (dim, dim, bright)
        Image.new("RGB", (64, 64), colour).save(encoded := io.BytesIO(), "PNG")
        rows.append(Example(str(number), "<image>?", answer, (ImageFile(str(colour), encoded.getvalue()),)))
    return rows


def squares(folder, count, seed, lying=False):
    draw = random.Random(seed)
    folder.mkdir()
    with (folder / "rows.csv").open("w", newline="") as file:
        (table := csv.writer(file)).writerow(["image", "question", "answer"])
        for number in range(count):
            red, bright, dim = draw.random() < 0.5, draw.randint(150, 255), draw.randint(0, 100)
            colour = (bright, dim, dim) if red else (dim, dim, bright)
            Image.new("RGB", (64, 64), colour).save(folder / f"{number}.png")
            table.writerow([f"{number}.png", "Colour?", "red" if red != lying else "blue"])
    return str(folder / "rows.csv")


def colours_recipe(folder, rows):
    return {
        "name": "colours",
        "model": {"source": "random:tiny-omni", "context": 512, "check_parity": False},
        "data": {"source": rows, "held_out": {"val": squares(folder / "val", 80, 1)}},
        "rewards": {"answer_format": "bare", "weights": {REWARD: 1}, "accuracy": REWARD},
        "generation": {"max_new_tokens": 1, "cpu_cache_gib": 0.1},
        "train": {
            "steps": 30,
            "checkpoints": {"every": 30},
            "group_size": 8,
            "precision": "fp32",
            "optimizer": {"lr": 1e-3},
        },
        "publish": {"uri": str(folder / "published")},
    }

"""Writes what `omnigrpo init` starts a project with: a recipe, a reward, and a table with its images."""

import json
import random
import re
from pathlib import Path

from omnigrpo.core.data.synthetic import QUESTION, draw_scene
from omnigrpo.core.errors import UserError

_TEMPLATES = Path(__file__).parent / "templates"
_ROWS = 120
_MOST_SHAPES = 5


def write_starter(folder: Path) -> dict[str, Path]:
    """Write the files, and return their paths by role. No file is ever overwritten."""
    files = {
        "recipe": folder / "recipe.yaml",
        "reward": folder / "rewards.py",
        "data": folder / "data/rows.jsonl",
    }
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    if taken := [path for path in (files["recipe"], files["reward"], folder / "data") if path.exists()]:
        raise UserError(f"{taken[0]} exists, and is never overwritten. Name another folder.")
    (folder / "data/images").mkdir(parents=True)
    rng, rows = random.Random(0), []
    for number in range(_ROWS):
        count, image = 1 + number % _MOST_SHAPES, f"images/{number:03}.png"
        draw_scene(count, 512, rng).save(folder / "data" / image)
        kind = "few" if count < 3 else "many"
        rows.append(
            {
                "image": image,
                "question": QUESTION,
                "answer": count,
                "type": kind,
                "tolerance": rng.choice([2, 3]),
            }
        )
    files["data"].write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    name = "-".join(re.findall(r"[A-Za-z0-9]+", folder.resolve().name))[:100] or "my-task"
    recipe = (_TEMPLATES / "starter-recipe.txt").read_text()
    files["recipe"].write_text(recipe.replace("NAME", json.dumps(name), 1))
    files["reward"].write_text((_TEMPLATES / "starter-rewards.txt").read_text())
    return files

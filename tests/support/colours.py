"""A task that a tiny model can learn in a few steps, and only from its images."""

import io
import random

from PIL import Image

from omnigrpo.core.example import Example, ImageFile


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

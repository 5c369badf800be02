"""The `iou` reward, for boxes and points. Both are scaled to the image, so its resizing changes nothing."""

import math
import re
from collections.abc import Sequence
from itertools import batched

from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import Coordinates, IouSettings

type Shape = tuple[float, ...]  # a point (x, y), or a box (x1, y1, x2, y2)

_NUMBER = r"-?(?:\d{1,12}(?:\.\d*)?|\.\d+)(?:e-?\d{1,2})?"
_BARE_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}(?![\d_]|[a-oq-z])")
_NAMED_NUMBER = re.compile(rf"""\b([a-z][a-z_]*[0-2]?)["']?\s?[:=]\s?["']?({_NUMBER})""")
_LABEL = re.compile(r'"[^"\n]*"')
_BRACKETED = re.compile(r"\[[-\d.,e\s]+\]")
_CORNERS = ("x1 y1 x2 y2", "x0 y0 x1 y1", "xmin ymin xmax ymax", "left top right bottom")
_SIZES = ("x y width height", "x y w h", "left top width height")
_MOST_SHAPES = 300


class UnreadableAnswerError(ValueError):
    """The row cannot be graded by `iou`, whatever the response."""


def coordinates_instruction(settings: IouSettings) -> str:
    scale = settings.responses or settings.answers
    unit = "in pixels" if scale == "pixels" else f"from 0 to {_full_scale(scale)} across the image"
    return f"Write a box as [x1, y1, x2, y2] and a point as [x, y], {unit}."


def iou(answer: str, example: Example, settings: IouSettings) -> float:
    """Return the boxes' intersection over union, or 1 for a point that is inside a box or near a point.

    Several shapes are matched one to one, and each that is missing or surplus counts as 0.
    """
    given = read_shapes(answer)
    return max(_score(given, truth, example, settings) for truth in example.answers)


def as_response(example: Example, settings: IouSettings) -> str:
    """Return the row's answer in the coordinates and the form that the model is asked for."""
    shapes = read_shapes(example.answer, settings.answer_box == "xywh")
    if _is_rescaled(settings):
        sides = _response_sides(example, settings)
        shares = _as_shares(shapes, _sides(settings.answers, example))
        shapes = [tuple(share * sides[place % 2] for place, share in enumerate(it)) for it in shares]
    return ", ".join(f"[{', '.join(f'{value:g}' for value in shape)}]" for shape in shapes)


def read_shapes(text: str, has_sizes: bool = False) -> list[Shape]:
    """Return the boxes, or the one point, in a text. With `has_sizes`, a bare box is x, y, width, height."""
    text = text.lower()
    if named := [shape for part in text.split("}") if (shape := _named_shape(part))]:
        return named
    text = _LABEL.sub(lambda quoted: " " if re.search("[a-z]", quoted[0]) else quoted[0], text)
    groups = [_numbers(part) for part in _BRACKETED.findall(text)]
    if groups and all(len(group) == 4 for group in groups):
        shapes = groups
    elif len(numbers := _numbers(text)) == 2:
        return [numbers]
    else:
        shapes = [] if len(numbers) % 4 else list(batched(numbers, 4))
    return [_from_size(box) for box in shapes] if has_sizes else shapes


def _numbers(text: str) -> Shape:
    return tuple(map(float, _BARE_NUMBER.findall(text)))


def _named_shape(text: str) -> Shape | None:
    values = {name.replace("_", ""): float(value) for name, value in _NAMED_NUMBER.findall(text)}
    for names in (*_CORNERS, *_SIZES, "x y"):
        if values.keys() >= set(names.split()):
            shape = tuple(values[name] for name in names.split())
            return _from_size(shape) if names in _SIZES else shape
    return None


def _from_size(box: Shape) -> Shape:
    return box[0], box[1], box[0] + box[2], box[1] + box[3]


def _score(given: list[Shape], truth: str, example: Example, settings: IouSettings) -> float:
    if not (wanted := read_shapes(truth, settings.answer_box == "xywh")):
        raise UnreadableAnswerError(f"the row's answer is no box or point: {truth[:60]!r}")
    if not given or len(given) > (_MOST_SHAPES if len(wanted) > 1 else 1):  # several for one are a hedge
        return 0.0
    if _is_rescaled(settings) or any(len(shape) == 2 for shape in wanted):
        given = _as_shares(given, _response_sides(example, settings))
        wanted = _as_shares(wanted, _sides(settings.answers, example))
    scores = [[_match(one, other, settings) for other in wanted] for one in given]
    if len(wanted) == 1:
        return scores[0][0]
    from scipy.optimize import linear_sum_assignment

    pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
    return sum(scores[row][column] for row, column in pairs) / max(len(given), len(wanted))


def _is_rescaled(settings: IouSettings) -> bool:
    return bool(settings.resized) or settings.responses not in (None, settings.answers)


def _response_sides(example: Example, settings: IouSettings) -> tuple[int, int]:
    sides = _sides(asked := settings.responses or settings.answers, example)
    return settings.resized.of(*sides) if settings.resized and asked == "pixels" else sides


def _as_shares(shapes: Sequence[Shape], sides: tuple[int, int]) -> list[Shape]:
    return [tuple(value / sides[place % 2] for place, value in enumerate(shape)) for shape in shapes]


def _sides(scale: Coordinates, example: Example) -> tuple[int, int]:
    if scale != "pixels":
        return _full_scale(scale), _full_scale(scale)
    if not example.images:
        raise UnreadableAnswerError("the row has no image, whose size rewards.iou needs for `pixels`")
    from omnigrpo.core.images import upright_size  # loads NumPy

    return upright_size(example.images[0].data)


def _full_scale(scale: Coordinates) -> int:
    return int(scale.removeprefix("0-"))


def _match(given: Shape, wanted: Shape, settings: IouSettings) -> float:
    if len(wanted) == 2:
        return float(len(given) == 2 and math.dist(given, wanted) <= settings.point_distance)
    if len(given) == 2:
        return float(wanted[0] <= given[0] <= wanted[2] and wanted[1] <= given[1] <= wanted[3])
    shared = _area((*map(max, given[:2], wanted[:2]), *map(min, given[2:], wanted[2:])))
    return shared / (_area(given) + _area(wanted) - shared) if shared else 0.0


def _area(box: Shape) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

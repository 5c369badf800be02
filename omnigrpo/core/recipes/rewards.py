"""The `rewards` section: how responses are graded, and the answer format that the prompt asks for."""

import difflib
import math
from collections import Counter
from pathlib import PurePath
from typing import Literal, NamedTuple, Self

from pydantic import NonNegativeFloat, field_validator, model_validator

from omnigrpo.core.recipes import JUDGE_KEY
from omnigrpo.core.recipes.section import Section, convergence, execution, section

type AnswerFormat = Literal["bare", "tags", "boxed"]
type Coordinates = Literal["pixels", "0-1", "0-100", "0-1000"]

ANSWER_CHECKS = ("exact", "choice", "math", "relaxed", "anls", "vqa", "iou", "judge")
BUILT_IN = ("format", *ANSWER_CHECKS)
ACCURACY, REWARD = "accuracy", "reward"


class Metric(NamedTuple):
    name: str  # `accuracy`, `reward`, or a key of a grade's scores
    reward: str | None = None  # the reward that gives it, as the recipe names that


class Resizing(Section):
    multiple: int = convergence(28, "Each side becomes a multiple of this.", ge=1)
    min_pixels: int = convergence(3136, "A smaller image is enlarged to this many pixels.", ge=1)
    max_pixels: int = convergence(12845056, "A larger image is shrunk to this many pixels.", ge=1)

    def of(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and the height at which a Qwen model sees an image."""
        step = self.multiple
        steps = [round(side / step) for side in (width, height)]
        if (pixels := steps[0] * steps[1] * step**2) > self.max_pixels:
            excess = math.sqrt(width * height / self.max_pixels)
            steps = [max(math.floor(side / excess / step), 1) for side in (width, height)]
        elif pixels < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (width * height))
            steps = [math.ceil(side * lack / step) for side in (width, height)]
        return steps[0] * step, steps[1] * step


class IouSettings(Section):
    answers: Coordinates = convergence(
        "pixels", "The coordinates of the data's boxes and points. `pixels` are those of the stored image."
    )
    responses: Coordinates | None = convergence(
        None,
        "The coordinates that the model is asked for. Unset is its family's, or else those of the answers.",
    )
    resized: Resizing | None = convergence(
        None, "Responses in `pixels` are of the image resized like this. Qwen2.5-VL's own is filled in."
    )
    answer_box: Literal["xyxy", "xywh"] = convergence(
        "xyxy", "The data's boxes: two corners, or a corner and a size. Responses always give two corners."
    )
    threshold: float = convergence(0.5, "The IoU from which a box counts as correct.", gt=0, le=1)
    point_distance: float = convergence(
        0.14, "How far a point may be from the expected point, as a share of the image's sides.", gt=0
    )


class JudgeSettings(Section):
    url: str | None = execution(
        None,
        "The base URL of an OpenAI-compatible server, such as `http://host:8000/v1`. Its key is read from "
        f"{JUDGE_KEY}.",
    )
    model: str | None = convergence(None, "The judge's model, as its server names it.")
    criteria: str = convergence(
        "Give 1 if the response's final answer means the same as one of the reference answers. Give 0 if it "
        "differs, hedges or is missing.",
        "What the judge is told to reward, on a scale from 0 to 1.",
    )
    max_tokens: int = convergence(512, "The most tokens that the judge may write.", ge=1)
    timeout_s: float = execution(60.0, "The time limit of one request.", gt=0)
    retries: int = execution(6, "Further tries of a request, with waits that double from a second.", ge=0)

    @field_validator("url")
    @classmethod
    def _has_no_login(cls, url: str | None) -> str | None:
        if url and not url.startswith(("http://", "https://")):
            raise ValueError("it must start with http:// or https://")
        if url and "@" in url.split("/")[2]:
            raise ValueError(f"recipes are logged, so put the key in {JUDGE_KEY} and not here")
        return url


class RewardSettings(Section):
    answer_format: AnswerFormat = convergence(
        "tags", "The format that the prompt asks for and the `format` reward checks."
    )
    think: bool = convergence(False, "Also ask for, and check, reasoning in think tags before the answer.")
    weights: dict[str, NonNegativeFloat] = convergence(
        {"format": 0.1, "math": 0.9},
        f"Each reward's weight, scaled to sum to 1: `{'`, `'.join(BUILT_IN)}` or `module:function`.",
    )
    accuracy: str | None = convergence(
        None,
        "The reward whose full score counts as correct. Unset is the built-in answer check with most weight.",
    )
    timeout_s: float = convergence(
        2.0, "The time limit of a symbolic comparison or a custom reward's call.", gt=0
    )
    concurrency: int | None = execution(
        None, "The most calls of one reward at a time. Unset is 128, or 1 for a reward that is a class.", ge=1
    )
    iou: IouSettings = section(IouSettings, "For the `iou` reward.")
    judge: JudgeSettings = section(JudgeSettings, "For the `judge` reward.")

    @model_validator(mode="after")
    def _rewards_exist(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("weights needs at least one reward with a weight above 0")
        for name in self.listed:
            if name not in BUILT_IN and ":" not in name:
                close = difflib.get_close_matches(name, BUILT_IN, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(BUILT_IN)}."
                raise ValueError(f"there is no reward {name!r}; {hint} Write your own as module:function")
        self.check_judge(None)
        return self

    def check_judge(self, also: str | None) -> None:
        if "judge" in self.used(also) and not (self.judge.url and self.judge.model):
            raise ValueError("the judge reward needs rewards.judge.url and rewards.judge.model")

    @property
    def accuracy_reward(self) -> str:
        return self.accuracy or max(ANSWER_CHECKS, key=lambda name: self.weights.get(name, 0))

    @property
    def listed(self) -> list[str]:
        return list(dict.fromkeys([*self.weights, self.accuracy_reward]))

    def used(self, also: str | None = None) -> list[str]:
        """Return the rewards that are called. One without weight is, only if it is the accuracy or `also`."""
        weighted = [name for name, weight in self.weights.items() if weight]
        return list(dict.fromkeys(filter(None, [*weighted, self.accuracy_reward, also])))

    def labels(self) -> dict[str, str]:
        """Map each reward to its name in curves and tables: its function's, numbered if that is taken."""
        labels = {name: name for name in self.listed if name in BUILT_IN}
        counts = Counter((*labels, ACCURACY, REWARD))
        for name in (name for name in self.listed if name not in BUILT_IN):
            counts[function := name.rpartition(":")[2]] += 1
            labels[name] = function if counts[function] == 1 else f"{function}-{counts[function]}"
        return labels | {name: name for name in BUILT_IN if name not in counts}

    def metric(self, given: str) -> Metric:
        """Resolve `accuracy`, `reward`, a reward's name or label, or `NAME/PART`. Raise ValueError if not."""
        if given in (ACCURACY, REWARD):
            return Metric(given)
        labels, asked = self.labels(), given
        place, colon, function = given.rpartition(":")
        function, slash, part = function.partition("/")
        given = place + colon + function
        for matches in (
            [name for name, label in labels.items() if given in (name, label)],
            [name for name in labels if colon and PurePath(name).name == PurePath(given).name],
        ):
            if len(matches) == 1 and not (part and matches[0] in BUILT_IN):
                return Metric(labels[matches[0]] + slash + part, matches[0])
        choices = ", ".join([ACCURACY, REWARD, *(labels[name] for name in self.listed)])
        raise ValueError(
            f"there is no metric {asked!r}. Use one of {choices}, or NAME/PART for a part of your reward. "
            "To score by a reward without training on it, give it the weight 0 in rewards.weights"
        )

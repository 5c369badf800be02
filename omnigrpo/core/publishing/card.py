"""Writes the model card. It holds no date or run id, so that a model always gets the same text."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from omnigrpo.core.evaluation.wording import score_text
from omnigrpo.core.hub.folder import ADAPTER_FOLDER
from omnigrpo.core.publishing.prompting import Prompting, use_section
from omnigrpo.core.recipes.rewards import ACCURACY

_ADAPTER_SECTION = f"""## LoRA adapter

The weights here have the adapter merged in, and the scores are theirs. `{ADAPTER_FOLDER}/` holds the \
adapter alone, for `peft.PeftModel.from_pretrained`. Load it on the model that its training started from, \
which its `adapter_config.json` names, and not on these weights."""


def model_card(
    name: str,
    base_model: str,
    scores: Mapping[str, Mapping[str, Any]],
    training: Mapping[str, Any] | None,
    runs: int = 0,
    *,
    takes_images: bool = True,
    prompting: Prompting | None = None,
    temperature: float = 0,
    methods: str = "GRPO",
    has_adapter: bool = False,
    has_channels: bool = False,
) -> str:
    """Return the model card as Markdown.

    `scores` holds each model's evaluation summary, and `training` the last run's settings.
    """
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["omnigrpo"]}
    if re.fullmatch(r"[\w.-]+/[\w.-]+", base_model):
        metadata["base_model"] = base_model
    origin = f"Trained with {methods} from" if training or runs else "Published from"
    history = f" It took {runs} runs, which `lineage/runs.json` lists." if runs > 1 else ""
    if training and history:
        history += " The baseline and the settings below are those of the last."
    sections = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {as_text(name)}",
        f"{origin} {as_text(base_model)} by omnigrpo.{history}",
        _scores_section(scores, temperature),
        use_section(takes_images, prompting, has_channels),
        _ADAPTER_SECTION if has_adapter else "",
        _training_section(training) if training else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _scores_section(scores: Mapping[str, Mapping[str, Any]], temperature: float) -> str:
    if not scores:
        return "It was not evaluated when it was published."
    metric = next(iter(scores.values())).get("metric", ACCURACY)
    titles = (
        ["Accuracy", "95% interval"] if metric == ACCURACY else [as_text(metric), "95% interval", "Accuracy"]
    )
    lines = [["Model", *titles, "Rows"]]
    for label, score in scores.items():
        interval = " to ".join(score_text(end, metric) for end in score["interval"])
        accuracy = f"{score['accuracy']:.1%}"
        cells = (
            [accuracy, interval]
            if metric == ACCURACY
            else [score_text(score["score"], metric), interval, accuracy]
        )
        lines.append([label, *cells, str(score["n"])])
    first, *rows = (f"| {' | '.join(line)} |" for line in lines)
    header = [
        f"## Held-out {ACCURACY if metric == ACCURACY else 'score'}",
        "",
        first,
        "|---" * len(lines[0]) + "|",
    ]
    decoding = f"sampled at temperature {temperature:g}" if temperature else "decoded greedily"
    return "\n".join([*header, *rows, "", f"The answers were {decoding}, from the prompt below."])


def _training_section(training: Mapping[str, Any]) -> str:
    # Indented rather than fenced, so that no value can end the block.
    lines = yaml.safe_dump(dict(training), sort_keys=False).splitlines()
    return "## Training\n\n" + "\n".join(f"    {line}" for line in lines)


def as_text(text: str) -> str:
    """Escape text for Markdown, and put it on one line."""
    return re.sub(r"([\\`*_<>\[\]|#&~!])", r"\\\1", " ".join(text.split()))

"""Writes the model card. It holds no date or run id, so that a model always gets the same text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.recipes.model import ModelSettings

_WITH_IMAGES = """\
import sys

from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(".")
model = AutoModelForImageTextToText.from_pretrained(".")


def ask(question, image_file):
    picture = ImageOps.exif_transpose(Image.open(image_file)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    text = {text}
    turn = {{"role": "user", "content": [{{"type": "image"}}, {{"type": "text", "text": text}}]}}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], add_special_tokens=False, return_tensors="pt")
"""
_TEXT_ONLY = """\
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

processor = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")


def ask(question):
    turn = {{"role": "user", "content": {text}}}
    inputs = processor.apply_chat_template([turn], add_generation_prompt=True, return_tensors="pt")
"""
_ANSWERING = """\
    output = model.generate(**inputs.to(model.device), max_new_tokens={max_new_tokens}, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    print(ask(*sys.argv[1:]))
"""
_NEW_TOKENS = 256  # for a model that was not trained here


@dataclass(frozen=True)
class Prompting:
    model: ModelSettings
    instruction: str
    max_new_tokens: int


def trained_prompting(lineage: Lineage) -> Prompting | None:
    """Return how the lineage's last run prompted the model, or None if omnigrpo did not train it."""
    if not lineage.runs:
        return None
    prepared, trained = (lineage.runs[-1].results[stage]["inputs"] for stage in ("prepare", "train"))
    settings = trained["settings"]
    return Prompting(
        ModelSettings(**settings["model"]), prepared["instruction"], settings["generation"]["max_new_tokens"]
    )


def use_section(takes_images: bool, prompting: Prompting | None) -> str:
    """Return the model card's section on how to prompt the model, with an example program."""
    program = ((_WITH_IMAGES if takes_images else _TEXT_ONLY) + _ANSWERING).format(
        text="question + " + repr(f"\n{prompting.instruction}") if prompting else "question",
        max_new_tokens=prompting.max_new_tokens if prompting else _NEW_TOKENS,
    )
    command = 'python ask.py "QUESTION"' + " IMAGE_FILE" * takes_images
    paragraphs = [
        "## Use",
        *(_prompt_paragraphs(takes_images, prompting) if prompting else ()),
        f"Save this as `ask.py`, and run `{command}` in the model's folder:",
        f"```python\n{program}```",
        "To check the files and serve the model:",
        "```sh\nsha256sum --check SHA256SUMS\nvllm serve .\n```",
        "The licences of the base model and of the training data apply.",
    ]
    return "\n\n".join(paragraphs)


def _prompt_paragraphs(takes_images: bool, prompting: Prompting) -> list[str]:
    image = "the image, then " * takes_images
    return [
        f"It was trained on one user turn with no system prompt: {image}the question, and then this "
        "instruction on a line of its own. Send the instruction with every question.",
        "\n".join(f"    {line}" for line in prompting.instruction.splitlines()),
    ]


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
) -> str:
    """Return the model card as Markdown.

    `scores` holds `accuracy`, `interval` and `n` by model, and `training` the last run's settings.
    """
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["omnigrpo"]}
    if re.fullmatch(r"[\w.-]+/[\w.-]+", base_model):
        metadata["base_model"] = base_model
    origin = "Trained with GRPO from" if training or runs else "Published from"
    history = f" It took {runs} runs, which `lineage/runs.json` lists." if runs > 1 else ""
    if training and history:
        history += " The baseline and the settings below are those of the last."
    sections = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {as_text(name)}",
        f"{origin} {as_text(base_model)} by omnigrpo.{history}",
        _scores_section(scores, temperature),
        use_section(takes_images, prompting),
        _training_section(training) if training else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _scores_section(scores: Mapping[str, Mapping[str, Any]], temperature: float) -> str:
    if not scores:
        return "It was not evaluated when it was published."
    rows = [
        f"| {label} | {score['accuracy']:.1%} | {score['interval'][0]:.1%} to {score['interval'][1]:.1%} "
        f"| {score['n']} |"
        for label, score in scores.items()
    ]
    header = ["## Held-out accuracy", "", "| Model | Accuracy | 95% interval | Rows |", "|---|---|---|---|"]
    decoding = f"sampled at temperature {temperature:g}" if temperature else "decoded greedily"
    return "\n".join([*header, *rows, "", f"The answers were {decoding}, from the prompt below."])


def _training_section(training: Mapping[str, Any]) -> str:
    # Indented rather than fenced, so that no value can end the block.
    lines = yaml.safe_dump(dict(training), sort_keys=False).splitlines()
    return "## Training\n\n" + "\n".join(f"    {line}" for line in lines)


def as_text(text: str) -> str:
    """Escape text for Markdown, and put it on one line."""
    return re.sub(r"([\\`*_<>\[\]|#&~!])", r"\\\1", " ".join(text.split()))
